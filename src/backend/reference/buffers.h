#pragma once

#include <algorithm>

#include "backend/ops.h"
#include "backend/reference/math.h"

namespace sluice::reference {

struct RowBuffer : Buffer {
  void read(int first_row, std::span<float> values) const override {
    for (auto place = values.begin(); place != values.end();)
      place = std::ranges::copy(rows[first_row++], place).out;
  }
  void write(int cols, std::span<const float> values) override {
    rows.clear();
    for (auto row = values.begin(); row != values.end(); row += cols)
      rows.emplace_back(row, row + cols);
  }
  void overwrite(int first_row, std::span<const float> values) override {
    for (; !values.empty(); values = values.subspan(rows[first_row++].size()))
      std::copy_n(values.begin(), rows[first_row].size(), rows[first_row].begin());
  }

  BufferKind kind = BufferKind::kResidual;
  std::vector<Row> rows;
};

struct ReferenceLinear : Linear {
  std::vector<Matrix> parts;
};

inline std::vector<Row>& rows(Buffer& buffer) { return static_cast<RowBuffer&>(buffer).rows; }
inline const std::vector<Row>& rows(const Buffer& buffer) {
  return static_cast<const RowBuffer&>(buffer).rows;
}

inline Row scaled(Row row, float scale) {
  for (float& value : row) value *= scale;
  return row;
}

inline Row project(const Linear& linear, Values x, float scale) {
  Row out;
  for (const Matrix& part : static_cast<const ReferenceLinear&>(linear).parts) {
    for (const float value : part.times(x)) out.push_back(value * scale);
  }
  return out;
}

inline void fill(const ForwardBatch& batch, Buffer& out, FunctionRef<Row(int row)> make_row) {
  rows(out).resize(batch.rows_of(static_cast<RowBuffer&>(out).kind));
  for (int row = 0; row < std::ssize(rows(out)); ++row) rows(out)[row] = make_row(row);
}

}  // namespace sluice::reference
