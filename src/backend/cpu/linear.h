#pragma once

#include <span>
#include <vector>

#include "backend/cpu/context.h"
#include "backend/cpu/encoded_rows.h"

namespace sluice::cpu {

// The most rows that should pass over a matrix together: they must stay in L2 while it streams by.
int gemm_block_rows(const Kernels& kernels, const PackedMatrix& matrix);

class CpuLinear : public Linear {
 public:
  static constexpr Range kAll = {0, INT32_MAX};

  // With `splits`, an input is cut into that many equal runs, and each meets its share of `parts`.
  CpuLinear(Context& context, std::span<const Weight> parts, int splits = 1);

  int outputs() const { return outputs_; }
  const PackedMatrix& first_part() const { return parts_.front(); }

  // `in` is [rows, splits x the parts' columns], and `out` is [rows, outputs()]. Outputs that are
  // not `wanted` may become kForbidden.
  void apply(const float* in, int rows, Epilogue epilogue, float scale, float* out,
             Range wanted = kAll) const;

 private:
  Context& context_;
  std::vector<PackedMatrix> parts_;
  int splits_;
  EncodedRows inputs_;  // [rows, splits]
  int outputs_ = 0;
  int node_panels_ = 0;  // the most that a node holds
  int block_rows_ = kMaxGemmRows;
};

inline const CpuLinear& own(const Linear& linear) { return static_cast<const CpuLinear&>(linear); }

}  // namespace sluice::cpu
