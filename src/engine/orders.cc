#include "engine/orders.h"

#include "base/progress.h"

namespace sluice {
namespace {

template <typename T>
void take_into(Message& message, std::vector<T>& values) {
  const std::span<const T> taken = message.take_array<T>();
  values.assign(taken.begin(), taken.end());
}

// The spans are pointed into the message.
void take_step(Message& message, Step& step, Wishes& wishes) {
  message.take(step.pass);
  message.take(step.most_rows);
  take_into(message, step.tokens);
  take_into(message, step.positions);
  take_into(message, step.output_rows);
  take_into(message, step.carried_rows);
  take_into(message, step.page_copies);
  take_into(message, step.sequences);
  for (StepSequence& sequence : step.sequences) {
    sequence.pages = message.take_array<int32_t>();
    sequence.state_writes = message.take_array<StateWrite>();
  }
  take_into(message, wishes.samples);
  for (SampleRequest& sample : wishes.samples) {
    sample.history = message.take_array<Token>();
    sample.biases = message.take_array<TokenBias>();
    sample.allowed = message.take_array<uint32_t>();
  }
  take_into(message, wishes.rows);
  for (RowWish& wish : wishes.rows) wish.stops = message.take_array<Token>();
}

void put_readings(const Readings& readings, Message& message) {
  message.put_array(readings.tokens);
  message.put_array(readings.logprobs);
  message.put_array(readings.whole_rows);
}

}  // namespace

void put_step(const Step& step, const Wishes& wishes, Message& message) {
  message.put(Order::kStep);
  message.put(step.pass);
  message.put(step.most_rows);
  message.put_array(std::span(step.tokens));
  message.put_array(std::span(step.positions));
  message.put_array(std::span(step.output_rows));
  message.put_array(std::span(step.carried_rows));
  message.put_array(std::span(step.page_copies));
  message.put_array(std::span(step.sequences));
  for (const StepSequence& sequence : step.sequences) {
    message.put_array(sequence.pages);
    message.put_array(sequence.state_writes);
  }
  message.put_array(std::span(wishes.samples));
  for (const SampleRequest& sample : wishes.samples) {
    message.put_array(sample.has_penalties() ? sample.history : std::span<const Token>());
    message.put_array(sample.biases);
    message.put_array(sample.allowed);
  }
  message.put_array(std::span(wishes.rows));
  for (const RowWish& wish : wishes.rows) message.put_array(wish.stops);
}

Readings take_readings(Message& message) {
  return {.tokens = message.take_array<Token>(),
          .logprobs = message.take_array<TokenLogprob>(),
          .whole_rows = message.take_array<float>()};
}

void follow_orders(Transport& transport, Backend& backend, Decoder& decoder, Readout& readout) {
  Message request;
  Message answer;
  Step step;
  Wishes wishes;
  while (true) {
    request.receive(transport, 0);
    Order order = Order::kStop;
    request.take(order);
    if (order == Order::kStop) return;
    answer.clear();
    if (order == Order::kExpertLoad) {
      for (const std::vector<int64_t>& load : decoder.expert_load())
        answer.put_array(std::span(load));
    } else {
      take_step(request, step, wishes);
      put_readings(readout.read(backend, decoder.forward(step), wishes), answer);
    }
    answer.send(transport, 0);
    note_progress();
  }
}

}  // namespace sluice
