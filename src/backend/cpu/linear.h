#pragma once

#include <span>
#include <vector>

#include "backend/cpu/context.h"
#include "backend/cpu/encoded_rows.h"
#include "backend/cpu/packing.h"

namespace sluice::cpu {

// The most rows that should pass over a matrix together: they must stay in L2 while it streams by.
int gemm_block_rows(const Kernels& kernels, const PackedMatrix& matrix);

class CpuLinear : public Linear {
 public:
  static constexpr Range kAll = {0, INT32_MAX};

  CpuLinear(Context& context, std::span<const Weight> parts, int split_cols = kSplitCols);

  int outputs() const { return outputs_; }
  const PackedMatrix& first_part() const { return parts_.front(); }

  // `in` is [rows, the parts' columns], and `out` is [rows, outputs()]. Outputs that are
  // not `wanted` may become kForbidden.
  void apply(const float* in, int rows, Epilogue epilogue, float scale, float* out,
             Range wanted = kAll) const;

 private:
  struct Call {
    int rows;
    Epilogue epilogue;
    float scale;
    float* out;
    Range wanted;
  };

  bool shares_splits(const Call& call) const;
  void multiply_whole(const Call& call) const;
  void multiply_in_splits(const Call& call) const;
  // Calls `use` with each product of some rows and one of `strips` strips of a node's panels.
  void for_each_product(const Call& call, Range rows, int node, int strips, int strip,
                        FunctionRef<void(const Gemm&)> use) const;

  Context& context_;
  std::vector<PackedMatrix> parts_;
  EncodedRows inputs_;
  int outputs_ = 0;
  int node_panels_ = 0;  // the most that a node holds
  int block_rows_ = kMaxGemmRows;
  int shared_splits_ = 1;  // more if there are too few panels for the threads
};

inline const CpuLinear& own(const Linear& linear) { return static_cast<const CpuLinear&>(linear); }

}  // namespace sluice::cpu
