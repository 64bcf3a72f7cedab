#include "base/text.h"

#include <gtest/gtest.h>

namespace sluice {
namespace {

TEST(ParseBytes, ReadsSizesAsPeopleTypeThem) {
  EXPECT_EQ(parse_bytes("4096"), 4096);
  EXPECT_EQ(parse_bytes("12B"), 12);
  EXPECT_EQ(parse_bytes("8GiB"), int64_t{8} << 30);
  EXPECT_EQ(parse_bytes("8g"), int64_t{8} << 30);
  EXPECT_EQ(parse_bytes(" 1.5 GB "), 1'500'000'000);
  EXPECT_EQ(parse_bytes("500mb"), 500'000'000);
  EXPECT_EQ(parse_bytes(".5KiB"), 512);
  EXPECT_EQ(parse_bytes("2TiB"), int64_t{2} << 40);
}

TEST(ParseBytes, RefusesWhatItWouldHaveToGuess) {
  for (const char* text : {"", "GiB", "-1GiB", "1,5GB", "1e9", "8GiBs", "8 PiB", "50%", "nan",
                           "inf", "1.2.3", "99999999999TiB"}) {
    EXPECT_EQ(parse_bytes(text), std::nullopt) << text;
  }
}

TEST(FormatBytes, UsesTheLargestBinaryUnit) {
  EXPECT_EQ(format_bytes(1023), "1023 bytes");
  EXPECT_EQ(format_bytes(1536), "1.5 KiB");
  EXPECT_EQ(format_bytes(int64_t{3} << 30), "3.0 GiB");
  EXPECT_EQ(format_bytes(int64_t{1} << 51), "2048.0 TiB");
}

}  // namespace
}  // namespace sluice
