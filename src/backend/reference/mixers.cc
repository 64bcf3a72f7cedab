#include "backend/reference/mixers.h"

#include <algorithm>

namespace sluice::reference {
namespace {

Row copy_of(Values values) { return {values.begin(), values.end()}; }

Values head_of(Values values, size_t head, size_t dim) { return values.subspan(head * dim, dim); }

void append(Row& row, Values values) { row.insert(row.end(), values.begin(), values.end()); }

double l2_norm(Values x) { return std::sqrt(dot(x, x) + 1e-6); }

}  // namespace

Row ReferenceAttention::clipped(Row x) const {
  if (spec_.clip > 0) {
    for (float& value : x) value = std::clamp(value, -spec_.clip, spec_.clip);
  }
  return x;
}

Row ReferenceAttention::norm_and_rotate(Row heads, const Row& norm, int position) const {
  // The weight's length says whether the norm is over each head or over them all.
  for (size_t first = 0; !norm.empty() && first < heads.size(); first += norm.size()) {
    std::ranges::copy(rms_norm(Values(heads).subspan(first, norm.size()), norm, spec_.norm_eps),
                      &heads[first]);
  }
  heads = clipped(heads);
  const size_t pairs = spec_.rope_frequencies.size();
  for (size_t first = 0; first < heads.size(); first += spec_.head_dim) {
    for (size_t j = 0; j < pairs; ++j) {
      const double angle = static_cast<float>(position) * spec_.rope_frequencies[j];
      const double low = heads[first + j] * spec_.rope_scale;
      const double high = heads[first + j + pairs] * spec_.rope_scale;
      heads[first + j] = static_cast<float>(low * std::cos(angle) - high * std::sin(angle));
      heads[first + j + pairs] = static_cast<float>(high * std::cos(angle) + low * std::sin(angle));
    }
  }
  return heads;
}

ReferenceAttention::Entry& ReferenceAttention::entry(const StepSequence& sequence, int position) {
  return cache_[sequence.pages[position / kPageTokens] * kPageTokens + position % kPageTokens];
}

void ReferenceAttention::copy_page(const PageCopy& copy) {
  for (int token = 0; token < kPageTokens; ++token)
    cache_[copy.to * kPageTokens + token] = cache_[copy.from * kPageTokens + token];
}

Row ReferenceAttention::next_token(const StepSequence& sequence, int position, Values projected) {
  const int dim = spec_.head_dim;
  Row queries;
  for (int head = 0; head < spec_.heads; ++head)
    append(queries, head_of(projected, head, spec_.query_stride()).first(dim));
  queries = norm_and_rotate(queries, q_norm_, position);
  const Row keys = copy_of(projected.subspan(spec_.key_offset(), spec_.kv_width()));
  const Row values = copy_of(projected.subspan(spec_.value_offset(), spec_.kv_width()));
  entry(sequence, position) = {rounded_to_bf16(norm_and_rotate(keys, k_norm_, position)),
                               rounded_to_bf16(clipped(values))};

  Row out;
  for (int head = 0; head < spec_.heads; ++head) {
    const int kv_head = head / (spec_.heads / spec_.kv_heads);
    std::vector<double> scores;
    for (int past = 0; past <= position; ++past) {
      scores.push_back(spec_.score_scale * dot(head_of(queries, head, dim),
                                               head_of(entry(sequence, past).keys, kv_head, dim)));
    }
    const double peak = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(dim);
    for (int past = 0; past <= position; ++past) {
      const double weight = std::exp(scores[past] - peak);
      const Values value = head_of(entry(sequence, past).values, kv_head, dim);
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

ReferenceGatedDelta::ReferenceGatedDelta(const DeltaSpec& spec, const DeltaWeights& weights)
    : spec_(spec),
      conv_(weights.conv.read_floats()),
      a_log_(weights.a_log.read_floats()),
      dt_bias_(weights.dt_bias.read_floats()),
      norm_(weights.norm.read_floats()) {}

void ReferenceGatedDelta::run(const Step& step, const StepSequence& sequence,
                              const std::vector<Row>& projected, std::vector<Row>& out) {
  State state = {std::vector(spec_.conv_width - 1, Row(spec_.conv_channels())),
                 std::vector<double>(static_cast<size_t>(spec_.key_dim) * spec_.output_width())};
  if (sequence.has_initial_state) state = slots_.at(sequence.read_slot);
  for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
    out[row] = next_token(state, projected[row]);
    for (const StateWrite& write : sequence.state_writes) {
      if (write.position == step.positions[row]) slots_[write.slot] = state;
    }
  }
}

Row ReferenceGatedDelta::convolve(State& state, Values inputs) const {
  state.history.push_back(copy_of(inputs));
  Row mixed;
  for (int channel = 0; channel < spec_.conv_channels(); ++channel) {
    double sum = 0;
    for (int tap = 0; tap < spec_.conv_width; ++tap) {
      sum += double{conv_[channel * spec_.conv_width + tap]} * state.history[tap][channel];
    }
    mixed.push_back(static_cast<float>(silu(sum)));
  }
  state.history.erase(state.history.begin());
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
        return state.recurrent[(head * key_dim + i) * value_dim + j];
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
