#include "engine/stream.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/text.h"

namespace sluice {
namespace {

std::vector<Logprobs> unpack_logprobs(const TokenLogprob* entries, size_t width, size_t first,
                                      size_t end) {
  std::vector<Logprobs> unpacked;
  for (size_t token = first; token < end && width > 0; ++token) {
    const TokenLogprob* own = entries + token * width;
    unpacked.push_back({own->logprob, {own + 1, own + width}});
  }
  return unpacked;
}

// A sequence that has a token or has ended no longer changes what it knows of its prompt.
void add_prompt_info(const Sequence& sequence, bool is_first, Output& output) {
  output.cached_tokens = sequence.cached_tokens;
  output.matched_tokens = sequence.matched_tokens;
  output.queue_seconds = sequence.queue_seconds;
  const LogprobTable& table = sequence.prompt_logprobs;
  if (is_first)
    output.prompt_logprobs =
        unpack_logprobs(table.entries.data(), table.width(), 0, sequence.scored);
}

}  // namespace

Stream::Impl::Impl(EngineThread& thread, const std::vector<std::shared_ptr<RequestState>>& states,
                   const Plan& plan)
    : shared(thread.shared()),
      unfinished(states.size()),
      vocab_size(plan.vocab_size),
      max_drafts(plan.speculation.forced_tokens) {
  for (const auto& state : states) entries.push_back({state});
  thread.submit(states);
}

Stream::Impl::~Impl() {
  const std::lock_guard lock(shared->mutex);
  for (const Entry& entry : entries) entry.state->sequence->cancelled = true;
  shared->wake();
}

Stream::Impl::Entry& Stream::Impl::entry(size_t index, const char* action) {
  if (index >= entries.size())
    throw RequestError(concat("cannot ", action, " request ", index, " of ", entries.size()));
  return entries[index];
}

std::vector<Output> Stream::Impl::take_outputs() {
  std::vector<Output> outputs;
  for (size_t index = 0; index < entries.size(); ++index) {
    Entry& entry = entries[index];
    const RequestState& state = *entry.state;
    const bool finished = state.finish_reason != FinishReason::kNone;
    const bool progressed = entry.delivered < state.published || finished;
    if (entry.ended || (!progressed && state.wants_mask == entry.asked_for_mask)) continue;

    Output& output = outputs.emplace_back();
    output.index = index;
    output.tokens.assign(state.output + entry.delivered, state.output + state.published);
    output.finish_reason = state.finish_reason;
    output.error = state.error;
    output.logprobs =
        unpack_logprobs(state.output_logprobs, state.sequence->output_logprobs.width(),
                        entry.delivered, state.published);
    if (progressed) add_prompt_info(*state.sequence, entry.delivered == 0, output);
    output.wants_mask = entry.asked_for_mask = state.wants_mask;
    if (state.wants_mask) {
      output.drafts = state.drafts;
      output.max_drafts = state.published > 0 ? max_drafts : 0;  // a prompt's step takes none
    }
    entry.delivered = state.published;
    entry.ended = finished;
    if (finished) --unfinished;
  }
  return outputs;
}

Stream::Stream(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

std::vector<Output> Stream::next(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds kLongestWait =
      std::chrono::hours(24 * 365);  // longer overflows
  std::vector<Output> outputs;
  const auto has_outputs = [&] {
    outputs = impl_->take_outputs();
    return !outputs.empty() || done();
  };
  std::unique_lock lock(impl_->shared->mutex);
  if (!has_outputs() && timeout.count() > 0)
    impl_->shared->progressed.wait_for(lock, std::min(timeout, kLongestWait), has_outputs);
  return outputs;
}

bool Stream::done() const { return impl_->unfinished == 0; }

void Stream::cancel(size_t index) {
  Sequence& sequence = *impl_->entry(index, "cancel").state->sequence;
  const std::lock_guard lock(impl_->shared->mutex);
  sequence.cancelled = true;
  impl_->shared->wake();
}

void Stream::Impl::set_mask(size_t index, FunctionRef<void(Sequence&)> answer) {
  Entry& asking = entry(index, "guide");
  RequestState& state = *asking.state;
  const std::lock_guard lock(shared->mutex);
  if (state.finish_reason != FinishReason::kNone) return;
  if (!state.wants_mask) throw RequestError(concat("request ", index, " wants no mask now"));
  state.wants_mask = asking.asked_for_mask = false;
  answer(*state.sequence);
  shared->wake();
}

void Stream::allow(size_t index, std::span<const uint32_t> mask) { allow(index, mask, {}); }

void Stream::allow(size_t index, std::span<const uint32_t> masks, std::span<const Token> drafts) {
  const size_t words = masks.size() / (drafts.size() + 1);
  if (std::ssize(drafts) > impl_->max_drafts || words * (drafts.size() + 1) != masks.size()) {
    throw RequestError(
        concat("expected at most ", impl_->max_drafts, " drafts, and one more mask than drafts"));
  }
  const auto mask_at = [&](size_t row) { return masks.subspan(row * words, words); };
  for (size_t row = 0; row <= drafts.size(); ++row) {
    const std::span<const uint32_t> mask = mask_at(row);
    const auto word = std::ranges::find_if(mask, [](uint32_t bits) { return bits != 0; });
    if (word == mask.end() ||
        32 * (word - mask.begin()) + std::countr_zero(*word) >= impl_->vocab_size)
      throw RequestError("the mask allows no token");
    if (row < drafts.size() && (drafts[row] < 0 || drafts[row] >= impl_->vocab_size))
      throw RequestError(concat("draft ", drafts[row], " is outside the vocabulary"));
  }

  impl_->set_mask(index, [&](Sequence& sequence) {
    const size_t size = sequence.mask.size();
    sequence.guided_drafts.assign(drafts.begin(), drafts.end());
    sequence.draft_masks.resize(size * drafts.size());
    for (size_t row = 0; row <= drafts.size(); ++row) {
      uint32_t* to = row == 0 ? sequence.mask.data() : &sequence.draft_masks[(row - 1) * size];
      std::fill(std::copy_n(mask_at(row).begin(), std::min(words, size), to), to + size, 0);
    }
    sequence.has_mask = true;
  });
}

void Stream::allow_any(size_t index) {
  impl_->set_mask(index, [](Sequence& sequence) { sequence.allows_any = true; });
}

}  // namespace sluice
