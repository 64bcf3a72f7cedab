#include "engine/orders.h"

namespace sluice {
namespace {

template <typename T>
void take_into(Message& message, std::vector<T>& values) {
  const std::span<const T> taken = message.take_array<T>();
  values.assign(taken.begin(), taken.end());
}

// The spans are pointed into the message.
void take_step(Message& message, Step& step, std::vector<SampleRequest>& samples) {
  message.take(step.most_rows);
  take_into(message, step.tokens);
  take_into(message, step.positions);
  take_into(message, step.output_rows);
  take_into(message, step.sequences);
  for (StepSequence& sequence : step.sequences) {
    sequence.pages = message.take_array<int32_t>();
    sequence.state_writes = message.take_array<StateWrite>();
  }
  take_into(message, samples);
  for (SampleRequest& sample : samples) sample.history = message.take_array<Token>();
}

}  // namespace

void put_step(const Step& step, std::span<const SampleRequest> samples, Message& message) {
  message.put(step.most_rows);
  message.put_array(std::span(step.tokens));
  message.put_array(std::span(step.positions));
  message.put_array(std::span(step.output_rows));
  message.put_array(std::span(step.sequences));
  for (const StepSequence& sequence : step.sequences) {
    message.put_array(sequence.pages);
    message.put_array(sequence.state_writes);
  }
  message.put_array(samples);
  for (const SampleRequest& sample : samples)
    message.put_array(sample.has_penalties() ? sample.history : std::span<const Token>());
}

void follow_orders(Transport& transport, Backend& backend, Decoder& decoder, int vocab_size) {
  Message request;
  Message answer;
  Step step;
  std::vector<SampleRequest> samples;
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
      take_step(request, step, samples);
      Buffer& logits = decoder.forward(step);
      backend.sample(logits, samples, answer.room_for<Token>(samples.size()));
      backend.read(logits, static_cast<int>(samples.size()),
                   answer.room_for<float>((step.outputs() - samples.size()) * vocab_size));
    }
    answer.send(transport, 0);
  }
}

}  // namespace sluice
