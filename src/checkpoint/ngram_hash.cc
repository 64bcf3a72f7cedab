#include "checkpoint/ngram_hash.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number > 1;
}

}  // namespace

void NgramHash::find_rows(std::span<const Token> tokens, std::span<int32_t> rows) const {
  const size_t heads_per_ngram = rows.size() / (tokens.size() - 1);
  uint64_t hash = static_cast<uint64_t>(multipliers[0]) * tokens[0];
  for (size_t place = 1, head = 0; place < tokens.size(); ++place) {
    hash ^= static_cast<uint64_t>(multipliers[place]) * tokens[place];
    for (; head < place * heads_per_ngram; ++head)
      rows[head] = static_cast<int32_t>(head_offsets[head] + hash % head_rows[head]);
  }
}

int NgramHash::table_rows(const PleSpec& spec) const {
  const auto rows = round_up<int64_t>(head_offsets.back() + head_rows.back(), spec.row_multiple);
  if (rows > INT32_MAX) {
    throw CheckpointError(concat("ngram_vocab_size_base gives a table of ", rows,
                                 " rows, and the limit is ", INT32_MAX));
  }
  return static_cast<int>(rows);
}

void NgramHash::check(const std::string& table, int rows) const {
  for (size_t head = 0; head < head_rows.size(); ++head) {
    if (head_rows[head] > 0 && head_offsets[head] >= 0 &&
        head_rows[head] <= rows - head_offsets[head])
      continue;
    throw CheckpointError(concat("head ", head, " of ", table, " has ", head_rows[head],
                                 " rows from row ", head_offsets[head], ", but the table has ",
                                 rows));
  }
}

NgramHash implied_ngram_hash(const PleSpec& spec, int vocab_size, int index) {
  constexpr uint64_t kLayerStride = 10007;
  constexpr uint64_t kSplitMixStride = 0x9E3779B97F4A7C15;
  NgramHash hash;
  // They are odd, and no product with a token passes 63 bits.
  const uint64_t bound = INT64_MAX / vocab_size / 2;
  for (int place = 1; place <= spec.ngram_size; ++place) {
    const uint64_t draw = mix_bits(spec.seed + kLayerStride * index + kSplitMixStride * place);
    hash.multipliers.push_back(static_cast<int64_t>(2 * (draw % bound) + 1));
  }
  int64_t offset = 0;
  int earlier_heads = index * spec.heads();
  for (int64_t rows = spec.min_head_rows; std::ssize(hash.head_rows) < spec.heads(); ++rows) {
    if (!is_prime(rows) || earlier_heads-- > 0) continue;
    hash.head_rows.push_back(rows);
    hash.head_offsets.push_back(offset);
    offset += rows;
  }
  return hash;
}

}  // namespace sluice
