#include "checkpoint/random_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/numbers.h"

namespace sluice {
namespace {

// Each value is one of 256 evenly spaced levels, picked by a random byte.
class RandomRows : public RowSource {
 public:
  RandomRows(const std::string& name, int cols, DType dtype, float deviation, float mean)
      : cols_(is_quantized(dtype) ? static_cast<int>(row_bytes(dtype, cols)) : cols),
        dtype_(dtype),
        step_(deviation * std::sqrt(12.0F) / 256),
        mean_(mean) {
    for (const unsigned char c : name) seed_ = mix_bits(seed_ + c);
  }

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    switch (dtype_) {
      case DType::kInt8:
        std::fill_n(scales, count, step_);
        return fill<int8_t>(first_row, count, values, [](int code) { return code; });
      case DType::kBf16:
        return fill<uint16_t>(first_row, count, values,
                              [&](int code) { return float_to_bf16(level(code)); });
      case DType::kF16:
        return fill<uint16_t>(first_row, count, values,
                              [&](int code) { return truncate_to_f16(level(code)); });
      case DType::kF32:
        return fill<float>(first_row, count, values, [&](int code) { return level(code); });
      default:
        // 0x7F and 0xFF are FP8's NaNs.
        return fill<uint8_t>(first_row, count, values, [&](int code) {
          return dtype_ == DType::kFp8 && (code & 0x7F) == 0x7F ? 0 : code;
        });
    }
  }

 private:
  float level(int code) const { return mean_ + (static_cast<float>(code) + 0.5F) * step_; }

  template <typename T, typename Encode>
  void fill(int64_t first_row, int count, void* values, Encode encode) const {
    std::array<T, 256> levels{};
    for (int byte = 0; byte < 256; ++byte) levels[byte] = static_cast<T>(encode(byte - 128));
    auto* out = static_cast<T*>(values);
    std::vector<uint8_t> bytes(round_up(cols_, 8));
    for (int64_t row = first_row; row < first_row + count; ++row) {
      const uint64_t row_seed = mix_bits(seed_ + row);
      for (size_t i = 0; i < bytes.size(); i += 8) {
        const uint64_t word = mix_bits(row_seed + i);
        std::memcpy(&bytes[i], &word, sizeof(word));
      }
      out = std::transform(bytes.data(), bytes.data() + cols_, out,
                           [&](uint8_t byte) { return levels[byte]; });
    }
  }

  uint64_t seed_ = 0;
  int cols_;  // of bytes, if values are codes
  DType dtype_;
  float step_;
  float mean_;
};

// Gives random codes scales from a half to twice `typical`, and multipliers and offsets to match.
class RandomScales : public RowSource {
 public:
  RandomScales(const Weight& weight, float typical)
      : codes_(weight.source),
        scaling_(weight.stored_scaling),
        per_row_(scaling_.per_row(weight.cols)),
        typical_(scaling_.subgroup > 0 ? typical / kMultiplier : typical),
        min_(typical_ * static_cast<float>(code_offset(weight.stored))) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    codes_->read(first_row, count, values, scales);
    for (int64_t i = 0; i < count * per_row_; ++i) {
      const auto draw = static_cast<float>(mix_bits(first_row * per_row_ + i) % 1000);
      const auto index = static_cast<int>(i % scaling_.per_group());
      const float value = draw_to_value(index, 0.5F + draw * 0.0015F);
      uint32_t stored = 0;
      encode_scales(scaling_.type_at(index), &value, 1, &stored);
      decode_scales(scaling_.type_at(index), &stored, 1, &scales[i]);
    }
  }

 private:
  static constexpr float kMultiplier = 30;

  float draw_to_value(int index, float draw) const {
    if (index == 0) return typical_ * draw;
    if (index >= scaling_.per_subgroup()) return kMultiplier * draw;
    return scaling_.offsets == Offsets::kMins ? min_ * draw : 4 * draw - 5;
  }

  std::shared_ptr<const RowSource> codes_;
  Scaling scaling_;
  int64_t per_row_;
  float typical_;
  float min_;
};

float code_deviation(DType dtype) {
  if (dtype == DType::kFp8 || dtype == DType::kLut4) return 100;
  return dtype == DType::kFp4 ? 3 : 0.575F * static_cast<float>(code_offset(dtype));
}

}  // namespace

Weight random_weight(const std::string& name, Role role, int rows, int cols, DType dtype,
                     float deviation, float mean) {
  Weight weight;
  weight.name = name;
  weight.role = role;
  weight.rows = rows;
  weight.cols = cols;
  weight.stored = weight.format = dtype;
  weight.source = std::make_shared<RandomRows>(name, cols, dtype, deviation, mean);
  return weight;
}

Weight random_codes(const std::string& name, Role role, int rows, int cols, DType dtype,
                    Scaling scaling, float deviation) {
  Weight weight = random_weight(name, role, rows, cols, dtype, deviation);
  weight.stored_scaling = scaling;
  weight.source = std::make_shared<RandomScales>(weight, deviation / code_deviation(dtype));
  return weight;
}

Weight RandomTensors::take(const std::string& name, const Shape& shape, Role role) {
  constexpr float kResidualGain = 0.25F;
  const auto cols = static_cast<int>(shape.back());
  const int rows = std::accumulate(shape.begin(), shape.end() - 1, 1, std::multiplies());
  const auto draw = [&](float deviation, float mean = 0) {
    return random_weight(name, role, rows, cols, dtype_of_(name, role), deviation, mean);
  };
  if (role == Role::kEmbedding || role == Role::kNgramTable) return draw(1);
  if (name.ends_with("dt_bias")) return draw(0.5F, -2);
  if (name.ends_with("A_log")) return draw(0.1F, -0.7F);
  if (name.ends_with("linear_attn.norm.weight")) return draw(0.1F, 1);
  if (shape.size() == 1) return draw(0.1F);

  const bool joins_residual = name.ends_with("down_proj.weight") ||
                              name.ends_with("o_proj.weight") || name.ends_with("out_proj.weight");
  return draw((joins_residual ? kResidualGain : 1) / std::sqrt(static_cast<float>(cols)));
}

}  // namespace sluice
