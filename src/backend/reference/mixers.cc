#include "backend/reference/mixers.h"

#include <algorithm>

namespace sluice::reference {
namespace {

Row copy_of(Values values) { return {values.begin(), values.end()}; }

Values head_of(Values values, size_t head, size_t dim) { return values.subspan(head * dim, dim); }

void append(Row& row, Values values) { row.insert(row.end(), values.begin(), values.end()); }

double l2_norm(Values x) { return std::sqrt(dot(x, x) + 1e-6); }

}  // namespace

ReferenceAttention::ReferenceAttention(AttentionSpec spec, const AttentionWeights& weights,
                                       CacheStore& cache, int pages)
    : spec_(std::move(spec)),
      q_norm_(weights.q_norm.read_floats()),
      k_norm_(weights.k_norm.read_floats()),
      cache_(reinterpret_cast<float*>(cache.add_pool(
          CacheKind::kPage, pages, sizeof(float) * kPageTokens * 2 * spec_.kv_width()))) {}

Row ReferenceAttention::clipped(Row x) const {
  if (spec_.clip > 0) {
    for (float& value : x) value = std::clamp(value, -spec_.clip, spec_.clip);
  }
  return x;
}

Row ReferenceAttention::norm_and_rotate(Row heads, const Row& norm,
                                        const RotaryPosition& position) const {
  // The weight's length says whether the norm is over each head or over them all.
  for (size_t first = 0; !norm.empty() && first < heads.size(); first += norm.size()) {
    std::ranges::copy(rms_norm(Values(heads).subspan(first, norm.size()), norm, spec_.norm_eps),
                      &heads[first]);
  }
  heads = clipped(heads);
  const size_t pairs = spec_.rope_frequencies.size();
  for (size_t first = 0; first < heads.size(); first += spec_.head_dim) {
    for (size_t j = 0; j < pairs; ++j) {
      const double angle =
          static_cast<float>(position[spec_.rope_axis(j)]) * spec_.rope_frequencies[j];
      const double low = heads[first + j] * spec_.rope_scale;
      const double high = heads[first + j + pairs] * spec_.rope_scale;
      heads[first + j] = static_cast<float>(low * std::cos(angle) - high * std::sin(angle));
      heads[first + j + pairs] = static_cast<float>(high * std::cos(angle) + low * std::sin(angle));
    }
  }
  return heads;
}

Row ReferenceAttention::next_token(const Step& step, std::span<const int32_t> pages, int row,
                                   Values projected) {
  const RotaryPosition& rotary_position = step.rotary_positions[row];
  const size_t width = spec_.kv_width();
  const auto entry = [&](int at) {
    return std::span(
        cache_ + 2 * width * (pages[at / kPageTokens] * kPageTokens + at % kPageTokens), 2 * width);
  };
  const int dim = spec_.head_dim;
  Row queries;
  for (int head = 0; head < spec_.heads; ++head)
    append(queries, head_of(projected, head, spec_.query_stride()).first(dim));
  queries = norm_and_rotate(queries, q_norm_, rotary_position);
  const Row keys = copy_of(projected.subspan(spec_.key_offset(), spec_.kv_width()));
  const Row values = copy_of(projected.subspan(spec_.value_offset(), spec_.kv_width()));
  if (step.stored_keys == 0) {
    const std::span own = entry(step.positions[row]);
    std::ranges::copy(rounded_to_bf16(norm_and_rotate(keys, k_norm_, rotary_position)),
                      own.begin());
    std::ranges::copy(rounded_to_bf16(clipped(values)), own.last(width).begin());
  }

  Row out;
  for (int head = 0; head < spec_.heads; ++head) {
    const int kv_head = head / (spec_.heads / spec_.kv_heads);
    std::vector<double> scores;
    for (int past = 0; past <= step.last_key(row); ++past) {
      scores.push_back(spec_.score_scale *
                       dot(head_of(queries, head, dim), head_of(entry(past), kv_head, dim)));
    }
    const double peak = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(dim);
    for (int past = 0; past <= step.last_key(row); ++past) {
      const double weight = std::exp(scores[past] - peak);
      const Values value = head_of(entry(past).last(width), kv_head, dim);
      total += weight;
      for (int i = 0; i < dim; ++i) sums[i] += weight * value[i];
    }
    for (int i = 0; i < dim; ++i) {
      const double gate =
          spec_.output_gate ? sigmoid(projected[head * spec_.query_stride() + dim + i]) : 1;
      out.push_back(static_cast<float>(sums[i] / total * gate));
    }
  }
  return out;
}

ReferenceGatedDelta::ReferenceGatedDelta(const DeltaSpec& spec, const DeltaWeights& weights,
                                         CacheStore& cache, int slots)
    : spec_(spec),
      conv_(weights.conv.read_floats()),
      a_log_(weights.a_log.read_floats()),
      dt_bias_(weights.dt_bias.read_floats()),
      norm_(weights.norm.read_floats()),
      state_size_(spec.key_dim * spec.output_width() +
                  (spec.conv_width - 1) * spec.conv_channels()),
      slots_(reinterpret_cast<double*>(
          cache.add_pool(CacheKind::kStateSlot, slots, sizeof(double) * state_size_))) {}

void ReferenceGatedDelta::run(const Step& step, const StepSequence& sequence,
                              const std::vector<Row>& projected, std::vector<Row>& out) {
  State state(state_size_);
  if (sequence.has_initial_state)
    std::copy_n(slots_ + sequence.read_slot * state_size_, state_size_, state.begin());
  for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
    out[row] = next_token(state, projected[row]);
    for (const StateWrite& write : step.state_writes_of(sequence)) {
      if (write.position == step.positions[row])
        std::ranges::copy(state, slots_ + write.slot * state_size_);
    }
  }
}

Row ReferenceGatedDelta::convolve(State& state, Values inputs) const {
  state.insert(state.end(), inputs.begin(), inputs.end());
  const auto history = state.end() - spec_.conv_width * std::ssize(inputs);
  Row mixed;
  for (int channel = 0; channel < spec_.conv_channels(); ++channel) {
    double sum = 0;
    for (int tap = 0; tap < spec_.conv_width; ++tap) {
      sum += double{conv_[channel * spec_.conv_width + tap]} *
             history[tap * std::ssize(inputs) + channel];
    }
    mixed.push_back(static_cast<float>(silu(sum)));
  }
  state.erase(history, history + std::ssize(inputs));
  return mixed;
}

Row ReferenceGatedDelta::next_token(State& state, Values projected) const {
  const size_t key_dim = spec_.key_dim;
  const size_t value_dim = spec_.value_dim;
  const size_t key_width = spec_.key_width();
  const Row mixed = convolve(state, projected.first(spec_.conv_channels()));
  Row out;
  for (int head = 0; head < spec_.value_heads; ++head) {
    const int key_head = head / (spec_.value_heads / spec_.key_heads);
    const Values q = head_of(mixed, key_head, key_dim);
    const Values k = head_of(Values(mixed).subspan(key_width), key_head, key_dim);
    const Values v = head_of(Values(mixed).subspan(2 * key_width), head, value_dim);
    const double q_scale = 1 / l2_norm(q) / std::sqrt(key_dim);
    const double k_scale = 1 / l2_norm(k);
    const double beta = sigmoid(projected[spec_.b_offset() + head]);
    const double step =
        std::log1p(std::exp(double{projected[spec_.a_offset() + head]} + dt_bias_[head]));
    const double decay = std::exp(-std::exp(double{a_log_[head]}) * step);

    Row read(value_dim);
    for (size_t j = 0; j < value_dim; ++j) {
      const auto s = [&](size_t i) -> double& {
        return state[(head * key_dim + i) * value_dim + j];
      };
      double recalled = 0;
      for (size_t i = 0; i < key_dim; ++i) {
        s(i) *= decay;
        recalled += s(i) * k[i] * k_scale;
      }
      const double delta = beta * (v[j] - recalled);
      double sum = 0;
      for (size_t i = 0; i < key_dim; ++i) {
        s(i) += k[i] * k_scale * delta;
        sum += s(i) * q[i] * q_scale;
      }
      read[j] = static_cast<float>(sum);
    }
    const Values z = head_of(projected.subspan(spec_.z_offset()), head, value_dim);
    append(out, swiglu(z, rms_norm(read, norm_, spec_.norm_eps)));
  }
  return out;
}

}  // namespace sluice::reference
