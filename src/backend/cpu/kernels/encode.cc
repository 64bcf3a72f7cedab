// Rows of activations, in the forms that the matrix tiles take.

#include <algorithm>
#include <limits>

#include "backend/cpu/kernels/block_formats.h"
#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/int8_format.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// The vector form of `quantize_int8`, for up to `count` values.
class Int8Rounding {
 public:
  SLUICE_INLINE Int8Rounding(const float* values, int count) : values_(values) {
    // Magnitudes order like their bits, with infinity and NaN on top.
    Ints peaks{};
    for (int i = 0; i < count; i += kLanes)
      peaks = max(peaks, load<Ints>(values + i, count - i) & 0x7FFFFFFF);
    const auto peak = bits_as<float>(max_lane(peaks));
    const bool finite = peak <= std::numeric_limits<float>::max();
    const bool zero = !finite || peak < kSmallestInt8Peak;
    count_ = zero ? 0 : count;
    multiplier_ = zero ? 0 : 127 / peak;
    scale_ = !finite ? std::numeric_limits<float>::quiet_NaN() : zero ? 0 : peak / 127;
  }

  float scale() const { return scale_; }
  SLUICE_INLINE Ints codes(int first) const {
    const Floats shifted = load(values_ + first, count_ - first) * multiplier_ + kRoundingShift;
    return bits_as<Ints>(shifted) - bits_as<int32_t>(kRoundingShift);
  }

 private:
  const float* values_;
  int count_;
  float multiplier_;
  float scale_;
};

// The same for a block with a zero point: a value is (its code + `zero_code`) * `scale`.
class AsymmetricRounding {
 public:
  SLUICE_INLINE AsymmetricRounding(const float* values, int count) : values_(values) {
    Ints highs{};
    Ints lows{};
    for (int i = 0; i < count; i += kLanes) {
      const Ints bits = load<Ints>(values + i, count - i);
      highs = max(highs, bits);
      lows = max(lows, bits ^ INT32_MIN);
    }
    const float high = bits_as<float>(max_lane(highs)) / 2;
    const float low = bits_as<float>(max_lane(lows)) / 2;
    const float reach = high + low;
    const bool finite = reach <= std::numeric_limits<float>::max();
    const bool zero = !finite || reach < kSmallestInt8Peak;
    count_ = zero ? 0 : count;
    multiplier_ = zero ? 0 : kAsymmetricReach / reach;
    scale_ = !finite ? std::numeric_limits<float>::quiet_NaN()
             : zero  ? 0
                     : reach / kAsymmetricReach;
    shifted_zero_ = zero ? kRoundingShift : (high - low) * multiplier_ + kRoundingShift;
  }

  float scale() const { return scale_; }
  float zero_code() const { return shifted_zero_ - kRoundingShift; }
  SLUICE_INLINE Ints codes(int first) const {
    const Floats shifted = load(values_ + first, count_ - first) * multiplier_ + kRoundingShift;
    return bits_as<Ints>(shifted) - bits_as<int32_t>(shifted_zero_);
  }

 private:
  const float* values_;
  int count_;
  float multiplier_;
  float scale_;
  float shifted_zero_;
};

template <typename CodesAt>
SLUICE_INLINE void store_int8_row(int cols, float scale, std::byte* encoded, CodesAt codes_at) {
  Int8Format::store_row(cols, encoded, codes_at);
  reinterpret_cast<RowHeader*>(encoded)->scale = scale;
}

InputBlock& block_of(std::byte* encoded, int first) {
  return reinterpret_cast<InputBlock*>(encoded + sizeof(RowHeader))[first / kScaleBlock];
}

template <typename Format, typename Rounding>
SLUICE_INLINE void store_block(const Rounding& rounding, int first, InputBlock& out) {
  int32_t wide[kScaleBlock];
  SLUICE_UNROLL
  for (int i = 0; i < kScaleBlock; i += kLanes) store(rounding.codes(first + i), wide + i);
  int8_t codes[kScaleBlock];
  for (int i = 0; i < kScaleBlock; ++i) codes[i] = static_cast<int8_t>(wide[i]);
  Format::store_inputs(codes, rounding.scale(), out);
}

template <typename Format>
void encode_by_blocks(const float* row, int cols, std::byte* encoded) {
  for (int i = 0; i < cols; i += kScaleBlock) {
    InputBlock& block = block_of(encoded, i);
    const int count = std::min(cols - i, kScaleBlock);
    if constexpr (Format::Products::kIsAsymmetric) {
      const AsymmetricRounding rounding(row + i, count);
      store_block<Format>(rounding, 0, block);
      block.add_offset(rounding.zero_code() * rounding.scale());
    } else {
      store_block<Format>(Int8Rounding(row + i, count), 0, block);
    }
  }
}

void encode_floats(bool as_bf16, const float* row, int cols, std::byte* encoded) {
  std::byte* values = encoded + sizeof(RowHeader);
  for (int i = 0; i < round_up(cols, kScaleBlock); i += kLanes) {
    const Floats inputs = load(row + i, cols - i);
    if (as_bf16) {
      Bf16Format::store_inputs(inputs, values, i);
    } else {
      store(inputs, values + i * sizeof(float));
    }
  }
}

size_t encoded_block_bytes(DType format) {
  if (takes_int8_blocks(format)) return sizeof(InputBlock);
  if (format == DType::kInt8) return Int8Format::kBlockBytes;
  const bool as_bf16 = input_form(format) == DType::kBf16;
  return kScaleBlock * (as_bf16 ? Bf16Format::kInputBytes / Bf16Format::kGroup : sizeof(float));
}

}  // namespace

size_t encoded_bytes(DType format, int cols) {
  const size_t bytes = ceil_div(cols, kScaleBlock) * encoded_block_bytes(format);
  return sizeof(RowHeader) + round_up(bytes, sizeof(RowHeader));
}

void encode(DType format, const float* row, int cols, std::byte* encoded) {
  if (takes_int8_blocks(format) && !takes_int8_rows(format)) {
    return with_block_format(
        format, [&]<typename Format>(Format) { encode_by_blocks<Format>(row, cols, encoded); });
  }
  if (!takes_int8_rows(format)) {
    return encode_floats(input_form(format) == DType::kBf16, row, cols, encoded);
  }
  const Int8Rounding rounding(row, cols);
  if (format == DType::kInt8) {
    return store_int8_row(cols, rounding.scale(), encoded,
                          [&](int i) { return rounding.codes(i); });
  }
  for (int i = 0; i < cols; i += kScaleBlock)
    store_block<W4a8Format>(rounding, i, block_of(encoded, i));
}

void encode_int8_wire(DType format, const std::byte* wire, int cols, std::byte* encoded) {
  const auto scale = load<float>(wire + wire_row_bytes(WireFormat::kInt8, cols) - sizeof(float));
  if (format == DType::kInt8) {
    return store_int8_row(cols, scale, encoded,
                          [&](int i) { return widen(load<Bytes>(wire + i)); });
  }
  for (int i = 0; i < cols; i += kScaleBlock) {
    int8_t codes[kScaleBlock];
    std::memcpy(codes, wire + i, sizeof(codes));
    W4a8Format::store_inputs(codes, scale, block_of(encoded, i));
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
