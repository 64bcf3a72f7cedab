// The rotation, the 4-bit rounding, and the exactness of products with codes.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/hadamard.h"
#include "base/int4.h"
#include "checkpoint/gguf/ggml_types.h"
#include "checkpoint/random_tensors.h"
#include "support/kernel_sets.h"
#include "support/matchers.h"

namespace sluice {
namespace {

std::vector<float> uniform_values(const std::string& name, int count) {
  return random_weight(name, Role::kVector, 1, count, DType::kF32, 1).read_floats();
}

TEST(Rotation, IsSylvestersMatrix) {
  const std::vector<float> row = uniform_values("row", 256);
  for (const unsigned block : {32, 64, 128}) {
    std::vector<float> rotated = row;
    rotate_blocks(rotated.data(), 256, static_cast<int>(block), rotated.data());
    for (unsigned i = 0; i < 256; ++i) {
      double sum = 0;
      for (unsigned j = 0; j < block; ++j)
        sum += row[i / block * block + j] * (std::popcount(i & j) % 2 == 0 ? 1.0 : -1.0);
      EXPECT_NEAR(rotated[i], sum / std::sqrt(block), 1e-5) << block << ", " << i;
    }
  }
}

TEST(Rotation, CanBeUndoneForADeviceThatLacksIt) {
  Weight weight = random_weight("weight", Role::kExperts, 1, 64, DType::kInt8, 1);
  std::vector<float> expected = weight.read_floats();
  rotate_blocks(expected.data(), 64, 32, expected.data());
  weight.stored_rotation = 32;
  std::array<int8_t, 64> codes{};
  float scale = 0;
  weight.read(0, 1, codes.data(), &scale);
  for (int i = 0; i < 64; ++i) EXPECT_NEAR(codes[i] * scale, expected[i], 0.501 * scale);
}

TEST(QuantizeInt4, BeatsTheScaleThatClipsNothing) {
  constexpr int kCols = 100 * kScaleBlock + 7;
  std::vector<float> row = uniform_values("first", kCols);
  for (const char* name : {"second", "third"})
    std::ranges::transform(row, uniform_values(name, kCols), row.begin(), std::plus());
  std::vector<uint8_t> packed(row_bytes(DType::kW4a8, kCols));
  std::vector<float> scales(kInt4Scaling.per_row(kCols));
  ASSERT_TRUE(quantize_int4(row.data(), kCols, packed.data(), scales.data()));
  std::vector<float> codes(kCols);
  to_floats(DType::kW4a8, packed.data(), kCols, codes.data());

  double searched = 0;
  double unclipped = 0;
  for (int i = 0; i < kCols; ++i) {
    const int first = i / kScaleBlock * kScaleBlock;
    const auto [minimum, limit] =
        std::ranges::minmax(std::span(row).subspan(first, std::min(kScaleBlock, kCols - first)));
    const float plain = std::max(limit / 7, -minimum / 8);
    const float scale = scales[i / kScaleBlock];
    EXPECT_EQ(round_to_bf16(scale), scale);
    EXPECT_NEAR(codes[i], std::clamp(row[i] / scale, -8.0F, 7.0F), 0.5001);
    searched += std::pow(codes[i] * scale - row[i], 2);
    unclipped += std::pow(std::round(row[i] / plain) * plain - row[i], 2);
  }
  EXPECT_LT(searched, 0.9 * unclipped);
}

TEST(QuantizeInt4, KeepsZerosAndRefusesWhatIsNotFinite) {
  std::array<float, 3> row{};
  std::array<uint8_t, 2> codes{};
  float scale = 0;
  EXPECT_TRUE(quantize_int4(row.data(), 3, codes.data(), &scale));
  EXPECT_THAT(codes, testing::Each(0x88));
  for (const float bad : {NAN, -INFINITY}) {
    row[2] = bad;
    EXPECT_FALSE(quantize_int4(row.data(), 3, codes.data(), &scale));
  }
}

// Every byte of row r is r, but for FP8's NaNs; every scale is 1.
class EveryByte : public RowSource {
 public:
  EveryByte(DType dtype, int cols) : dtype_(dtype), bytes_(row_bytes(dtype, cols)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    for (int64_t row = first_row; row < first_row + count; ++row) {
      const bool is_nan = dtype_ == DType::kFp8 && row % 128 == 127;
      values = std::fill_n(static_cast<uint8_t*>(values), bytes_, is_nan ? 0 : row);
    }
    std::fill_n(scales, count, 1);
  }

 private:
  DType dtype_;
  int64_t bytes_;
};

using Formats = test::KernelSetTest;
SLUICE_ON_EACH_KERNEL_SET(Formats);

// The inputs are the largest whose scale is 1. With weights all alike they give the widest sums.
TEST_P(Formats, EveryCodeIsMultipliedExactly) {
  constexpr int kCols = 200;
  for (const DType dtype : {DType::kFp8, DType::kGroupedInt8, DType::kInt6, DType::kInt5,
                            DType::kInt4, DType::kW4a8, DType::kFp4, DType::kLut4}) {
    Weight weight;
    weight.rows = 256;
    weight.cols = kCols;
    weight.stored = weight.format = dtype;
    weight.stored_scaling.codebook = gguf::ggml_type_named("IQ4_NL").scaling.codebook;
    weight.source = std::make_shared<EveryByte>(dtype, kCols);
    const auto device = backend();
    const auto linear = device.ops->load_linear(std::array{weight});
    const auto in = device.ops->make_buffer(BufferKind::kMatrixInput, kCols);
    const auto out = device.ops->make_buffer(BufferKind::kProjection, weight.rows);

    const float input = dtype == DType::kGroupedInt8 ? 2 * kAsymmetricReach : 127;
    std::vector<float> inputs(kCols, input);
    inputs.resize(2 * inputs.size(), -input);
    in->write(kCols, inputs);
    Step step;
    step.tokens.resize(2);
    device.ops->run(step, nullptr, [&](const ForwardBatch& batch) {
      device.ops->linear(batch, *linear, *in, 1, *out);
    });
    std::vector<float> sums(size_t{2} * weight.rows);
    out->read(0, sums);

    const std::vector<float> values = weight.read_floats();
    for (int row = 0; row < weight.rows; ++row) {
      const auto own = std::span(values).subspan(row * kCols, kCols);
      const auto expected =
          static_cast<float>(input * std::accumulate(own.begin(), own.end(), 0.0));
      EXPECT_EQ(sums[row], expected) << dtype_name(dtype) << ", byte " << row;
      EXPECT_EQ(sums[weight.rows + row], -expected) << dtype_name(dtype) << ", byte " << row;
    }
  }
}

// Rows decide the tiles and the chunks of a panel, which is long enough here to have several.
TEST_P(Formats, ARowHasTheSameBitsAmongAnyNumber) {
  constexpr int kCols = 4500;
  constexpr int kOutputs = 5;
  const std::vector<float> inputs = uniform_values("inputs", 70 * kCols);
  std::vector<Weight> weights;
  for (const DType dtype : {DType::kFp8, DType::kInt4, DType::kW4a8, DType::kFp4}) {
    for (const Scaling scaling :
         {Scaling(), kInt4Scaling, Scaling{96, ScaleType::kF16}, Scaling{128, ScaleType::kF32}})
      weights.push_back(random_codes("weight", Role::kExperts, kOutputs, kCols, dtype, scaling, 1));
  }
  for (const char* name : {"Q2_K", "Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4"}) {
    const gguf::GgmlType& type = gguf::ggml_type_named(name);
    weights.push_back(
        random_codes(name, Role::kExperts, kOutputs, kCols, type.dtype, type.scaling, 1));
  }
  for (const DType dtype : {DType::kBf16, DType::kInt8}) {
    weights.push_back(random_weight("weight", Role::kExperts, kOutputs, kCols, DType::kBf16, 1));
    weights.back().format = dtype;
  }
  for (const Weight& weight : weights) {
    const auto device = backend();
    const auto linear = device.ops->load_linear(std::array{weight});
    const auto in = device.ops->make_buffer(BufferKind::kMatrixInput, kCols);
    const auto out = device.ops->make_buffer(BufferKind::kProjection, kOutputs);
    in->write(kCols, inputs);
    std::vector<float> all;
    for (const int rows : {70, 33, 32, 17, 16, 14, 6, 5, 4, 3, 2, 1}) {
      Step step;
      step.tokens.resize(rows);
      device.ops->run(step, nullptr, [&](const ForwardBatch& batch) {
        device.ops->linear(batch, *linear, *in, 1, *out);
      });
      std::vector<float> some(size_t{kOutputs} * rows);
      out->read(0, some);
      if (all.empty()) all = some;
      EXPECT_TRUE(test::same_bits(some, std::span(all).first(some.size())))
          << dtype_name(weight.format) << ", groups of " << weight.scaling().group << ", " << rows
          << " rows";
    }
  }
}

}  // namespace
}  // namespace sluice
