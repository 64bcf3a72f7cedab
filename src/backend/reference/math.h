#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "checkpoint/weight.h"

namespace sluice::reference {

using Row = std::vector<float>;
using Values = std::span<const float>;

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }

inline Row copy_of(Values values) { return {values.begin(), values.end()}; }
inline Values head_of(Values values, size_t head, size_t dim) {
  return values.subspan(head * dim, dim);
}
inline void append(Row& row, Values values) { row.insert(row.end(), values.begin(), values.end()); }

double dot(Values a, Values b);
Row rms_norm(Values x, Values weight, float eps);
Row layer_norm(Values x, Values weight, Values bias, float eps);
Row gelu(Values x, bool by_tanh);
Row swiglu(Values gate, Values up);
Row rounded_to_bf16(Values x);

class Matrix {
 public:
  explicit Matrix(const Weight& weight);

  Row row(int index) const;  // dequantised
  // x in the basis of the stored rows, and the product with that, bias included.
  Row rotated(Values x) const;
  Row times_rotated(Values x) const;
  Row times(Values x) const { return times_rotated(rotated(x)); }

 private:
  std::span<const double> stored_row(int index) const {
    return std::span(values_).subspan(index * cols_, cols_);
  }

  size_t cols_;
  size_t rotation_;
  size_t int8_inputs_;  // that share a scale; 0 if inputs stay floats
  bool is_asymmetric_;
  std::vector<double> values_;  // which hold any code times its scale exactly
  Row bias_;
};

}  // namespace sluice::reference
