// What holds for wire rows on every instruction set. Python checks the values against ml_dtypes.

#include <array>
#include <limits>
#include <random>

#include "base/numbers.h"
#include "support/kernel_sets.h"
#include "support/matchers.h"

namespace sluice {
namespace {

using WireRow = std::vector<std::byte>;

constexpr std::array kAllWireFormats = {WireFormat::kBf16, WireFormat::kInt8, WireFormat::kFp8,
                                        WireFormat::kMxFp8, WireFormat::kMxFp4};
constexpr std::array kWireWidths = {1, 7, 31, 32, 33, 100, 2048};

std::vector<float> row_of_many_magnitudes(int cols) {
  std::mt19937 random(cols);
  std::normal_distribution<float> normal;
  std::vector<float> row(cols);
  for (float& value : row) value = std::ldexp(normal(random), static_cast<int>(random() % 12) - 8);
  return row;
}

// Written at an odd address, between two bytes that must not change.
WireRow sent(const cpu::Kernels& kernels, WireFormat format, const std::vector<float>& row) {
  constexpr std::byte kGuard{0xA5};
  const auto cols = static_cast<int>(row.size());
  WireRow guarded(wire_row_bytes(format, cols) + 2, kGuard);
  kernels.to_wire(format, row.data(), cols, &guarded[1]);
  EXPECT_EQ(guarded.front(), kGuard);
  EXPECT_EQ(guarded.back(), kGuard);
  return {guarded.begin() + 1, guarded.end() - 1};
}

std::vector<float> after_trip(const cpu::Kernels& kernels, WireFormat format,
                              std::vector<float> row) {
  const WireRow wire = sent(kernels, format, row);
  kernels.from_wire(format, wire.data(), static_cast<int>(row.size()), row.data());
  return row;
}

using Wire = test::KernelSetTest;
SLUICE_ON_EACH_KERNEL_SET(Wire);

TEST_P(Wire, AgreesWithThePortableKernels) {
  const cpu::Kernels& portable = *cpu::isa_named("portable").kernels;
  for (const WireFormat format : kAllWireFormats) {
    for (const int cols : kWireWidths) {
      const auto row = row_of_many_magnitudes(cols);
      EXPECT_EQ(sent(kernels(), format, row), sent(portable, format, row)) << cols;
      EXPECT_TRUE(
          test::same_bits(after_trip(kernels(), format, row), after_trip(portable, format, row)));
    }
  }
}

TEST_P(Wire, Int8RowsReachTheGemmAsIfQuantisedThere) {
  struct alignas(64) Encoded {
    std::array<std::byte, 8192> bytes{};
  };
  for (const int cols : kWireWidths) {
    for (const float factor : {1.0F, 0.0F, 1e-35F, std::numeric_limits<float>::infinity()}) {
      auto row = row_of_many_magnitudes(cols);
      for (float& value : row) value *= factor;
      const auto wire = sent(kernels(), WireFormat::kInt8, row);
      for (float& value : row) value = round_to_bf16(value);
      for (const DType format : {DType::kInt8, DType::kW4a8}) {
        Encoded from_wire;
        kernels().encode_int8_wire(format, wire.data(), cols, from_wire.bytes.data());
        Encoded direct;
        kernels().encode(format, row.data(), cols, direct.bytes.data());
        EXPECT_EQ(from_wire.bytes, direct.bytes) << cols << " columns times " << factor;
      }
    }
  }
}

TEST_P(Wire, ZerosStayZeros) {
  const std::vector<float> zeros(40);
  for (const WireFormat format : kAllWireFormats) {
    EXPECT_THAT(sent(kernels(), format, zeros), testing::Each(std::byte{0}));
    EXPECT_TRUE(test::same_bits(after_trip(kernels(), format, zeros), zeros));
  }
}

TEST_P(Wire, WhatIsNotFiniteStaysSo) {
  using Float = std::numeric_limits<float>;
  for (const WireFormat format : kAllWireFormats) {
    // The largest float rounds to BF16's infinity.
    for (const float bad : {Float::quiet_NaN(), -Float::infinity(), Float::max()}) {
      auto row = row_of_many_magnitudes(40);
      row.back() = bad;
      EXPECT_FALSE(std::isfinite(after_trip(kernels(), format, row).back())) << bad;
    }
  }
}

TEST_P(Wire, BlockScalesRoundDownAndFollowTheElements) {
  const std::vector<float> row = {1, -0.5F, 1.99F};
  WireRow fp8(33);
  fp8[0] = std::byte{0x78};
  fp8[1] = std::byte{0xF0};
  fp8[2] = std::byte{0x7E};
  fp8[32] = std::byte{119};
  EXPECT_EQ(sent(kernels(), WireFormat::kMxFp8, row), fp8);

  WireRow fp4(17);
  fp4[0] = std::byte{0xC6};
  fp4[1] = std::byte{0x07};
  fp4[16] = std::byte{125};
  EXPECT_EQ(sent(kernels(), WireFormat::kMxFp4, row), fp4);
}

}  // namespace
}  // namespace sluice
