#pragma once

#include <span>
#include <vector>

#include "engine/readout.h"
#include "engine/scheduler.h"

namespace sluice {

// The tokens that followed the latest occurrence of the longest ending of `tokens` that occurred
// before. Empty if only a very short one did.
std::span<const Token> look_up_continuation(std::span<const Token> tokens);

// Guesses the next tokens of one rank's sequences, after a step's tokens are delivered and before
// the scheduler completes it.
class Drafter {
 public:
  explicit Drafter(const Limits& limits);

  // Starts over. `wanted` says how many drafts each sequence should get, if there is room.
  void choose(Scheduler& scheduler, FunctionRef<int(const Sequence&)> wanted);
  void look_up();

  // The MTP head's passes. `kDraftKeys` covers the step's rows that no draft starts from. The
  // others have a row for each sequence that wants one more draft.
  void prepare(Pass pass, std::span<const Scheduled> shares);
  void take(const Readings& readings);

  Step step;
  Wishes wishes;

 private:
  struct Chain {
    Sequence* sequence;
    int wanted;
    int row;  // of the latest pass, whose hidden state the next draft starts from
  };

  void add_rows(const Sequence& sequence, int first_position, int end, int first_carried);

  std::vector<Chain> chains_;  // in the order of the step
};

}  // namespace sluice
