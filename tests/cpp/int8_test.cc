// INT8 products are exact, at the ends of the range too.

#include <algorithm>
#include <array>
#include <limits>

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

using Int8 = test::KernelSetTest;
SLUICE_ON_EACH_KERNEL_SET(Int8);

TEST_P(Int8, ExtremeCodesNeitherSaturateNorOverflow) {
  // The last is the most columns that a plan allows.
  for (const int cols : {1, 2, 3, 67, 1 << 16}) {
    const auto weights = repeated({{127}, {-128}, {127, -128}, {-128, -128, 127}, {0}, {-1}}, cols);
    const auto inputs = repeated({{127}, {-127}, {127, -127}, {-127, 127, 127}, {127, 0, 1}}, cols);
    std::vector<float> expected;
    for (const Codes& input : inputs) {
      for (const Codes& weight : weights) {
        int64_t sum = 0;
        for (int i = 0; i < cols; ++i) sum += int64_t{input[i]} * weight[i];
        expected.push_back(static_cast<float>(sum));
      }
    }
    EXPECT_EQ(multiply_codes(backend(), weights, inputs), expected) << cols;
    expected.resize(weights.size());
    EXPECT_EQ(multiply_codes(backend(), weights, {inputs[0]}), expected) << cols << ", one row";
  }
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
