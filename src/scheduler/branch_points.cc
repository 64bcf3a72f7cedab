#include "scheduler/branch_points.h"

#include <algorithm>

namespace sluice {
namespace {

constexpr int kPromptInterval = 1024;
// A reply that comes back as history may be spelled or tokenised a little differently.
constexpr int kOutputInterval = 48;
constexpr size_t kMaxAddedBranchPoints = 8;

}  // namespace

void find_branch_points(Sequence& sequence, std::span<const Token> message_ends, int lookahead) {
  const std::span<const Token> prompt = sequence.tokens;
  const int last = sequence.length() - 1;  // a repeated prompt must compute its last token
  std::vector<BranchPoint> branch_points;
  for (int length = 1; length < last; ++length) {
    // The first message is what conversations share: the system prompt and the tools.
    if (std::ranges::binary_search(message_ends, prompt[length - 1]))
      branch_points.push_back({length, /*likely=*/branch_points.empty()});
  }
  for (int length = kPromptInterval; length < last; length += kPromptInterval)
    branch_points.push_back({length, /*likely=*/false});
  branch_points.push_back({last, /*likely=*/true});
  // Templates drop all thinking once the user speaks again, and clients may drop the latest.
  if (sequence.thinking) {
    const auto first = std::ranges::find(prompt, sequence.thinking->start);
    if (first != prompt.end()) {
      const auto after_latest = std::find(prompt.rbegin(), prompt.rend(), *first).base();
      for (const auto start : {first, after_latest - 1})
        branch_points.push_back({static_cast<int>(start - prompt.begin()), /*likely=*/true});
    }
  }

  std::ranges::sort(branch_points, {}, &BranchPoint::length);
  std::vector<BranchPoint>& spaced = sequence.branch_points;
  spaced.reserve(branch_points.size() + kMaxAddedBranchPoints);
  for (BranchPoint& point : branch_points) {
    point.length -= lookahead;
    if (!spaced.empty() && point.length - spaced.back().length < kBranchPointSpacing) {
      spaced.back().likely = spaced.back().likely || point.likely;
    } else if (point.length > 0) {
      spaced.push_back(point);
    }
  }
}

bool add_branch_point(Sequence& sequence, int length) {
  std::vector<BranchPoint>& branch_points = sequence.branch_points;
  const int earliest = std::max(length - kBranchPointSpacing, sequence.computed) + 1;
  const auto next = std::ranges::lower_bound(branch_points, earliest, {}, &BranchPoint::length);
  if (next != branch_points.end() && next->length <= length) {
    next->likely = true;
    return true;
  }
  if (branch_points.size() == branch_points.capacity()) return false;
  branch_points.insert(next, {length, /*likely=*/true});
  return true;
}

std::optional<BranchPoint> branch_point_at(const Sequence& sequence, int length, int rows) {
  const auto listed =
      std::ranges::lower_bound(sequence.branch_points, length, {}, &BranchPoint::length);
  if (listed != sequence.branch_points.end() && listed->length == length) return *listed;
  const int generated = length - sequence.prompt_length;
  if (generated >= kOutputInterval && generated % kOutputInterval < rows)
    return BranchPoint{length, /*likely=*/false};
  return std::nullopt;
}

}  // namespace sluice
