#pragma once

// What the front rank asks of the others. It alone holds the sequences and schedules; a worker
// computes the steps that it is sent.

#include "backend/backend.h"
#include "comm/messages.h"
#include "engine/readout.h"
#include "model/decoder.h"

namespace sluice {

enum class Order : int32_t {
  kStep,        // then a step and its wishes; the answer is the readings
  kExpertLoad,  // the answer is an array for each MoE layer
  kStop,
};

void put_step(const Step& step, const Wishes& wishes, Message& message);
// They point into the message.
Readings take_readings(Message& message);

// Until `kStop`.
void follow_orders(Transport& transport, Backend& backend, Decoder& decoder, Readout& readout);

}  // namespace sluice
