#include "backend/reference/math.h"

#include <algorithm>
#include <cstddef>

#include "base/numbers.h"

namespace sluice::reference {

double dot(Values a, Values b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

Row rms_norm(Values x, Values weight, float eps) {
  const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + eps);
  Row out(x.size());
  for (size_t i = 0; i < x.size(); ++i) out[i] = static_cast<float>(x[i] / rms * weight[i]);
  return out;
}

Row swiglu(Values gate, Values up) {
  Row out(gate.size());
  for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<float>(silu(gate[i]) * up[i]);
  return out;
}

Row rounded_to_bf16(Values x) {
  Row out(x.size());
  std::ranges::transform(x, out.begin(), round_to_bf16);
  return out;
}

Matrix::Matrix(const Weight& weight)
    : cols_(weight.cols),
      int8_(weight.format == DType::kInt8),
      values_(weight.size()),
      scales_(weight.rows, 1),
      bias_(weight.bias ? weight.bias->read_floats() : Row(weight.rows)) {
  std::vector<std::byte> bytes(weight.size() * dtype_bytes(weight.format));
  weight.read(0, weight.rows, bytes.data(), scales_.data());
  to_floats(weight.format, bytes.data(), weight.size(), values_.data());
}

Row Matrix::row(int index) const {
  Row out;
  for (const float value : stored_row(index)) out.push_back(value * scales_[index]);
  return out;
}

Row Matrix::times(Values x) const {
  Row input(x.begin(), x.end());
  float input_scale = 1;
  if (int8_) {
    std::vector<int8_t> codes(cols_);
    input_scale = quantize_int8(x.data(), static_cast<int>(cols_), codes.data());
    input.assign(codes.begin(), codes.end());
  }
  Row out(bias_.size());
  for (int i = 0; i < std::ssize(out); ++i) {
    out[i] = static_cast<float>(dot(stored_row(i), input)) * scales_[i] * input_scale + bias_[i];
  }
  return out;
}

}  // namespace sluice::reference
