#include <algorithm>
#include <cstring>

#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {
namespace {

constexpr int64_t kMaskSide = 2048;
constexpr int64_t kCausalFromTheEnd = 3;

// Attention in the layout BSND: [batch, tokens, heads, head size].
struct Attention {
  Tensor query;
  std::vector<Tensor> keys;  // if paged, [blocks, block size, KV heads * head size]
  std::vector<Tensor> values;
  Tensor mask;
  Ints query_lengths;
  Ints key_lengths;
  Tensor block_table;
  int64_t heads;
  float scale;
  const char* layout;
  int64_t kv_heads;
  int64_t sparse_mode;
  int64_t precision;
  int64_t block_size;
  bool wants_log_sum;
  Tensor out;

  Work plan();
  void check_heads() const;
  void check_mask() const;
  void check_pages() const;
  Floats history(const Tensor& cache, int64_t sequence) const;
  void run(int64_t sequence) const;
};

// One length serves all, and none means the whole axis.
Ints lengths_by_sequence(const Ints& given, int64_t batch, int64_t longest) {
  REQUIRE_TILING(given.size() <= 1 || std::ssize(given) >= batch);
  Ints lengths = given;
  lengths.resize(batch, given.empty() ? longest : given[0]);
  for (const int64_t length : lengths) REQUIRE_TILING(length >= 0 && length <= longest);
  return lengths;
}

void Attention::check_heads() const {
  const Tensor& key = keys[0];
  const Tensor& value = values[0];
  REQUIRE(is_half(query.type) && key.type == query.type && value.type == query.type);
  REQUIRE(query.contiguous() && key.contiguous() && value.contiguous() && out.contiguous());
  REQUIRE_TILING(query.rank() == 4 && out.is(query.type, query.shape) && value.shape == key.shape);
  REQUIRE_TILING(query[0] <= 65536 && query[2] == heads && query[3] <= 512);
  REQUIRE_TILING(kv_heads > 0 && heads % kv_heads == 0 && precision >= 0 && precision <= 3);
  if (chip() == Chip::kA5) return;
  REQUIRE_TILING(heads <= 256 && heads / kv_heads <= 64 && (query[1] == 1 || query[3] % 16 == 0));
}

void Attention::check_mask() const {
  if (!mask) return REQUIRE_TILING(sparse_mode == 0 || (query[1] == 1 && chip() != Chip::kA5));
  // With one query, A2 and A3 ignore the mode and want a mask of the keys' own length.
  REQUIRE_TILING(query[1] > 1 || chip() == Chip::kA5);
  MODELLED(sparse_mode == kCausalFromTheEnd);
  REQUIRE(mask.is_any({kBool, kInt8, kUint8}) && mask.contiguous() && mask.rank() <= 4);
  REQUIRE_TILING(mask[-1] == kMaskSide && mask.count() == kMaskSide * kMaskSide);
}

void Attention::check_pages() const {
  const Tensor& cache = keys[0];
  REQUIRE(block_table.type == kInt32 && block_table.contiguous());
  REQUIRE_TILING(block_table.rank() == 2 && block_table[0] == query[0] && !key_lengths.empty());
  REQUIRE_TILING(cache.shape == Shape{cache[0], block_size, kv_heads * query[3]});
  const bool any_size =
      query[1] == 1 || (chip() == Chip::kA5 && (query[3] == 64 || query[3] == 128));
  REQUIRE_TILING(block_size > 0 && block_size <= 512 && block_size % (any_size ? 16 : 128) == 0);
  REQUIRE_TILING(cache[2] <= 65535);
}

Work Attention::plan() {
  REQUIRE_GIVEN(layout != nullptr);
  MODELLED(std::strcmp(layout, "BSND") == 0 && keys.size() == 1 && values.size() == 1);
  MODELLED(!wants_log_sum);
  if (kv_heads == 0) kv_heads = heads;
  check_heads();
  check_mask();
  const int64_t batch = query[0];
  if (block_table) {
    check_pages();
    key_lengths = lengths_by_sequence(key_lengths, batch, block_table[1] * block_size);
    int64_t blocks_in_use = 0;
    for (const int64_t length : key_lengths) blocks_in_use += divide_up(length, block_size);
    REQUIRE_TILING(blocks_in_use <= keys[0][0] || chip() == Chip::kA5);
  } else {
    REQUIRE_TILING(keys[0].shape == Shape{batch, keys[0][1], kv_heads, query[3]});
    key_lengths = lengths_by_sequence(key_lengths, batch, keys[0][1]);
  }
  query_lengths = lengths_by_sequence(query_lengths, batch, query[1]);
  return [self = *this] {
    if (self.mask) {
      const std::string edge = std::string(kMaskSide, 0) + std::string(kMaskSide, 1);
      const char* rows = device_bytes(self.mask.address, self.mask.span_bytes());
      for (int64_t row = 0; row < kMaskSide; ++row) {
        const bool mask_hides_later_keys_only =
            std::memcmp(rows + row * kMaskSide, &edge[kMaskSide - 1 - row], kMaskSide) == 0;
        RELY_ON(mask_hides_later_keys_only);
      }
    }
    for (int64_t sequence = 0; sequence < self.query[0]; ++sequence) self.run(sequence);
  };
}

// [keys of the sequence, KV heads, head size]
Floats Attention::history(const Tensor& cache, int64_t sequence) const {
  const int64_t length = key_lengths[sequence];
  if (!block_table) return cache.select(0, sequence).slice(0, 0, length).floats();
  const Ints blocks = block_table.select(0, sequence).ints();
  Floats rows;
  for (int64_t first = 0; first < length; first += block_size) {
    const Tensor block = cache.select(0, blocks[first / block_size]);
    const Floats part = block.slice(0, 0, std::min(block_size, length - first)).floats();
    rows.insert(rows.end(), part.begin(), part.end());
  }
  return rows;
}

void Attention::run(int64_t sequence) const {
  const int64_t size = query[3];
  const Floats queries = query.select(0, sequence).floats();
  const Floats past_keys = history(keys[0], sequence);
  const Floats past_values = history(values[0], sequence);
  Floats results(queries.size());
  for (int64_t row = 0; row < query_lengths[sequence] * heads; ++row) {
    const int64_t later_queries = query_lengths[sequence] - 1 - row / heads;
    const int64_t visible = key_lengths[sequence] - (mask ? later_queries : 0);
    if (visible <= 0) continue;
    const int64_t kv_head = row % heads / (heads / kv_heads);
    Floats weights(visible);
    for (int64_t i = 0; i < visible; ++i)
      weights[i] =
          scale * dot(&queries[row * size], &past_keys[(i * kv_heads + kv_head) * size], size);
    softmax(weights.data(), visible);
    for (int64_t i = 0; i < visible; ++i)
      blend(&results[row * size], 1, weights[i], &past_values[(i * kv_heads + kv_head) * size],
            size);
  }
  out.select(0, sequence).store(results);
}

// The nulls are position biases, quantisation, padding, a shared prefix, separate rotary parts and
// sinks.
Work attention_v4(In query, InList keys, InList values, Null, MaybeIn mask, IntArray query_lengths,
                  IntArray key_lengths, Null, Null, Null, Null, Null, Null, Null,
                  MaybeIn block_table, Null, Null, Null, Null, Null, Null, Null, Null, Null, Null,
                  Null, Null, Null, Null, int64_t heads, double scale, int64_t /*pre_tokens*/,
                  int64_t /*next_tokens*/, const char* layout, int64_t kv_heads,
                  int64_t sparse_mode, int64_t precision, int64_t block_size,
                  int64_t antiquant_mode, bool wants_log_sum, int64_t key_antiquant_mode,
                  int64_t value_antiquant_mode, int64_t query_quant_mode, Out out,
                  MaybeOut /*log_sum*/) {
  if (chip() == Chip::kA5) fail(kOperatorRuntime, "on Ascend950 only V5 remains");
  MODELLED(antiquant_mode == 0 && key_antiquant_mode == 0 && value_antiquant_mode == 0);
  REQUIRE_TILING(query_quant_mode == 0);
  return Attention{query,       keys,          values,
                   mask,        query_lengths, key_lengths,
                   block_table, heads,         static_cast<float>(scale),
                   layout,      kv_heads,      sparse_mode,
                   precision,   block_size,    wants_log_sum,
                   out}
      .plan();
}

Work attention_v5(In query, InList keys, InList values, Null, MaybeIn mask, IntArray query_lengths,
                  IntArray key_lengths, Null, Null, Null, Null, Null, Null, Null,
                  MaybeIn block_table, Null, Null, Null, Null, Null, Null, Null, Null, Null, Null,
                  Null, Null, Null, Null, Null, Null, int64_t heads, double scale,
                  int64_t /*pre_tokens*/, int64_t /*next_tokens*/, const char* layout,
                  int64_t kv_heads, int64_t sparse_mode, int64_t precision, int64_t block_size,
                  int64_t antiquant_mode, bool wants_log_sum, int64_t key_antiquant_mode,
                  int64_t value_antiquant_mode, int64_t query_quant_mode, int64_t bias_type,
                  Out out, MaybeOut /*log_sum*/) {
  if (chip() != Chip::kA5) fail(kOperatorNoKernel, "V5 is for Ascend950 only");
  MODELLED(antiquant_mode == 0 && key_antiquant_mode == 0 && value_antiquant_mode == 0);
  REQUIRE_TILING(query_quant_mode == 0 && bias_type == 0);
  return Attention{query,       keys,          values,
                   mask,        query_lengths, key_lengths,
                   block_table, heads,         static_cast<float>(scale),
                   layout,      kv_heads,      sparse_mode,
                   precision,   block_size,    wants_log_sum,
                   out}
      .plan();
}

}  // namespace

CANN_OPERATOR(aclnnFusedInferAttentionScoreV4, attention_v4);
CANN_OPERATOR(aclnnFusedInferAttentionScoreV5, attention_v5);

}  // namespace stand_in
