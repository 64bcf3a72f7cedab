#include "backend/host_sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace sluice {
namespace {

// A million tokens this far below the best add nothing that FP32 could show.
constexpr float kNegligibleLogit = -32;

}  // namespace

void HostSampler::reserve(int vocab_size, int max_outputs) {
  vocab_size_ = vocab_size;
  const size_t outputs = max_outputs;
  sampling_.reserve(outputs);
  tokens_.reserve(outputs);
  logprobs_.reserve((1 + kMaxLogprobs) * outputs);
  raw_rows_.reserve(vocab_size_ * outputs);
}

void HostSampler::submit(Buffer& logits, const Step& step) {
  const std::vector<LogitsRequest>& requests = step.logits_requests;
  // Sampling may overwrite the logits, so those that are wanted as they are come out first.
  raw_rows_.clear();
  const auto copy_out = [&](auto wants) {
    for (int row = 0; row < std::ssize(requests); ++row) {
      if (!wants(requests[row])) continue;
      raw_rows_.resize(raw_rows_.size() + vocab_size_);
      logits.read(row, std::span(raw_rows_).last(vocab_size_));
    }
  };
  copy_out([](const LogitsRequest& request) { return request.returns_logits; });
  returned_values_ = raw_rows_.size();
  copy_out([](const LogitsRequest& request) { return request.top_logprobs != kNoLogprobs; });

  sampling_.clear();
  for (const LogitsRequest& request : requests) sampling_.push_back(step.sampling_of(request));
  tokens_.resize(requests.size());
  if (!requests.empty()) sample(logits, sampling_, tokens_);

  logprobs_.clear();
  std::span<const float> raw = std::span(raw_rows_).subspan(returned_values_);
  for (size_t row = 0; row < requests.size(); ++row) {
    const LogitsRequest& request = requests[row];
    Token& token = tokens_[row];
    if (std::ranges::binary_search(request.stop_tokens.of(step.token_lists), token))
      token = request.stop_replacement;
    if (token != kNoToken && request.forced_token != kNoToken) token = request.forced_token;
    if (request.top_logprobs == kNoLogprobs) continue;
    add_logprobs(raw.first(vocab_size_), token, request.top_logprobs);
    raw = raw.subspan(vocab_size_);
  }
}

void HostSampler::add_logprobs(std::span<const float> row, Token token, int top_logprobs) {
  logprobs_.resize(logprobs_.size() + 1 + top_logprobs,
                   {kNoToken, -std::numeric_limits<float>::infinity()});
  if (token == kNoToken) return;
  const std::span<TokenLogprob> entries = std::span(logprobs_).last(1 + top_logprobs);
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
