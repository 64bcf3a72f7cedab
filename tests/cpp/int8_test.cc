// INT8 products are exact, at the ends of the range too.

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <random>

#include "support/kernel_sets.h"
#include "support/matchers.h"

namespace sluice {
namespace {

using Codes = std::vector<int8_t>;

class CodeRows : public RowSource {
 public:
  explicit CodeRows(std::vector<Codes> rows) : rows_(std::move(rows)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    auto* out = static_cast<int8_t*>(values);
    for (int row = 0; row < count; ++row) out = std::ranges::copy(rows_[first_row + row], out).out;
    std::fill_n(scales, count, 1);
  }

 private:
  std::vector<Codes> rows_;
};

// Each pattern, repeated to fill a row.
std::vector<Codes> repeated(const std::vector<Codes>& patterns, int cols) {
  std::vector<Codes> rows;
  for (const Codes& pattern : patterns) {
    Codes& row = rows.emplace_back(cols);
    for (int i = 0; i < cols; ++i) row[i] = pattern[i % pattern.size()];
  }
  return rows;
}

// Weights and inputs both have the scale 1, since every input row peaks at 127.
std::vector<float> multiply_codes(const Backend& backend, const std::vector<Codes>& weights,
                                  const std::vector<Codes>& inputs) {
  Weight weight;
  weight.rows = static_cast<int>(weights.size());
  weight.cols = static_cast<int>(weights[0].size());
  weight.stored = weight.format = DType::kInt8;
  weight.source = std::make_shared<CodeRows>(weights);
  const auto linear = backend.ops->load_linear(std::array{weight});
  const auto in = backend.ops->make_buffer(BufferKind::kMatrixInput, weight.cols);
  const auto out = backend.ops->make_buffer(BufferKind::kProjection, weight.rows);

  std::vector<float> values;
  for (const Codes& row : inputs) values.insert(values.end(), row.begin(), row.end());
  in->write(weight.cols, values);
  Step step;
  step.tokens.resize(inputs.size());
  backend.ops->run(step, nullptr, [&](const ForwardBatch& batch) {
    backend.ops->linear(batch, *linear, *in, 1, *out);
  });
  values.resize(inputs.size() * weights.size());
  out->read(0, values);
  return values;
}

std::vector<float> exact_products(const std::vector<Codes>& weights,
                                  const std::vector<Codes>& inputs) {
  std::vector<float> products;
  for (const Codes& input : inputs) {
    for (const Codes& weight : weights) {
      products.push_back(static_cast<float>(
          std::inner_product(input.begin(), input.end(), weight.begin(), int64_t{0})));
    }
  }
  return products;
}

using Int8 = test::KernelSetTest;
SLUICE_ON_EACH_KERNEL_SET(Int8);

TEST_P(Int8, ExtremeCodesNeitherSaturateNorOverflow) {
  // The last is the most columns that a plan allows.
  for (const int cols : {1, 2, 3, 67, 1 << 16}) {
    const auto weights = repeated({{127}, {-128}, {127, -128}, {-128, -128, 127}, {0}, {-1}}, cols);
    const auto inputs = repeated({{127}, {-127}, {127, -127}, {-127, 127, 127}, {127, 0, 1}}, cols);
    std::vector<float> expected = exact_products(weights, inputs);
    EXPECT_EQ(multiply_codes(backend(), weights, inputs), expected) << cols;
    expected.resize(weights.size());
    EXPECT_EQ(multiply_codes(backend(), weights, {inputs[0]}), expected) << cols << ", one row";
  }
}

// AVX2 sums small codes in 16 bits, so these lie on both sides of what fits.
TEST_P(Int8, CodesOfAnySpreadAreExact) {
  constexpr int kCols = 1021;
  std::mt19937 random(7);
  std::vector<Codes> weights =
      repeated({{127}, {-128}, {127, -128}, {-128, -128, 127, 127}}, kCols);
  std::vector<Codes> inputs = repeated(
      {{64}, {-64}, {63, 64}, {-64, -64, 0, 0, -64, -63, 0, 0}, {-65, -64, 0, 0, 0, 0, 0, 0}},
      kCols);
  for (const int reach : {20, 34, 50, 66, 90, 127}) {
    for (const int least : {-reach, reach - 4}) {
      std::uniform_int_distribution code(least, reach);
      Codes& input = inputs.emplace_back(kCols);
      std::ranges::generate(input, [&] { return code(random); });
      // These weights take every sum as far from zero as it can go.
      std::ranges::transform(input, weights.emplace_back(kCols).begin(),
                             [](int8_t value) { return value < 0 ? -128 : 127; });
    }
  }
  for (Codes& input : inputs) input.back() = 127;
  EXPECT_EQ(multiply_codes(backend(), weights, inputs), exact_products(weights, inputs));
}

TEST(QuantizeInt8, RoundsHalvesToEven) {
  const std::array<float, 6> row = {-254, 1, 3, 5, -1, 253};
  std::array<int8_t, 6> codes{};
  EXPECT_EQ(quantize_int8(row.data(), 6, codes.data()), 2);
  EXPECT_THAT(codes, testing::ElementsAre(-127, 0, 2, 2, 0, 126));
}

TEST(QuantizeInt8, GivesZerosForRowsThatItCannotScale) {
  using Float = std::numeric_limits<float>;
  for (const float peak : {0.0F, Float::denorm_min(), Float::infinity(), Float::quiet_NaN()}) {
    const std::array<float, 2> row = {0, peak};
    std::array<int8_t, 2> codes = {1, 1};
    const float scale = quantize_int8(row.data(), 2, codes.data());
    EXPECT_TRUE(std::isfinite(peak) ? scale == 0 : std::isnan(scale)) << peak;
    EXPECT_THAT(codes, testing::Each(0)) << peak;
  }
}

}  // namespace
}  // namespace sluice
