// Rows to and from their wire formats, a block of 32 elements at a time.

#include <algorithm>
#include <limits>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr int kWireBlock = 32;
constexpr float kWireNan = std::numeric_limits<float>::quiet_NaN();
constexpr int kE8m0Nan = 255;

// An element type turns scaled values into codes and back, a code in each lane.
struct Int8Element {
  static constexpr int kBits = 8;
  static constexpr float kLargest = 127;

  static SLUICE_INLINE Ints encode(Floats values) {
    return bits_as<Ints>(values + kRoundingShift) - bits_as<int32_t>(kRoundingShift);
  }
  static SLUICE_INLINE Floats decode(Ints codes) {
    return __builtin_convertvector((codes ^ 0x80) - 0x80, Floats);
  }
};

// Rounds to nearest even and saturates. Its scale, never a code, says that a value is not finite.
template <int kExponentBits, int kMantissaBits, int kLargestValue>
struct SmallFloat {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr float kLargest = kLargestValue;
  static constexpr int kLargestExponent = std::bit_width(unsigned{kLargestValue}) - 1;
  static constexpr int kSign = 1 << (kBits - 1);
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kRebias = (127 - kBias) << kMantissaBits;
  static constexpr float kMinNormal = 1.0F / (1 << (kBias - 1));
  static constexpr float kMinSubnormal = kMinNormal / (1 << kMantissaBits);

  static SLUICE_INLINE Ints encode(Floats values) {
    const auto unclamped = bits_as<Floats>(bits_as<Ints>(values) & 0x7FFFFFFF);
    const Floats magnitude = unclamped > kLargest ? splat(kLargest) : unclamped;
    const auto bits = bits_as<Ints>(magnitude);
    const Ints rounded = bits + ((1 << (kDroppedBits - 1)) - 1) + ((bits >> kDroppedBits) & 1);
    const Ints normal = (rounded >> kDroppedBits) - kRebias;
    const Ints subnormal = Int8Element::encode(magnitude * (1 / kMinSubnormal));
    return (magnitude < kMinNormal ? subnormal : normal) | ((bits_as<Ints>(values) < 0) & kSign);
  }

  static SLUICE_INLINE Floats decode(Ints codes) {
    const Ints magnitude = codes & (kSign - 1);
    const auto normal = bits_as<Floats>((magnitude + kRebias) << kDroppedBits);
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * kMinSubnormal;
    const Words sign = bits_as<Words>(codes & kSign) << (32 - kBits);
    return bits_as<Floats>(bits_as<Words>(magnitude < (1 << kMantissaBits) ? subnormal : normal) |
                           sign);
  }
};

using E4m3 = SmallFloat<4, 3, 448>;
using E2m1 = SmallFloat<2, 1, 6>;

template <typename Element>
constexpr size_t element_bytes(int cols) {
  return static_cast<size_t>(round_up(cols, kWireBlock)) * Element::kBits / 8;
}

// The largest magnitude, rounded to BF16. Magnitudes order like their bits, with NaN on top.
SLUICE_INLINE float rounded_peak(const float* values, int count) {
  Ints peak{};
  for (int i = 0; i < count; i += kLanes) {
    peak = max(peak, load<Ints>(values + i, count - i) & 0x7FFFFFFF);
  }
  return round_to_bf16(bits_as<float>(max_lane(peak)));
}

// Reads up to `count` values, and writes a whole block.
template <typename Element>
SLUICE_INLINE void write_block(const float* values, int count, float multiplier, std::byte* out) {
  int32_t codes[kWireBlock];
  SLUICE_UNROLL
  for (int i = 0; i < kWireBlock; i += kLanes) {
    store(Element::encode(rounded_to_bf16(load(values + i, count - i)) * multiplier), codes + i);
  }
  for (size_t i = 0; i < element_bytes<Element>(kWireBlock); ++i) {
    out[i] = std::byte(Element::kBits == 8 ? codes[i] : codes[2 * i] | codes[2 * i + 1] << 4);
  }
}

template <typename Element>
SLUICE_INLINE void read_block(const std::byte* in, float scale, int count, float* values) {
  int32_t codes[kWireBlock];
  for (size_t i = 0; i < element_bytes<Element>(kWireBlock); ++i) {
    const auto byte = std::to_integer<int32_t>(in[i]);
    if constexpr (Element::kBits == 8) {
      codes[i] = byte;
    } else {
      codes[2 * i] = byte & 0xF;
      codes[2 * i + 1] = byte >> 4;
    }
  }
  SLUICE_UNROLL
  for (int i = 0; i < kWireBlock; i += kLanes) {
    store(Element::decode(load<Ints>(codes + i)) * scale, values + i, count - i);
  }
}

// `quantize_int8`'s rule, for any element type.
template <typename Element>
void write_with_row_scale(const float* row, int cols, std::byte* wire) {
  const float peak = rounded_peak(row, cols);
  const bool finite = peak <= std::numeric_limits<float>::max();
  const bool zero = !finite || peak < kSmallestInt8Peak;
  const float multiplier = zero ? 0 : Element::kLargest / peak;
  for (int i = 0; i < cols; i += kWireBlock) {
    write_block<Element>(row + i, zero ? 0 : cols - i, multiplier,
                         wire + element_bytes<Element>(i));
  }
  const float scale = !finite ? kWireNan : zero ? 0 : peak / Element::kLargest;
  store(scale, wire + element_bytes<Element>(cols));
}

template <typename Element>
void read_with_row_scale(const std::byte* wire, int cols, float* row) {
  const auto scale = load<float>(wire + element_bytes<Element>(cols));
  for (int i = 0; i < cols; i += kWireBlock) {
    read_block<Element>(wire + element_bytes<Element>(i), scale, cols - i, row + i);
  }
}

SLUICE_INLINE float e8m0_to_float(int code) {
  return code == kE8m0Nan ? kWireNan : code == 0 ? 0x1p-127F : bits_as<float>(code << 23);
}

// A block's scale comes from its peak's exponent alone, so the top of a block can saturate.
template <typename Element>
void write_with_block_scales(const float* row, int cols, std::byte* wire) {
  std::byte* scales = wire + element_bytes<Element>(cols);
  for (int i = 0; i < cols; i += kWireBlock) {
    const int count = std::min(cols - i, kWireBlock);
    const int exponent = bits_as<int32_t>(rounded_peak(row + i, count)) >> 23;
    const bool finite = exponent != 0xFF;
    const int scale = std::max(exponent - Element::kLargestExponent, 0);
    write_block<Element>(row + i, finite ? count : 0, e8m0_to_float(2 * 127 - scale),
                         wire + element_bytes<Element>(i));
    scales[i / kWireBlock] = std::byte(finite ? scale : kE8m0Nan);
  }
}

template <typename Element>
void read_with_block_scales(const std::byte* wire, int cols, float* row) {
  const std::byte* scales = wire + element_bytes<Element>(cols);
  for (int i = 0; i < cols; i += kWireBlock) {
    const float scale = e8m0_to_float(std::to_integer<int>(scales[i / kWireBlock]));
    read_block<Element>(wire + element_bytes<Element>(i), scale, cols - i, row + i);
  }
}

void write_bf16(const float* row, int cols, std::byte* wire) {
  for (int i = 0; i < round_up(cols, kWireBlock); i += kLanes) {
    store(to_bf16(load(row + i, cols - i)), wire + i * sizeof(uint16_t));
  }
}

void read_bf16(const std::byte* wire, int cols, float* row) {
  for (int i = 0; i < cols; i += kLanes) {
    store(from_bf16(load<Halves>(wire + i * sizeof(uint16_t))), row + i, cols - i);
  }
}

}  // namespace

void to_wire(WireFormat format, const float* row, int cols, std::byte* wire) {
  switch (format) {
    case WireFormat::kBf16:
      return write_bf16(row, cols, wire);
    case WireFormat::kInt8:
      return write_with_row_scale<Int8Element>(row, cols, wire);
    case WireFormat::kFp8:
      return write_with_row_scale<E4m3>(row, cols, wire);
    case WireFormat::kMxFp8:
      return write_with_block_scales<E4m3>(row, cols, wire);
    case WireFormat::kMxFp4:
      return write_with_block_scales<E2m1>(row, cols, wire);
  }
}

void from_wire(WireFormat format, const std::byte* wire, int cols, float* row) {
  switch (format) {
    case WireFormat::kBf16:
      return read_bf16(wire, cols, row);
    case WireFormat::kInt8:
      return read_with_row_scale<Int8Element>(wire, cols, row);
    case WireFormat::kFp8:
      return read_with_row_scale<E4m3>(wire, cols, row);
    case WireFormat::kMxFp8:
      return read_with_block_scales<E4m3>(wire, cols, row);
    case WireFormat::kMxFp4:
      return read_with_block_scales<E2m1>(wire, cols, row);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
