#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/nccl_group.h"
#include "comm/subgroup.h"

namespace sluice::cuda {

// `Collectives::all_gather` through NCCL. Pieces arrive in scratch memory, and a kernel places
// them.
class AllGather {
 public:
  AllGather(const Context& context, Transport& transport, int tp_size);

  // What it needs for a buffer of this size.
  static size_t scratch_bytes(int rows, int cols, int tp_size);

  int rank() const { return members_.rank(); }
  void run(const Gather& gather, const CudaBuffer& own, CudaBuffer& whole) const;

 private:
  const Context& context_;
  Subgroup members_;
  NcclGroup group_;
};

// As `Collectives::copy_rows`.
void copy_rows(const Gpu& gpu, const CudaBuffer& from, Range rows, CudaBuffer& to);

}  // namespace sluice::cuda
