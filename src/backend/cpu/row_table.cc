#include "backend/cpu/row_table.h"

#include "base/hadamard.h"

namespace sluice::cpu {

RowTable::RowTable(Context& context, const Weight& weight)
    : format_(weight.format),
      cols_(weight.cols),
      rotation_(weight.rotation),
      row_bytes_(row_bytes(format_, cols_)),
      values_(row_bytes_ * weight.rows),
      scales_(weight.rows, 1) {
  constexpr int kRowsAtOnce = 64;
  context.for_each_row(ceil_div(weight.rows, kRowsAtOnce), [&](int task, int) {
    const int first = task * kRowsAtOnce;
    weight.read(first, std::min(kRowsAtOnce, weight.rows - first),
                values_.data() + first * row_bytes_, &scales_[first]);
  });
}

void RowTable::read(int row, float scale, float* out) const {
  to_floats(format_, values_.data() + row * row_bytes_, cols_, out);
  const float factor = scales_[row] * scale;
  for (int i = 0; i < cols_; ++i) out[i] *= factor;
  if (rotation_ > 0) rotate_blocks(out, cols_, rotation_, out);
}

}  // namespace sluice::cpu
