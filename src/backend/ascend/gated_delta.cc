#include "backend/ascend/gated_delta.h"

#include <algorithm>
#include <cmath>

#include "backend/ascend/packing.h"
#include "backend/ascend/row_ops.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

constexpr float kL2Eps = 1e-6F;
// Bounds the scratch memory of the convolution, which holds every tap of a row in FP32.
constexpr int64_t kConvRows = 512;

}  // namespace

AscendGatedDelta::AscendGatedDelta(Context& context, const DeltaSpec& spec,
                                   const DeltaWeights& weights, CacheStore& cache)
    : context_(context),
      spec_(spec),
      dt_bias_(load_vector(context, weights.dt_bias)),
      norm_(load_vector(context, weights.norm)) {
  const StatePlan& state = context.plan().state;
  const int channels = spec.conv_channels();
  const std::vector<float> by_channel = weights.conv.read_floats();
  std::vector<float> by_tap(by_channel.size());
  for (size_t index = 0; index < by_tap.size(); ++index)
    by_tap[index] = by_channel[index % channels * spec.conv_width + index / channels];
  taps_ = float_constant(context, Type::kF32, {spec.conv_width, channels}, by_tap);
  half_taps_ = float_constant(context, context.half(), taps_.dims, by_tap);

  std::vector<float> rates = weights.a_log.read_floats();
  for (float& rate : rates) rate = -std::exp(rate);
  decay_rate_ = float_constant(context, Type::kF32, {spec.value_heads}, rates);
  unit_length_ =
      float_constant(context, Type::kF32, {spec.key_dim},
                     std::vector(spec.key_dim, 1 / std::sqrt(static_cast<float>(spec.key_dim))));

  histories_ = cache_pool(cache, CacheKind::kStateSlot, type_of(state.conv_dtype),
                          {spare_slot(context) + 1, spec.conv_width - 1, channels});
  states_ = cache_pool(
      cache, CacheKind::kStateSlot, type_of(state.recurrent_dtype),
      {RecurrenceTables::slot_count(context), spec.value_heads, spec.value_dim, spec.key_dim});
}

Tensor AscendGatedDelta::convolve(const ConvTables& tables, const Tensor& inputs) {
  Tensor mixed = context_.scratch_like(inputs);
  if (tables.by_vendor) {
    constexpr int kWithSilu = 1;
    constexpr int kNoSlot = -1;
    context_.launch(aclnn::kVendorConv, inputs, half_taps_, {}, histories_, tables.starts,
                    tables.slots, tables.decodes ? Tensor() : tables.has_state, {}, kWithSilu,
                    kNoSlot, tables.decodes ? 1 : 0, mixed);
    return mixed;
  }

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

AscendGatedDelta::RuleInputs AscendGatedDelta::rule_inputs(const Tensor& projected,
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

void AscendGatedDelta::copy_states(const std::vector<RecurrenceTables::SlotCopy>& copies) {
  for (const auto [from, to] : copies) {
    if (from == RecurrenceTables::kZeroState) {
      context_.clear(states_.rows(to, 1));
    } else {
      context_.copy_bytes(states_.rows(from, 1), states_.rows(to, 1));
    }
  }
}

Tensor AscendGatedDelta::run_rule(const RecurrenceTables& tables, const RuleInputs& in) {
  // The package's kernel replaces CANN's of the same name, so its entry point must be used too.
  const aclnn::RecurrentDelta& recurrent = context_.operators().has(aclnn::kVendorRecurrentDelta)
                                               ? aclnn::kVendorRecurrentDelta
                                               : aclnn::kRecurrentDelta;
  const float scale = 1 / std::sqrt(static_cast<float>(spec_.key_dim));
  Tensor out = context_.scratch_like(in.v);
  copy_states(tables.beginnings);
  for (const RecurrenceTables::Run& run : tables.runs) {
    const auto own = [&](const Tensor& all) { return all.rows(run.first_row, run.rows); };
    if (run.chunked_slot < 0) {
      context_.launch(recurrent, own(in.q), own(in.k), own(in.v), own(in.beta), states_,
                      run.lengths, run.slots, own(in.log_decay), {}, run.accepted, scale, own(out));
    } else {
      const Tensor state = states_.rows(run.chunked_slot, 1);
      const Tensor spare = states_.rows(spare_slot(context_), 1);
      context_.launch(aclnn::kChunkDelta, own(in.q), own(in.k), own(in.v), own(in.beta), state,
                      run.lengths, own(in.log_decay), scale, own(out), spare);
      context_.copy_bytes(spare, state);
    }
    copy_states(run.snapshots);
  }
  return out;
}

void AscendGatedDelta::apply(const DeltaTables& tables, const Tensor& projected,
                             const Tensor& out) {
  const Tensor mixed = convolve(tables.conv, projected.cols(0, spec_.conv_channels()));
  const Tensor read = run_rule(tables.recurrence, rule_inputs(projected, mixed));
  const Tensor normed = rms_norm(context_, read, norm_, spec_.norm_eps);
  context_.launch(aclnn::kSilu, projected.cols(spec_.z_offset(), spec_.output_width()), out);
  multiply(context_, out, converted(context_, normed, out.type).reshaped(out.dims));
}

bool chunked_rule_works(Context& context) {
  constexpr int64_t kRows = 128;
  constexpr int64_t kDim = 128;
  if (!context.operators().has(aclnn::kChunkDelta)) return false;
  const auto filled = [&](Type type, const Dims& dims, float value) {
    return float_constant(context, type, dims, std::vector(element_count(dims), value));
  };
  // With the past forgotten at every token, each output is beta * (q . k) * v.
  const float component = 1 / std::sqrt(static_cast<float>(kDim));
  const float expected = 0.5F * component;
  try {
    const Context::Scope scope(context);
    const Tensor unit = filled(Type::kBf16, {kRows, 1, kDim}, component);
    const Tensor beta = filled(Type::kBf16, {kRows, 1}, 0.5F);
    const Tensor log_decay = filled(Type::kF32, {kRows, 1}, -30);
    const Tensor state = filled(Type::kF32, {1, 1, kDim, kDim}, 0);
    const Tensor out = context.scratch_like(unit);
    context.launch(aclnn::kChunkDelta, unit, unit, unit, beta, state,
                   context.table(std::vector<int32_t>{kRows}), log_decay, 1, out,
                   context.scratch_like(state));
    std::vector<float> values(out.size());
    context.download(converted(context, out, Type::kF32), values.data());
    return std::ranges::all_of(
        values, [&](float value) { return std::abs(value - expected) < expected / 32; });
  } catch (const DeviceError&) {
    return false;
  }
}

}  // namespace sluice::ascend
