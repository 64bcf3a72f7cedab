#include "backend/ascend/stock_delta.h"

#include <algorithm>
#include <cmath>

#include "backend/ascend/packing.h"
#include "backend/ascend/row_ops.h"

namespace sluice::ascend {
namespace {

constexpr float kL2Eps = 1e-6F;
// Bounds the scratch memory of the convolution, which holds every tap of a row in FP32.
constexpr int64_t kConvRows = 512;

}  // namespace

StockGatedDelta::StockGatedDelta(Context& context, const DeltaSpec& spec,
                                 const DeltaWeights& weights, CacheStore& cache)
    : AscendGatedDelta(context, spec, weights, cache),
      unit_length_(float_constant(
          context, Type::kF32, {spec.key_dim},
          std::vector(spec.key_dim, 1 / std::sqrt(static_cast<float>(spec.key_dim))))) {}

Tensor StockGatedDelta::convolve(const ConvTables& tables, const Tensor& inputs) {
  Tensor mixed = context_.scratch_like(inputs);
  const Context::Scope scope(context_);
  const int64_t rows = inputs.dims[0];
  const int64_t channels = inputs.dims[1];
  const int64_t past = tables.history.size();
  const Tensor slots = histories_.reshaped({histories_.size() / channels, channels});
  const Tensor all = context_.scratch(inputs.type, {past + rows, channels});
  context_.launch(aclnn::kIndexSelect, slots, 0, tables.history, all.rows(0, past));
  context_.launch(aclnn::kCopy, all.rows(past, rows), inputs);
  context_.launch(aclnn::kScatterRows, slots, tables.saved_to,
                  select_rows(context_, all, tables.saved));
  for (int64_t first = 0; first < rows; first += kConvRows) {
    const Context::Scope piece(context_);
    const int64_t count = std::min(kConvRows, rows - first);
    const Tensor taps =
        select_rows(context_, all, tables.taps.rows(first, count).flat()).split(0, count);
    const Tensor products = context_.scratch(Type::kF32, taps.dims);
    const Tensor sums = context_.scratch(Type::kF32, {count, channels});
    const Tensor activated = context_.scratch_like(sums);
    context_.launch(aclnn::kMul, taps, taps_, products);
    context_.launch(aclnn::kSum, products, {1}, false, Type::kF32, sums);
    context_.launch(aclnn::kSilu, sums, activated);
    context_.launch(aclnn::kCopy, mixed.rows(first, count), activated);
  }
  return mixed;
}

StockGatedDelta::RuleInputs StockGatedDelta::rule_inputs(const Tensor& projected,
                                                         const Tensor& mixed) const {
  const int key_width = spec_.key_width();
  const auto unit_heads = [&](int first) {
    const Tensor heads = mixed.cols(first, key_width).split(1, spec_.key_heads);
    const float eps = kL2Eps / static_cast<float>(spec_.key_dim);
    return converted(context_, rms_norm(context_, heads, unit_length_, eps), Type::kBf16);
  };
  Tensor v = mixed.cols(2 * key_width, spec_.output_width()).split(1, spec_.value_heads);
  // Once here, or CANN would copy it in each launch.
  if (!v.contiguous() || v.type != Type::kBf16) {
    const Tensor strided = std::exchange(v, context_.scratch(Type::kBf16, v.dims));
    context_.launch(aclnn::kCopy, v, strided);
  }

  const Tensor b = projected.cols(spec_.b_offset(), spec_.value_heads);
  const Tensor beta = context_.scratch_like(b);
  context_.launch(aclnn::kSigmoid, b, beta);
  const Tensor shifted = context_.scratch(Type::kF32, b.dims);
  const Tensor log_decay = context_.scratch_like(shifted);
  context_.launch(aclnn::kAdd, projected.cols(spec_.a_offset(), spec_.value_heads), dt_bias_, {1},
                  shifted);
  context_.launch(aclnn::kSoftplus, shifted, {1}, {20}, log_decay);
  multiply(context_, log_decay, decay_rate_);
  return {unit_heads(0), unit_heads(key_width), v, converted(context_, beta, Type::kBf16),
          log_decay};
}

void StockGatedDelta::copy_states(const std::vector<RecurrenceTables::SlotCopy>& copies) {
  for (const auto [from, to] : copies) {
    if (from == RecurrenceTables::kZeroState) {
      context_.clear(states_.rows(to, 1));
    } else {
      context_.copy_bytes(states_.rows(from, 1), states_.rows(to, 1));
    }
  }
}

// Everything is [key heads, value heads of each, value_dim, key_dim], or broadcasts to that.
void StockGatedDelta::advance(const RuleInputs& in, int row, const Tensor& slot, float scale,
                              const Tensor& out) const {
  const Context::Scope scope(context_);
  const int64_t heads = spec_.key_heads;
  const int64_t group = spec_.value_heads / heads;
  const auto of_key = [&](const Tensor& all) {
    return all.rows(row, 1).reshaped({heads, 1, 1, spec_.key_dim});
  };
  const auto of_value = [&](const Tensor& all, int64_t size) {
    return all.rows(row, 1).reshaped({heads, group, size, 1});
  };
  const Tensor state = slot.reshaped({heads, group, spec_.value_dim, spec_.key_dim});
  const Tensor products = context_.scratch_like(state);
  const Tensor decay = context_.scratch(Type::kF32, {heads, group, 1, 1});
  const Tensor read = context_.scratch(Type::kF32, {heads, group, spec_.value_dim, 1});
  const auto read_state = [&](const Tensor& key) {
    context_.launch(aclnn::kMul, state, key, products);
    context_.launch(aclnn::kSum, products, {3}, true, Type::kF32, read);
  };
  context_.launch(aclnn::kExp, of_value(in.log_decay, 1), decay);
  multiply(context_, state, decay);
  read_state(of_key(in.k));
  accumulate(context_, of_value(in.v, spec_.value_dim), -1, read);
  multiply(context_, read, of_value(in.beta, 1));
  context_.launch(aclnn::kMul, read, of_key(in.k), products);
  accumulate(context_, products, -1, state);
  read_state(of_key(in.q));
  context_.launch(aclnn::kScale, read, {scale}, read);
  context_.launch(aclnn::kCopy, of_value(out, spec_.value_dim), read);
}

Tensor StockGatedDelta::run_rule(const RecurrenceTables& tables, const RuleInputs& in) {
  const float scale = 1 / std::sqrt(static_cast<float>(spec_.key_dim));
  Tensor out = context_.scratch_like(in.v);
  copy_states(tables.beginnings);
  for (const RecurrenceTables::Run& run : tables.runs) {
    const auto own = [&](const Tensor& all) { return all.rows(run.first_row, run.rows); };
    if (run.way == RecurrenceTables::Way::kElementwise) {
      for (int row = run.first_row; row < run.first_row + run.rows; ++row)
        advance(in, row, states_.rows(run.slot, 1), scale, out);
    } else if (run.way == RecurrenceTables::Way::kRecurrent) {
      context_.launch(aclnn::kRecurrentDelta, own(in.q), own(in.k), own(in.v), own(in.beta),
                      states_, run.lengths, run.slots, own(in.log_decay), {}, run.lengths, scale,
                      own(out));
    } else {
      const Tensor state = states_.rows(run.slot, 1);
      const Tensor spare = states_.rows(spare_slot(context_), 1);
      context_.launch(aclnn::kChunkDelta, own(in.q), own(in.k), own(in.v), own(in.beta), state,
                      run.lengths, own(in.log_decay), scale, own(out), spare);
      context_.copy_bytes(spare, state);
    }
    copy_states(run.snapshots);
  }
  return out;
}

Owned<Handle> StockGatedDelta::make_tables(const Step& step) const {
  return std::make_unique<DeltaTables>(context_, spec_, step);
}

void StockGatedDelta::apply(const Handle& handle, const Tensor& projected, const Tensor& out) {
  const auto& tables = static_cast<const DeltaTables&>(handle);
  const Tensor mixed = convolve(tables.conv, projected.cols(0, spec_.conv_channels()));
  const Tensor read = run_rule(tables.recurrence, rule_inputs(projected, mixed));
  const Tensor normed = rms_norm(context_, read, norm_, spec_.norm_eps);
  context_.launch(aclnn::kSilu, projected.cols(spec_.z_offset(), spec_.output_width()), out);
  multiply(context_, out, converted(context_, normed, out.type).reshaped(out.dims));
}

}  // namespace sluice::ascend
