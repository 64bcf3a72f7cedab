#include "emulation/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "backend/cuda/kernels/ptx.cuh"
#include "base/numbers.h"
#include "emulation/block.h"

namespace sluice::emulation {
namespace {

using Float4 = float __attribute__((vector_size(16)));

template <typename Sum>
constexpr int kDepth = std::is_integral_v<Sum> ? 32 : 16;

// Floats serve for bytes too: a sum of 32 of their products is exact.
template <typename Sum>
std::array<float, kDepth<Sum>> decode(const OperandRow& row, DType type) {
  using Element = std::conditional_t<std::is_integral_v<Sum>, int8_t, uint16_t>;
  const auto elements = std::bit_cast<std::array<Element, kDepth<Sum>>>(row);
  std::array<float, kDepth<Sum>> values;
  for (int k = 0; k < kDepth<Sum>; ++k)
    values[k] = std::is_integral_v<Sum> ? elements[k]
                : type == DType::kBf16  ? bf16_to_float(elements[k])
                                        : f16_to_float(elements[k]);
  return values;
}

// Integer sums wrap, as they may over rows of padding.
void accumulate(int32_t& sum, float value) {
  sum = static_cast<int32_t>(int64_t{sum} + static_cast<int32_t>(value));
}

void accumulate(float& sum, float value) { sum += value; }

struct MmaOperands {
  DType type;
  void* sums;
  const uint32_t* a;
  uint32_t b0;
  uint32_t b1;
};

void execute_mma(const LaneOperands& lanes) {
  WarpRows a;
  std::array<OperandRow, 8> b;
  std::array<void*, kWarpSize> sums;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& operands = *static_cast<const MmaOperands*>(lanes[lane]);
    place_a_fragment(lane, operands.a, a);
    // Lane 4g + t holds words t and t + 4 of column g.
    b[lane / 4][lane % 4] = operands.b0;
    b[lane / 4][lane % 4 + 4] = operands.b1;
    sums[lane] = operands.sums;
  }
  multiply_add(static_cast<const MmaOperands*>(lanes[0])->type, a, b.data(), 8, sums);
}

struct LoadOperands {
  uint32_t* fragment;
  const char* row;
};

// Of each matrix, lane 4g + t receives word t of row g.
void execute_load(const LaneOperands& lanes) {
  const auto operands = [&](int lane) { return static_cast<const LoadOperands*>(lanes[lane]); };
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const char* row = operands(8 * matrix + lane / 4)->row;
      std::memcpy(&operands(lane)->fragment[matrix], row + lane % 4 * 4, 4);
    }
  }
}

constexpr WarpInstruction kMma = {"mma", true, execute_mma};
constexpr WarpInstruction kLoad = {"ldmatrix", true, execute_load};

template <typename Sum>
void add_products(DType type, const WarpRows& a, const OperandRow* b, int columns,
                  const std::array<void*, kWarpSize>& lane_sums) {
  Float4 a_by_k[kDepth<Sum>][4];
  for (int row = 0; row < 16; ++row) {
    const auto values = decode<Sum>(a[row], type);
    for (int k = 0; k < kDepth<Sum>; ++k) a_by_k[k][row / 4][row % 4] = values[k];
  }
  for (int column = 0; column < columns; column += 2) {
    const std::array pair = {decode<Sum>(b[column], type), decode<Sum>(b[column + 1], type)};
    Float4 products[2][4] = {};
    for (int k = 0; k < kDepth<Sum>; ++k) {
      for (int i = 0; i < 8; ++i) products[i / 4][i % 4] += a_by_k[k][i % 4] * pair[i / 4][k];
    }
    for (int group = 0; group < 8; ++group) {
      Sum* sums = static_cast<Sum*>(lane_sums[4 * group + column % 8 / 2]) + column / 8 * 4;
      for (int i = 0; i < 4; ++i) {
        const int row = group + i / 2 * 8;
        accumulate(sums[i], products[i % 2][row / 4][row % 4]);
      }
    }
  }
}

}  // namespace

void multiply_add(DType type, const WarpRows& a, const OperandRow* b, int columns,
                  const std::array<void*, kWarpSize>& lane_sums) {
  (type == DType::kInt8 ? add_products<int32_t> : add_products<float>)(type, a, b, columns,
                                                                       lane_sums);
}

}  // namespace sluice::emulation

namespace sluice::cuda::ptx {

void load_matrices(uint32_t (&fragment)[4], const void* shared_row) {
  emulation::require_shared("ldmatrix", shared_row, 16, 16);
  emulation::LoadOperands operands = {fragment, static_cast<const char*>(shared_row)};
  emulation::execute_together(emulation::kLoad, ~0U, &operands);
}

void mma(DType type, void* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::MmaOperands operands = {type, sums, a, b0, b1};
  emulation::execute_together(emulation::kMma, ~0U, &operands);
}

uint16_t narrow_to_f16(float value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7E00 : 0x7C00);
  // Counted in steps of its binade, a value runs on into the exponent field, subnormals too.
  const int exponent = std::max(value == 0 ? -14 : std::ilogb(value), -14);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return sign | std::min((exponent + 14) * 1024 + steps, 0x7C00);
}

}  // namespace sluice::cuda::ptx
