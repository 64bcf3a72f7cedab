#include "engine/forks.h"

#include <algorithm>

namespace sluice {
namespace {

constexpr int kPromptInterval = 1024;
// A reply that comes back as history may be spelled or tokenised a little differently.
constexpr int kOutputInterval = 48;
constexpr size_t kMostAddedForks = 8;

}  // namespace

void find_forks(Sequence& sequence, std::span<const Token> message_ends, int lookahead) {
  const std::span<const Token> prompt = sequence.tokens;
  const int last = sequence.length() - 1;  // a repeated prompt must compute its last token
  std::vector<Fork> forks;
  for (int length = 1; length < last; ++length) {
    // The first message is what conversations share: the system prompt and the tools.
    if (std::ranges::binary_search(message_ends, prompt[length - 1]))
      forks.push_back({length, /*likely=*/forks.empty()});
  }
  for (int length = kPromptInterval; length < last; length += kPromptInterval)
    forks.push_back({length, /*likely=*/false});
  forks.push_back({last, /*likely=*/true});
  // Templates drop all thinking once the user speaks again, and clients may drop the latest.
  if (sequence.thinking) {
    const auto first = std::ranges::find(prompt, sequence.thinking->start);
    if (first != prompt.end()) {
      const auto after_latest = std::find(prompt.rbegin(), prompt.rend(), *first).base();
      for (const auto start : {first, after_latest - 1})
        forks.push_back({static_cast<int>(start - prompt.begin()), /*likely=*/true});
    }
  }

  std::ranges::sort(forks, {}, &Fork::length);
  std::vector<Fork>& spaced = sequence.forks;
  spaced.reserve(forks.size() + kMostAddedForks);
  for (Fork& fork : forks) {
    fork.length -= lookahead;
    if (!spaced.empty() && fork.length - spaced.back().length < kForkSpacing) {
      spaced.back().likely = spaced.back().likely || fork.likely;
    } else if (fork.length > 0) {
      spaced.push_back(fork);
    }
  }
}

bool add_fork(Sequence& sequence, int length) {
  std::vector<Fork>& forks = sequence.forks;
  const int earliest = std::max(length - kForkSpacing, sequence.computed) + 1;
  const auto next = std::ranges::lower_bound(forks, earliest, {}, &Fork::length);
  if (next != forks.end() && next->length <= length) {
    next->likely = true;
    return true;
  }
  if (forks.size() == forks.capacity()) return false;
  forks.insert(next, {length, /*likely=*/true});
  return true;
}

std::optional<Fork> present_fork(const Sequence& sequence, int rows) {
  const int length = sequence.computed;
  const auto listed = std::ranges::lower_bound(sequence.forks, length, {}, &Fork::length);
  if (listed != sequence.forks.end() && listed->length == length) return *listed;
  const int generated = length - sequence.prompt_length;
  if (generated >= kOutputInterval && generated % kOutputInterval < rows)
    return Fork{length, /*likely=*/false};
  return std::nullopt;
}

}  // namespace sluice
