#include "backend/reference/math.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <numeric>

#include "base/hadamard.h"
#include "base/numbers.h"

namespace sluice::reference {
namespace {

// See kAsymmetricReach. The zero point is a whole number of steps, so it moves no value.
void round_asymmetrically(std::span<double> block) {
  const auto [low, high] = std::ranges::minmax(block);
  const float reach =
      static_cast<float>(std::max(high, 0.0)) / 2 - static_cast<float>(std::min(low, 0.0)) / 2;
  const float multiplier = reach < kSmallestInt8Peak ? 0 : kAsymmetricReach / reach;
  for (double& value : block)
    value =
        double{std::nearbyint(static_cast<float>(value) * multiplier)} * (reach / kAsymmetricReach);
}

}  // namespace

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

Row layer_norm(Values x, Values weight, Values bias, float eps) {
  const double mean = std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
  Row centred;
  for (const float value : x) centred.push_back(static_cast<float>(value - mean));
  Row out = rms_norm(centred, weight, eps);
  for (size_t i = 0; i < out.size(); ++i) out[i] += bias[i];
  return out;
}

Row gelu(Values x, bool by_tanh) {
  Row out;
  for (const double value : x) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * std::pow(value, 3));
    const double step = by_tanh ? std::tanh(inner) : std::erf(value / std::numbers::sqrt2);
    out.push_back(static_cast<float>(value * (1 + step) / 2));
  }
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
      rotation_(weight.rotation),
      int8_inputs_(takes_int8_rows(weight.format)     ? cols_
                   : takes_int8_blocks(weight.format) ? kScaleBlock
                                                      : 0),
      is_asymmetric_(weight.format == DType::kGroupedInt8),
      bias_(weight.bias ? weight.bias->read_floats() : Row(weight.rows)) {
  const Scaling scaling = weight.scaling();
  std::vector<std::byte> bytes(row_bytes(weight.format, weight.cols));
  Row scales(scaling.per_row(weight.cols), 1);
  Row codes(cols_);
  values_.reserve(weight.size());
  for (int row = 0; row < weight.rows; ++row) {
    weight.read(row, 1, bytes.data(), scales.data());
    to_floats(weight.format, bytes.data(), weight.cols, codes.data());
    if (is_quantized(weight.format))
      apply_scales(weight.format, scaling, scales.data(), weight.cols, codes.data());
    values_.insert(values_.end(), codes.begin(), codes.end());
  }
}

Row Matrix::row(int index) const {
  return rotated(Row(stored_row(index).begin(), stored_row(index).end()));
}

Row Matrix::rotated(Values x) const {
  Row out(x.begin(), x.end());
  if (rotation_ > 0)
    rotate_blocks(x.data(), static_cast<int>(cols_), static_cast<int>(rotation_), out.data());
  return out;
}

Row Matrix::times_rotated(Values x) const {
  std::vector<double> input(x.begin(), x.end());
  std::vector<int8_t> codes(int8_inputs_);
  for (size_t first = 0; int8_inputs_ > 0 && first < cols_; first += int8_inputs_) {
    const auto count = static_cast<int>(std::min(int8_inputs_, cols_ - first));
    if (is_asymmetric_) {
      round_asymmetrically(std::span(input).subspan(first, count));
      continue;
    }
    const double scale = quantize_int8(&x[first], count, codes.data());
    for (int i = 0; i < count; ++i) input[first + i] = codes[i] * scale;
  }
  Row out(bias_.size());
  for (int i = 0; i < std::ssize(out); ++i) {
    const double sum = std::inner_product(input.begin(), input.end(), stored_row(i).begin(), 0.0);
    out[i] = static_cast<float>(sum) + bias_[i];
  }
  return out;
}

}  // namespace sluice::reference
