#pragma once

// What the front rank asks of the others. It alone holds the sequences and schedules; a worker
// computes the steps that it is sent.

#include "backend/backend.h"
#include "comm/messages.h"
#include "model/decoder.h"

namespace sluice {

enum class Order : int32_t {
  kStep,        // then a step and its samples. The answer is the tokens, then the other logits.
  kExpertLoad,  // the answer is an array for each MoE layer
  kStop,
};

void put_step(const Step& step, std::span<const SampleRequest> samples, Message& message);

// Until `kStop`.
void follow_orders(Transport& transport, Backend& backend, Decoder& decoder, int vocab_size);

}  // namespace sluice
