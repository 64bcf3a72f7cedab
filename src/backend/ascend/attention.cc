#include "backend/ascend/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/ascend/features.h"
#include "backend/ascend/packing.h"
#include "backend/ascend/profile.h"
#include "backend/ascend/row_ops.h"
#include "base/numbers.h"

namespace sluice::ascend {
namespace {

int key_count(const Step& step, const StepSequence& sequence) {
  return step.last_key(sequence.first_row + sequence.rows - 1) + 1;
}

int page_count(const Step& step, const StepSequence& sequence) {
  return ceil_div(key_count(step, sequence), kNpuPageTokens);
}

// Rounded up, so that a graph serves sequences as they grow.
int page_table_width(const Step& step, std::span<const StepSequence> sequences) {
  unsigned width = 1;
  for (const StepSequence& sequence : sequences)
    width = std::max<unsigned>(width, page_count(step, sequence));
  return static_cast<int>(std::bit_ceil(width));
}

AttentionTables::Batch make_batch(Context& context, const Step& step,
                                  std::span<const StepSequence> sequences) {
  AttentionTables::Batch batch;
  batch.first_row = sequences.front().first_row;
  batch.is_causal = sequences.front().rows > 1 && step.stored_keys == 0;
  const int width = page_table_width(step, sequences);
  for (const StepSequence& sequence : sequences) {
    batch.rows += sequence.rows;
    batch.lengths.push_back(key_count(step, sequence));
  }
  std::vector<int32_t> pages(sequences.size() * width);
  for (size_t index = 0; index < sequences.size(); ++index) {
    std::copy_n(step.pages_of(sequences[index]).begin(), page_count(step, sequences[index]),
                &pages[index * width]);
  }
  batch.pages = context.table(pages).split(0, std::ssize(sequences));
  return batch;
}

// The operator refuses a batch that names more pages than the cache has, as one with a shared
// prefix may.
size_t batch_size(const Step& step, std::span<const StepSequence> sequences, int cache_pages) {
  size_t size = 0;
  for (int pages = 0; size < sequences.size() && sequences[size].rows == 1; ++size) {
    pages += page_count(step, sequences[size]);
    if (pages > cache_pages) break;
  }
  return std::max<size_t>(size, 1);
}

}  // namespace

int decode_table_width(const Context& context, const Step& step) {
  const bool is_one_batch =
      step.rows() == std::ssize(step.sequences) &&
      batch_size(step, step.sequences, context.plan().limits.kv_pages) >= step.sequences.size();
  return is_one_batch ? page_table_width(step, step.sequences) : 0;
}

AttentionTables::AttentionTables(Context& context, const AttentionSpec& spec, const Step& step) {
  std::vector<int32_t> places(step.rows());
  for (const StepSequence& sequence : step.sequences) {
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const int position = step.positions[row];
      places[row] = step.pages_of(sequence)[position / kNpuPageTokens] * kNpuPageTokens +
                    position % kNpuPageTokens;
    }
  }
  cache_rows = context.table(places).split(0, step.rows());

  const int64_t pairs = std::ssize(spec.rope_frequencies);
  std::vector<float> first(2 * pairs * step.rows());
  std::vector<float> second(first.size());
  for (int row = 0; row < step.rows(); ++row) {
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(step.rotary_positions[row][spec.rope_axis(pair)]) *
                          spec.rope_frequencies[pair];
      const int64_t low = 2 * pairs * row + pair;
      first[low] = second[low + pairs] = std::cos(angle) * spec.rope_scale;
      first[low + pairs] = std::sin(angle) * spec.rope_scale;
      second[low] = -first[low + pairs];
    }
  }
  first_turn = context.table(first).reshaped({step.rows(), 1, 2, pairs});
  second_turn = context.table(second).reshaped(first_turn.dims);

  for (std::span rest = step.sequences; !rest.empty();) {
    const size_t size = batch_size(step, rest, context.plan().limits.kv_pages);
    batches.push_back(make_batch(context, step, rest.first(size)));
    rest = rest.subspan(size);
  }
}

Tensor make_causal_mask(Context& context) {
  constexpr int kSide = 2048;
  std::vector<uint8_t> hidden(size_t{kSide} * kSide, 1);
  for (int row = 0; row < kSide; ++row) std::fill_n(&hidden[row * kSide], row + 1, 0);
  return context.constant(Type::kInt8, {kSide, kSide}, hidden.data());
}

AscendAttention::AscendAttention(Context& context, AttentionSpec spec,
                                 const AttentionWeights& weights, CacheStore& cache,
                                 Tensor causal_mask)
    : context_(context),
      spec_(std::move(spec)),
      stored_dim_(context.plan().device.profile.stored_head_dim(spec_.head_dim)),
      causal_mask_(std::move(causal_mask)) {
  if (spec_.qk_norm != QkNorm::kNone) {
    q_norm_ = load_vector(context, weights.q_norm);
    k_norm_ = load_vector(context, weights.k_norm);
  }
  const Dims pages = {context.plan().limits.kv_pages, kNpuPageTokens, spec_.kv_heads * stored_dim_};
  keys_ = cache_pool(cache, CacheKind::kPage, type_of(context.plan().state.kv_dtype), pages);
  values_ = cache_pool(cache, CacheKind::kPage, keys_.type, pages);
}

Tensor AscendAttention::norm_and_clip(const Tensor& heads, const Tensor& gamma) const {
  Tensor out = heads;
  if (gamma.present()) {
    // The weight's length says whether the norm is over each head or over them all.
    if (gamma.size() > spec_.head_dim)
      out = widened(context_, out, spec_.head_dim).reshaped({heads.dims[0], gamma.size()});
    out = rms_norm(context_, out, gamma, spec_.norm_eps).reshaped(heads.dims);
  }
  out = widened(context_, out, stored_dim_);
  if (spec_.clip > 0) context_.launch(aclnn::kClamp, out, {-spec_.clip}, {spec_.clip}, out);
  return out;
}

// CANN's RoPE operator is documented for heads of up to 128, and 16-bit angles.
void AscendAttention::rotate(const AttentionTables& tables, const Tensor& heads) const {
  if (spec_.rope_frequencies.empty()) return;
  const Context::Scope scope(context_);
  const Tensor turned = heads.slice(2, 0, 2 * std::ssize(spec_.rope_frequencies)).split(2, 2);
  const Tensor from_first = context_.scratch(Type::kF32, turned.dims);
  const Tensor from_second = context_.scratch_like(from_first);
  context_.launch(aclnn::kMul, turned.slice(2, 0, 1), tables.first_turn, from_first);
  context_.launch(aclnn::kMul, turned.slice(2, 1, 1), tables.second_turn, from_second);
  context_.launch(aclnn::kAdd, from_first, from_second, {1}, turned);
}

void AscendAttention::attend(const AttentionTables::Batch& batch, const Tensor& queries,
                             const Tensor& out) const {
  constexpr int kUnmasked = 0;
  constexpr int kCausalFromTheEnd = 3;
  const int64_t sequences = std::ssize(batch.lengths);
  const auto own = [&](const Tensor& all) {
    return all.rows(batch.first_row, batch.rows).split(0, sequences);
  };
  const Tensor mask = batch.is_causal ? causal_mask_ : Tensor();
  const int masking = batch.is_causal ? kCausalFromTheEnd : kUnmasked;
  if (context_.has(feature::kAttentionV5)) {
    context_.launch_patched(aclnn::kAttentionV5, own(queries), {keys_}, {values_}, {}, mask, {},
                            batch.lengths, {}, {}, {}, {}, {}, {}, {}, batch.pages, {}, {}, {}, {},
                            {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, spec_.heads,
                            spec_.score_scale, INT32_MAX, INT32_MAX, "BSND", spec_.kv_heads,
                            masking, 0, kNpuPageTokens, 0, false, 0, 0, 0, 0, own(out), {});
  } else {
    context_.launch_patched(aclnn::kAttention, own(queries), {keys_}, {values_}, {}, mask, {},
                            batch.lengths, {}, {}, {}, {}, {}, {}, {}, batch.pages, {}, {}, {}, {},
                            {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, spec_.heads, spec_.score_scale,
                            INT32_MAX, INT32_MAX, "BSND", spec_.kv_heads, masking, 0,
                            kNpuPageTokens, 0, false, 0, 0, 0, own(out), {});
  }
}

void AscendAttention::store(const AttentionTables& tables, const Tensor& projected) {
  const auto kv_heads = [&](int first) {
    return projected.cols(first, spec_.kv_width()).split(1, spec_.kv_heads);
  };
  const auto scatter = [&](const Tensor& heads, const Tensor& cache) {
    context_.launch(aclnn::kScatterRows,
                    cache.reshaped({cache.dims[0] * kNpuPageTokens, cache.dims[2]}),
                    tables.cache_rows, heads.reshaped({projected.dims[0], cache.dims[2]}));
  };
  const Tensor keys = norm_and_clip(kv_heads(spec_.key_offset()), k_norm_);
  rotate(tables, keys);
  scatter(keys, keys_);
  scatter(norm_and_clip(kv_heads(spec_.value_offset()), {}), values_);
}

void AscendAttention::apply(const AttentionTables& tables, const Tensor& projected,
                            const Tensor& out) {
  const int dim = spec_.head_dim;
  const Tensor heads = projected.cols(0, spec_.key_offset()).split(1, spec_.heads);
  const Tensor queries = norm_and_clip(heads.slice(2, 0, dim), q_norm_);
  rotate(tables, queries);

  const Tensor attended = out.split(1, spec_.heads);
  const Tensor padded = stored_dim_ == dim ? attended : context_.scratch_like(queries);
  for (const AttentionTables::Batch& batch : tables.batches) attend(batch, queries, padded);
  if (stored_dim_ != dim) context_.launch(aclnn::kCopy, attended, padded.slice(2, 0, dim));
  if (spec_.output_gate) {
    const Tensor gates = context_.scratch_like(attended);
    context_.launch(aclnn::kSigmoid, heads.slice(2, dim, dim), gates);
    multiply(context_, attended, gates);
  }
}

}  // namespace sluice::ascend
