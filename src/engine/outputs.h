#pragma once

// A sequence's side of its rows of logits: what it wishes for, and what it does with the answer.

#include "engine/readout.h"
#include "engine/scheduler.h"

namespace sluice {

// For the token after the one at `position`, which may be a draft.
SampleRequest sample_request_at(const Sequence& sequence, int position);

void list_wishes(std::span<const Scheduled> shares, Wishes& wishes);

// Appends tokens and logprobs, and ends the sequences that stop or fail. Returns the tokens added.
int deliver(std::span<const Scheduled> shares, const Wishes& wishes, Readings readings,
            int vocab_size);

}  // namespace sluice
