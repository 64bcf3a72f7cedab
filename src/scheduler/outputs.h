#pragma once

// A sequence's side of its rows of logits: what it asks for, and what it does with the samples.

#include "scheduler/batch.h"

namespace sluice {

// Adds to the step a request for the token after the one at `position`, which may be a draft.
LogitsRequest& request_sample(const Sequence& sequence, int position, Step& step);

void request_logits(const ScheduledSequence& scheduled, Step& step);
// For the step's last row, whose token is pending.
void request_logits_ahead(const Sequence& sequence, Step& step);

// Appends tokens and logprobs, and ends the sequences that stop or fail. Returns the tokens added.
int process_samples(std::span<const ScheduledSequence> batch, const Step& step, Samples samples,
                    int vocab_size);

}  // namespace sluice
