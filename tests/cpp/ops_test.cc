// Every op of every kernel set, against the reference back end.

#include <limits>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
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
