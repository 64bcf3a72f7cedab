#include "core/delta_rule.h"

#include <algorithm>
#include <cmath>

#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {

void DeltaRule::check(int64_t most_heads, int64_t longest_head) const {
  REQUIRE(query.type == kBf16 && key.type == kBf16 && value.type == kBf16);
  REQUIRE(beta.type == kBf16 && out.type == kBf16 && state.is_any({kBf16, kF32}));
  REQUIRE(!g || g.type == kF32);
  REQUIRE_TILING(query.rank() == 3 && value.rank() == 3 && query.count() > 0 && value.count() > 0);
  REQUIRE_TILING(key.shape == query.shape && value[0] == query[0] && out.shape == value.shape);
  REQUIRE_TILING(beta.shape == value.shape.without(2) && (!g || g.shape == beta.shape));
  REQUIRE_TILING(state.shape == Shape{state[0], value[1], value[2], query[2]});
  REQUIRE_TILING(value[1] <= most_heads && value[1] % query[1] == 0);
  REQUIRE_TILING(query[2] <= longest_head && value[2] <= longest_head);
  REQUIRE_TILING(state.strides[3] == 1 && state.strides[2] == state[3]);
}

void DeltaRule::advance(int64_t token, Floats& memory) const {
  const int64_t heads = value[1];
  const int64_t key_size = query[2];
  const int64_t value_size = value[2];
  const Floats queries = query.select(0, token).floats();
  const Floats keys = key.select(0, token).floats();
  const Floats betas = beta.select(0, token).floats();
  const Floats log_decays = g ? g.select(0, token).floats() : Floats(heads);
  Floats values = value.select(0, token).floats();
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t key_offset = head / (heads / query[1]) * key_size;
    const float* k = &keys[key_offset];
    const float decay = std::exp(log_decays[head]);
    for (int64_t i = head * value_size; i < (head + 1) * value_size; ++i) {
      float* row = &memory[i * key_size];
      const float surprise = values[i] - decay * dot(row, k, key_size);
      blend(row, decay, betas[head] * surprise, k, key_size);
      values[i] = scale * dot(row, &queries[key_offset], key_size);
    }
  }
  out.select(0, token).store(values);
}

void DeltaRule::run_in_slots(const Ints& lengths, const Ints& slots, const Ints& accepted) const {
  // Sequences run on different cores, so what several of them write to one slot is a mixture.
  Ints writers(state[0]);
  int64_t start = 0;
  const auto is_last_use = [&](int64_t token, int64_t end) {
    return std::count(slots.begin() + token, slots.begin() + end, slots[token]) == 1;
  };
  for (const int64_t length : lengths) {
    const int64_t end = start + length;
    RELY_ON(start >= 0 && length >= 0 && end <= query[0] && end <= std::ssize(slots));
    for (int64_t token = start; token < end; ++token) {
      RELY_ON(slots[token] >= 0 && slots[token] < state[0]);
      writers[slots[token]] += is_last_use(token, end);
    }
    start = end;
  }

  out.fill_with_poison();
  start = 0;
  for (size_t sequence = 0; sequence < lengths.size(); start += lengths[sequence++]) {
    const int64_t end = start + lengths[sequence];
    if (end == start) continue;
    const int64_t initial_token = accepted.empty() ? start : start + accepted[sequence] - 1;
    RELY_ON(initial_token >= start && initial_token < end);
    const int64_t initial_slot = slots[initial_token];
    RELY_ON(writers[initial_slot] == 1);
    Floats memory = state.select(0, initial_slot).floats();
    for (int64_t token = start; token < end; ++token) {
      advance(token, memory);
      if (!is_last_use(token, end)) continue;
      const Tensor slot = state.select(0, slots[token]);
      writers[slots[token]] == 1 ? slot.store(memory) : slot.fill_with_poison();
    }
  }
}

}  // namespace stand_in
