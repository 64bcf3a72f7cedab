// Every op of every kernel set, against the reference back end.

#include <limits>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/packing.h"
#include "backend/reference/reference_backend.h"
#include "checkpoint/gguf/ggml_types.h"
#include "checkpoint/random_tensors.h"
#include "diagnostics/op_calls.h"
#include "diagnostics/op_cases.h"
#include "support/kernel_sets.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

using CpuOps = test::KernelSetTest;
SLUICE_ON_EACH_KERNEL_SET(CpuOps);

TEST_P(CpuOps, MatchTheReference) {
  const std::vector<OpCase> cases = op_cases(cpu::find_device().profile);
  ASSERT_FALSE(cases.empty());
  for (const OpCase& op : cases) {
    const OpResult actual = op.run(backend());
    EXPECT_LE(worst_row_error(actual, op.run(reference::make_backend(kOpCaseLimits))), op.limit)
        << op.name;
    EXPECT_EQ(worst_row_error(op.run(backend(3)), actual), 0) << op.name << " on three threads";
  }
}

// Nine threads share the sums of a few rows, and cut many rows into small blocks.
TEST_P(CpuOps, LongSumsMatchTheReferenceWithTheSameBitsOnAnyThreads) {
  const gguf::GgmlType& q4_k = gguf::ggml_type_named("Q4_K");
  const std::vector<MatrixKind> kinds = {{DType::kInt8},
                                         {DType::kBf16},
                                         {DType::kFp8, {96, ScaleType::kF32}},
                                         {DType::kW4a8},
                                         {q4_k.dtype, q4_k.scaling}};
  for (const std::vector<MatrixKind>& parts : {kinds, {kinds[0]}, {kinds[1]}}) {
    const int outputs = parts.size() > 1 ? 3 : 131;
    const auto run = [&](Backend device) {
      return linear_case(device, parts, outputs, 2 * cpu::kSplitCols + 100, true, DType::kBf16);
    };
    const OpResult alone = run(backend());
    EXPECT_LE(worst_row_error(alone, run(reference::make_backend(kOpCaseLimits))), kFp32Rounding);
    EXPECT_EQ(worst_row_error(run(backend(9)), alone), 0);
  }
}

TEST_P(CpuOps, AddUpToTheReferenceModel) {
  const Plan plan = test::TinyModel::plan();
  const std::vector<Token> prompt = test::random_tokens(70);
  // As one row, since rounding may swap two near-tied experts at any one position.
  const int cols = 70 * test::kTinyVocabulary;
  const OpResult actual = {cols, test::TinyModel(plan, kernels()).logits(prompt)};
  const OpResult expected = {
      cols, test::TinyModel(plan, reference::make_backend(plan.limits)).logits(prompt)};
  EXPECT_LE(worst_row_error(actual, expected), 0.04);  // the limit of BF16 models at large
}

TEST_P(CpuOps, APartialProductIsExactWhereItIsWantedAndElsewhereNeverLikelier) {
  const Backend cpu = backend(3);
  const auto linear =
      cpu.ops->load_linear(std::array{random_weight("a", Role::kHead, 200, 33, DType::kBf16, 1),
                                      random_weight("b", Role::kHead, 301, 33, DType::kBf16, 1)});
  const auto in = cpu.ops->make_buffer(BufferKind::kMatrixInput, 33);
  const auto out = cpu.ops->make_buffer(BufferKind::kProjection, 501);
  in->write(33, std::vector<float>(33, 0.5F));
  const Step step;
  const auto product = [&](Range wanted) {
    cpu.ops->partial_linear({step, 1}, *linear, wanted, *in, 1, *out);
    std::vector<float> row(501);
    out->read(0, row);
    return row;
  };
  const std::vector<float> whole = product({0, 501});
  for (const Range wanted : {Range{0, 0}, {0, 70}, {190, 20}, {200, 301}, {130, 1}}) {
    const std::vector<float> part = product(wanted);
    for (int output = 0; output < 501; ++output) {
      EXPECT_TRUE(part[output] == whole[output] ||
                  (!wanted.contains(output) && part[output] == kForbidden));
    }
    EXPECT_GE(std::ranges::count(part, kForbidden), 501 - wanted.size - 3 * kernels().panel_width);
  }
}

TEST(RowError, IsThatOfTheWorstRow) {
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  const OpResult expected = {2, {300, 400, 3, 4}};
  EXPECT_DOUBLE_EQ(worst_row_error({2, {301, 400, 3, 5}}, expected), 0.2);
  EXPECT_EQ(worst_row_error({2, {300, 400, kNaN, 4}}, expected), kWrong);
  EXPECT_EQ(worst_row_error(expected, {2, {300, 400, kNaN, 4}}), kWrong);
  EXPECT_EQ(worst_row_error({2, {300, 400}}, expected), kWrong);
}

}  // namespace
}  // namespace sluice
