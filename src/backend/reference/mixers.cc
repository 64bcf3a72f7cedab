#include "backend/reference/mixers.h"

#include <algorithm>
#include <numeric>

namespace sluice::reference {
namespace {

double l2_norm(Values x) { return std::sqrt(dot(x, x) + 1e-6); }

}  // namespace

ReferenceAttention::ReferenceAttention(AttentionSpec spec, const AttentionWeights& weights,
                                       CacheStore& cache, int pages)
    : spec_(std::move(spec)),
      q_norm_(weights.q_norm.read_floats()),
      k_norm_(weights.k_norm.read_floats()),
      index_q_norm_(weights.index_q_norm.read_floats()),
      index_k_norm_(weights.index_k_norm.read_floats()),
      entry_size_(2 * spec_.kv_width() + spec_.indexer.head_dim + RotaryPosition().size()),
      cache_(reinterpret_cast<float*>(
          cache.add_pool(CacheKind::kPage, pages, sizeof(float) * kPageTokens * entry_size_))) {}

std::span<float> ReferenceAttention::entry(std::span<const int32_t> pages, int position) const {
  const int token = pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
  return {cache_ + entry_size_ * token, entry_size_};
}

// The mean of a block's keys stands at the rotary position of the first.
Row ReferenceAttention::block_key(std::span<const int32_t> pages, int block) const {
  const int ratio = spec_.indexer.compress_ratio;
  Row mean(spec_.indexer.head_dim);
  for (int token = 0; token < ratio; ++token) {
    const Values key = entry(pages, block * ratio + token).subspan(2 * spec_.kv_width());
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += key[i] / static_cast<float>(ratio);
  }
  RotaryPosition position;
  std::ranges::copy(entry(pages, block * ratio).last(position.size()), position.begin());
  return rounded_to_bf16(norm_and_rotate(mean, mean.size(), index_k_norm_, position));
}

std::vector<int> ReferenceAttention::attended_positions(const Step& step,
                                                        std::span<const int32_t> pages, int row,
                                                        Values projected) const {
  const IndexerSpec& indexer = spec_.indexer;
  std::vector<int> positions(step.last_key(row) + 1);
  std::iota(positions.begin(), positions.end(), 0);
  if (indexer.heads == 0) return positions;

  const size_t dim = indexer.head_dim;
  const Row queries =
      norm_and_rotate(copy_of(projected.subspan(spec_.indexer_offset(), indexer.heads * dim)), dim,
                      index_q_norm_, step.rotary_positions[row]);
  std::vector<std::pair<double, int>> ranked;  // the negated score, and the block
  for (int block = 0; block < std::ssize(positions) / indexer.compress_ratio; ++block) {
    const Row key = block_key(pages, block);
    double score = 0;
    for (int head = 0; head < indexer.heads; ++head)
      score += std::max(0.0, dot(head_of(queries, head, dim), key));
    ranked.emplace_back(-score, block);
  }
  std::ranges::sort(ranked);
  for (size_t rank = indexer.chosen_blocks(); rank < ranked.size(); ++rank)
    std::erase_if(positions,
                  [&](int at) { return at / indexer.compress_ratio == ranked[rank].second; });
  return positions;
}

Row ReferenceAttention::clipped(Row x) const {
  if (spec_.clip > 0) {
    for (float& value : x) value = std::clamp(value, -spec_.clip, spec_.clip);
  }
  return x;
}

Row ReferenceAttention::norm_and_rotate(Row heads, size_t head_dim, const Row& norm,
                                        const RotaryPosition& position) const {
  // The weight's length says whether the norm is over each head or over them all.
  for (size_t first = 0; !norm.empty() && first < heads.size(); first += norm.size()) {
    std::ranges::copy(rms_norm(Values(heads).subspan(first, norm.size()), norm, spec_.norm_eps),
                      &heads[first]);
  }
  heads = clipped(heads);
  const size_t pairs = spec_.rope_frequencies.size();
  for (size_t first = 0; first < heads.size(); first += head_dim) {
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
  const int dim = spec_.head_dim;
  Row queries;
  for (int head = 0; head < spec_.heads; ++head)
    append(queries, head_of(projected, head, spec_.query_stride()).first(dim));
  queries = norm_and_rotate(queries, dim, q_norm_, rotary_position);
  const Row keys = copy_of(projected.subspan(spec_.key_offset(), spec_.kv_width()));
  const Row values = copy_of(projected.subspan(spec_.value_offset(), spec_.kv_width()));
  if (step.stored_keys == 0) {
    Row own = norm_and_rotate(keys, dim, k_norm_, rotary_position);
    append(own, clipped(values));
    append(own, projected.last(spec_.indexer.head_dim));
    own = rounded_to_bf16(own);
    own.insert(own.end(), rotary_position.begin(), rotary_position.end());
    std::ranges::copy(own, entry(pages, step.positions[row]).begin());
  }

  const std::vector<int> positions = attended_positions(step, pages, row, projected);
  Row out;
  for (int head = 0; head < spec_.heads; ++head) {
    const int kv_head = head / (spec_.heads / spec_.kv_heads);
    std::vector<double> scores;
    scores.reserve(positions.size());
    for (const int past : positions) {
      scores.push_back(spec_.score_scale *
                       dot(head_of(queries, head, dim), head_of(entry(pages, past), kv_head, dim)));
    }
    const double peak = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(dim);
    for (size_t past = 0; past < positions.size(); ++past) {
      const double weight = std::exp(scores[past] - peak);
      const Values value = head_of(entry(pages, positions[past]).subspan(width), kv_head, dim);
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
    read = rms_norm(read, norm_, spec_.norm_eps);
    for (size_t j = 0; j < value_dim; ++j)
      out.push_back(
          static_cast<float>((spec_.sigmoid_gate ? sigmoid(z[j]) : silu(z[j])) * read[j]));
  }
  return out;
}

}  // namespace sluice::reference
