#pragma once

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels/gemm.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/packing.h"

namespace sluice::cuda {

class CudaLinear : public Linear {
 public:
  // Neighbouring parts of one format become one matrix.
  CudaLinear(Context& context, Packer& packer, std::span<const Weight> parts);

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  const MatrixView& first_part() const { return matrices_.views.front(); }

  void apply(const EncodedRows& in, int rows, float scale, CudaBuffer& out) const;

  // Leaves FP32 shares of the result in scratch memory, one for each split of K.
  Branch apply_split(const EncodedRows& in, int rows, float scale, int splits) const;
  // Enough splits to give every multiprocessor some weights to read.
  int splits_to_fill_device(int rows) const;
  int max_splits() const;

 private:
  int column_tiles(GemmShape shape) const;
  GemmShape shape_for(int rows) const;
  Gemm gemm_for(const EncodedRows& in, int rows, float scale) const;

  const Context& context_;
  PackedMatrices matrices_;
  int inputs_ = 0;
  int outputs_ = 0;
};

// The scratch memory that `apply_split` takes with `splits_to_fill_device`.
size_t branch_scratch_bytes(const Context& context, int outputs);

}  // namespace sluice::cuda
