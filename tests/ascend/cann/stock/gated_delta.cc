#include <algorithm>
#include <numeric>

#include "core/delta_rule.h"
#include "core/operator.h"

namespace stand_in {
namespace {

Ints lengths_that_fill(const Tensor& lengths, int64_t tokens, int64_t longest) {
  Ints values = lengths.ints();
  for (const int64_t length : values) RELY_ON(length > 0 && length <= longest);
  RELY_ON(std::accumulate(values.begin(), values.end(), int64_t{0}) == tokens);
  return values;
}

Work recurrent_rule(In query, In key, In value, In beta, Out state, In lengths, In slots, MaybeIn g,
                    Null, In accepted, float scale, Out out) {
  const DeltaRule rule{query, key, value, beta, g, state, out, scale};
  rule.check(256, 512);
  REQUIRE(state.type == kBf16 || is_release_9_2());
  const int64_t tokens = query[0];
  REQUIRE(lengths.is(kInt32, {lengths[0]}) && accepted.is(kInt32, lengths.shape));
  REQUIRE(slots.is(kInt32, {tokens}) && lengths[0] > 0);
  REQUIRE_TILING(tokens <= state[0]);
  return [=] {
    rule.run_in_slots(lengths_that_fill(lengths, tokens, 8), slots.ints(), accepted.ints());
  };
}

Work chunked_rule(In query, In key, In value, In beta, In initial_state, In lengths, MaybeIn g,
                  float scale, Out out, Out final_state) {
  const DeltaRule rule{query, key, value, beta, g, initial_state, out, scale};
  rule.check(64, 128);
  if (chip() == Chip::kA5 && !is_release_9_2())
    fail(kOperatorNoKernel, "Ascend950 has it from 9.2");
  REQUIRE(initial_state.type == kBf16 || chip() == Chip::kA5);
  REQUIRE(lengths.is(kInt32, {initial_state[0]}) && out.contiguous() && final_state.contiguous());
  REQUIRE(final_state.is(initial_state.type, initial_state.shape));
  return [=] {
    int64_t token = 0;
    int64_t sequence = 0;
    for (const int64_t length : lengths_that_fill(lengths, query[0], query[0])) {
      Floats memory = initial_state.select(0, sequence).floats();
      for (int64_t i = 0; i < length; ++i) rule.advance(token++, memory);
      final_state.select(0, sequence++).store(memory);
    }
    // The operator is documented for g >= -1, and may overflow below that.
    if (!g || !asked_to_fail("aclnnChunkGatedDeltaRule:range")) return;
    const Floats log_decays = g.floats();
    if (*std::min_element(log_decays.begin(), log_decays.end()) >= -1) return;
    out.fill_with_poison();
    final_state.fill_with_poison();
  };
}

}  // namespace

CANN_OPERATOR(aclnnRecurrentGatedDeltaRule, recurrent_rule);
CANN_OPERATOR(aclnnChunkGatedDeltaRule, chunked_rule);

}  // namespace stand_in
