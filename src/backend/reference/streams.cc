#include "backend/reference/streams.h"

#include <optional>

#include "backend/reference/buffers.h"

namespace sluice::reference {
namespace {

Row norm_each_stream(const HyperConnectionSpec& spec, Values x, Values weight) {
  const int size = spec.hidden_size;
  Row out;
  for (int stream = 0; stream < spec.streams; ++stream)
    append(out, rms_norm(head_of(x, stream, size), head_of(weight, stream, size), spec.norm_eps));
  return out;
}

struct ReferenceHyperConnection : HyperConnection {
  ReferenceHyperConnection(const HyperConnectionSpec& given, const InputWeights& weights)
      : spec(given), norm(weights.norm.read_floats()), down(weights.down), up(weights.up) {
    if (weights.inject.present()) inject.emplace(weights.inject);
  }

  Row mix(Values streams, Row& injection) const {
    const double count = spec.streams;
    const Row normed = norm_each_stream(spec, streams, norm);
    Row low = down.times(normed);
    for (float& value : low) value = static_cast<float>(silu(value / count));
    const Row gates = up.times(low);
    Row mixed(spec.hidden_size);
    for (size_t i = 0; i < normed.size(); ++i)
      mixed[i % mixed.size()] += static_cast<float>(sigmoid(gates[i]) * normed[i] / count);
    if (inject) {
      injection = inject->times(normed);
      for (float& value : injection) value = static_cast<float>(2 * sigmoid(value / count));
    }
    return mixed;
  }

  HyperConnectionSpec spec;
  Row norm;
  Matrix down, up;
  std::optional<Matrix> inject;
};

class ReferencePle : public Ple {
 public:
  ReferencePle(const HyperConnectionSpec& streams, const PleSpec& spec, const PleWeights& weights,
               CacheStore& cache, int slots)
      : streams_(streams),
        spec_(spec),
        key_norm_(weights.key_norm.read_floats()),
        query_norm_(weights.query_norm.read_floats()),
        conv_norm_(weights.conv_norm.read_floats()),
        conv_(weights.conv.read_floats()),
        state_size_(spec.conv_history() * streams.width()),
        slots_(reinterpret_cast<float*>(
            cache.add_pool(CacheKind::kStateSlot, slots, sizeof(float) * state_size_))) {}

  void run(const Step& step, const StepSequence& sequence, const std::vector<Row>& projected,
           std::vector<Row>& streams) {
    Row history(state_size_);  // the convolution's inputs, the oldest first
    if (sequence.has_initial_state)
      std::copy_n(slots_ + sequence.read_slot * state_size_, state_size_, history.begin());
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      next_token(projected[row], history, streams[row]);
      for (const StateWrite& write : step.state_writes_of(sequence)) {
        if (write.position == step.positions[row])
          std::ranges::copy(history, slots_ + write.slot * state_size_);
      }
    }
  }

 private:
  void next_token(Values projected, Row& history, Row& streams) const {
    const int size = streams_.hidden_size;
    const int width = streams_.width();
    const Row keys = norm_each_stream(streams_, projected, key_norm_);
    const Row queries = norm_each_stream(streams_, streams, query_norm_);
    Row gated;
    for (int stream = 0; stream < streams_.streams; ++stream) {
      const double score =
          dot(head_of(keys, stream, size), head_of(queries, stream, size)) / std::sqrt(size);
      const double gate = sigmoid(std::copysign(std::sqrt(std::abs(score)), score));
      append(gated, scaled(copy_of(projected.last(size)), static_cast<float>(gate)));
    }
    append(history, norm_each_stream(streams_, gated, conv_norm_));
    for (int channel = 0; channel < width; ++channel) {
      double sum = 0;
      for (int tap = 0; tap < spec_.conv_width; ++tap) {
        sum += double{conv_[channel * spec_.conv_width + tap]} *
               history[tap * spec_.ngram_size * width + channel];
      }
      streams[channel] += gated[channel] + static_cast<float>(silu(sum));
    }
    history.erase(history.begin(), history.begin() + width);
  }

  HyperConnectionSpec streams_;
  PleSpec spec_;
  Row key_norm_, query_norm_, conv_norm_, conv_;
  size_t state_size_;
  float* slots_;
};

class ReferenceStreamOps : public StreamOps {
 public:
  explicit ReferenceStreamOps(int slots) : slots_(slots) {}

  Owned<HyperConnection> load_hyper_connection(const HyperConnectionSpec& spec,
                                               const InputWeights& weights) override {
    return std::make_unique<ReferenceHyperConnection>(spec, weights);
  }

  Owned<Ple> load_ple(const HyperConnectionSpec& streams, const PleSpec& spec,
                      const PleWeights& weights, CacheStore& cache) override {
    return std::make_unique<ReferencePle>(streams, spec, weights, cache, slots_);
  }

  void expand(const ForwardBatch& batch, int count, Buffer& branch,
              const Streams& streams) override {
    fill(batch, streams.values, [&](int row) { return Row(count * rows(branch)[row].size()); });
    fill(batch, streams.injection, [&](int) { return Row(count, 1); });
    combine(batch, branch, streams);
  }

  void combine(const ForwardBatch& batch, Buffer& branch, const Streams& streams) override {
    for (int row = 0; row < batch.rows; ++row) {
      auto sum = rows(streams.values)[row].begin();
      for (const float weight : rows(streams.injection)[row]) {
        for (const float value : rows(branch)[row]) *sum++ += weight * value;
      }
      std::ranges::fill(rows(branch)[row], 0);
    }
  }

  void mix(const ForwardBatch& batch, const HyperConnection& layer, const Streams& streams,
           Buffer& mixed) override {
    fill(batch, mixed, [&](int row) {
      return static_cast<const ReferenceHyperConnection&>(layer).mix(rows(streams.values)[row],
                                                                     rows(streams.injection)[row]);
    });
  }

  void copy_input(const ForwardBatch& batch, const Buffer& mixed, int first_row,
                  Buffer& out) override {
    const bool gathers = has_row_per_output(static_cast<RowBuffer&>(out).kind);
    fill(batch, out, [&](int row) {
      return rows(mixed)[gathers ? batch.step.output_rows[row] : first_row + row];
    });
  }

  void project(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
               const Streams& streams) override {
    const size_t size = static_cast<const ReferenceLinear&>(linear).parts.front().row(0).size();
    fill(batch, streams.values, [&](int row) {
      Row out;
      while (out.size() < rows(in)[row].size())
        append(out, reference::project(linear, Values(rows(in)[row]).subspan(out.size(), size), 1));
      return out;
    });
    fill(batch, streams.injection, [&](int row) { return Row(rows(in)[row].size() / size, 1); });
  }

  void ple(const ForwardBatch& batch, Ple& layer, Buffer& projected,
           const Streams& streams) override {
    for (const StepSequence& sequence : batch.step.sequences)
      static_cast<ReferencePle&>(layer).run(batch.step, sequence, rows(projected),
                                            rows(streams.values));
  }

 private:
  int slots_;
};

}  // namespace

std::unique_ptr<StreamOps> make_stream_ops(const Limits& limits) {
  return std::make_unique<ReferenceStreamOps>(limits.state_slots);
}

}  // namespace sluice::reference
