#pragma once

#include "backend/cpu/context.h"

namespace sluice::cpu {

// An embedding that no product reads, kept by rows. In panels, one token's values would be spread
// over dozens of pages.
class RowTable : public Linear {
 public:
  static bool can_hold(const Weight& weight) { return !has_spans(weight.format); }

  RowTable(Context& context, const Weight& weight);

  int cols() const { return cols_; }
  // As `unpack_row`.
  void read(int row, float scale, float* out) const;

 private:
  DType format_;
  int cols_;
  int rotation_;
  int64_t row_bytes_;
  Block values_;
  std::vector<float> scales_;
};

}  // namespace sluice::cpu
