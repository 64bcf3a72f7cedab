#include "base/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace sluice {
namespace {

TEST(Bf16, RoundsToNearestEven) {
  EXPECT_EQ(round_to_bf16(1 + 0x1p-8F), 1);
  EXPECT_EQ(round_to_bf16(1 + 0x1p-8F + 0x1p-23F), 1 + 0x1p-7F);
  EXPECT_EQ(round_to_bf16(-1 - 0x3p-8F), -1 - 0x1p-6F);
  EXPECT_EQ(round_to_bf16(0x1.FFFFFEp127F), INFINITY);
}

TEST(Bf16, KeepsEveryNaN) {
  for (const uint32_t bits : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(round_to_bf16(std::bit_cast<float>(bits)))) << bits;
  }
}

TEST(F16, WidensEveryValueExactly) {
  for (int bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const auto fraction = static_cast<float>(bits & 0x3FF);
    const float value =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(f16_to_float(bits), value);
    ASSERT_EQ(f16_to_float(bits | 0x8000), -value);
  }
  EXPECT_EQ(f16_to_float(0xFC00), -INFINITY);
  EXPECT_TRUE(std::isnan(f16_to_float(0x7C01)));
}

}  // namespace
}  // namespace sluice
