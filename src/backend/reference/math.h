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

double dot(Values a, Values b);
Row rms_norm(Values x, Values weight, float eps);
Row swiglu(Values gate, Values up);
Row rounded_to_bf16(Values x);

class Matrix {
 public:
  explicit Matrix(const Weight& weight);

  Row row(int index) const;   // dequantised
  Row times(Values x) const;  // with the bias

 private:
  Values stored_row(int index) const { return Values(values_).subspan(index * cols_, cols_); }

  size_t cols_;
  bool int8_;
  Row values_;  // an INT8 matrix's codes
  Row scales_;
  Row bias_;
};

}  // namespace sluice::reference
