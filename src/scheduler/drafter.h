#pragma once

#include <span>
#include <vector>

#include "base/function_ref.h"
#include "scheduler/batch.h"

namespace sluice {

// The tokens that followed the latest occurrence of the longest ending of `tokens` that occurred
// before. Empty if only a shorter one than `shortest_match` did.
std::span<const Token> look_up_continuation(std::span<const Token> tokens,
                                            size_t shortest_match = 2);

// One rank's draft tokens: proposing them, and the rows and state slots that verify them.
class Drafter {
 public:
  Drafter(const Limits& limits, PrefixCache& cache);

  // Verifying. Gives the drafts of the decoding sequences their rows, as far as there is room.
  void schedule(std::span<ScheduledSequence> decoding, TokenBudget& budget);
  // Saves the state before each draft, since a recurrent state cannot be rewound.
  void add_state_writes(const ScheduledSequence& scheduled, std::vector<StateWrite>& writes) const;
  // Goes back to the state after `kept_rows`, and frees the other slots.
  void roll_back(const ScheduledSequence& scheduled, int kept_rows);

  // Proposing, between a step's samples and its completion. `wanted` says how many drafts each
  // sequence should get, if there is room.
  void begin(std::span<const ScheduledSequence> batch, FunctionRef<int(const Sequence&)> wanted);
  // Beside an MTP head it takes only long matches, and leaves the other sequences to that.
  void propose_by_lookup(bool has_head);
  // The MTP head's passes. `kDraftKeys` covers the batch's rows that no draft starts from. The
  // others have a row for each sequence that wants one more draft.
  void prepare(Pass pass, Step& step);
  void add_drafts(const Samples& samples);

 private:
  struct Chain {
    Sequence* sequence;
    int wanted;
    int row;  // of the latest pass, whose hidden state the next draft starts from
  };

  // How many of the wanted drafts its pages and its length allow.
  int make_room(Sequence& sequence, int wanted);
  // They replace the sequence's own, which the grammar has looked at.
  void take_guided_drafts(Sequence& sequence);
  void prepare_keys(Step& step) const;

  Limits limits_;
  PrefixCache& cache_;
  std::vector<int32_t> slots_;
  std::span<const ScheduledSequence> batch_;
  std::vector<Chain> chains_;  // in the order of the batch
};

}  // namespace sluice
