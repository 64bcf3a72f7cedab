#pragma once

#include <cstdint>
#include <vector>

namespace sluice {

// How often a sequence's drafts have lately been right, given that those before them were.
class Acceptance {
 public:
  double rate() const { return hits_ / trials_; }

  void observe(int drafted, int accepted) {
    constexpr double kMemory = 0.95;
    hits_ = kMemory * hits_ + accepted;
    trials_ = kMemory * trials_ + accepted + (accepted < drafted ? 1 : 0);
  }

 private:
  double hits_ = 3;
  double trials_ = 4;
};

// Decides how far to draft, from the clock. It keeps an account of the time that drafts have saved
// over plain steps. While that is overdrawn there are no drafts, and each plain step pays in a
// hundredth of its time; so that is all that useless drafts can cost.
class DraftBudget {
 public:
  DraftBudget(int max_drafts, int max_sequences)
      : max_drafts_(max_drafts), plain_steps_(max_sequences + 1) {}

  // A step in which every sequence decoded. `seconds` includes making its drafts.
  void observe(int sequences, int drafted, int accepted, double seconds);
  // For a sequence in the step after that one.
  int drafts_for(const Acceptance& acceptance) const;

 private:
  struct PlainStep {
    double seconds = 0;
    int64_t seen_at = 0;  // 0: never
  };

  int max_drafts_;
  std::vector<PlainStep> plain_steps_;  // by the number of sequences
  int64_t steps_ = 0;
  int sequences_ = 0;
  double saved_seconds_ = 0;
  double draft_cost_ = 0.3;  // as a share of a plain token's time
};

}  // namespace sluice
