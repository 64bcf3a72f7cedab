#include "engine/readout.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace sluice {
namespace {

// A million tokens this far below the best add nothing that FP32 could show.
constexpr float kNegligibleLogit = -32;

}  // namespace

Readout::Readout(int max_outputs, int vocab_size) : vocab_size_(vocab_size) {
  tokens_.reserve(max_outputs);
  logprobs_.reserve(size_t{1 + kMaxLogprobs} * max_outputs);
  raw_rows_.reserve(vocab_size_ * max_outputs);
}

Readings Readout::read(Backend& backend, Buffer& logits, const Wishes& wishes) {
  if (wishes.rows.empty()) return {};
  // Sampling may overwrite the logits, so those that are wanted as they are come out first.
  raw_rows_.clear();
  const auto copy_out = [&](auto wants) {
    for (int row = 0; row < std::ssize(wishes.rows); ++row) {
      if (!wants(wishes.rows[row])) continue;
      raw_rows_.resize(raw_rows_.size() + vocab_size_);
      backend.read(logits, row, std::span(raw_rows_).last(vocab_size_));
    }
  };
  copy_out([](const RowWish& wish) { return wish.whole; });
  const size_t whole_values = raw_rows_.size();
  copy_out([](const RowWish& wish) { return wish.alternatives != kNoLogprobs; });

  tokens_.resize(wishes.rows.size());
  backend.sample(logits, wishes.samples, tokens_);

  logprobs_.clear();
  std::span<const float> raw = std::span(raw_rows_).subspan(whole_values);
  for (size_t row = 0; row < wishes.rows.size(); ++row) {
    const RowWish& wish = wishes.rows[row];
    Token& token = tokens_[row];
    if (std::ranges::binary_search(wish.stops, token)) token = wish.for_stop;
    if (token != kNoToken && wish.given != kNoToken) token = wish.given;
    if (wish.alternatives == kNoLogprobs) continue;
    add_logprobs(raw.first(vocab_size_), token, wish.alternatives);
    raw = raw.subspan(vocab_size_);
  }
  return {tokens_, logprobs_, std::span(raw_rows_).first(whole_values)};
}

void Readout::add_logprobs(std::span<const float> row, Token token, int alternatives) {
  logprobs_.resize(logprobs_.size() + 1 + alternatives,
                   {kNoToken, -std::numeric_limits<float>::infinity()});
  if (token == kNoToken) return;
  const std::span<TokenLogprob> entries = std::span(logprobs_).last(1 + alternatives);
  const std::span<TokenLogprob> best = entries.subspan(1);
  entries.front() = {token, row[token]};

  const float peak = std::ranges::max(row);
  double total = 0;
  for (Token other = 0; other < std::ssize(row); ++other) {
    const float logit = row[other];
    if (logit - peak > kNegligibleLogit) total += std::exp(logit - peak);
    if (best.empty() || logit <= best.back().logprob) continue;
    const auto place =
        std::ranges::upper_bound(best, logit, std::greater(), &TokenLogprob::logprob);
    std::shift_right(place, best.end(), 1);
    *place = {other, logit};
  }
  const auto log_total = static_cast<float>(std::log(total));
  for (TokenLogprob& entry : entries) entry.logprob = entry.logprob - peak - log_total;
}

}  // namespace sluice
