#include "diagnostics/op_calls.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/hadamard.h"
#include "base/numbers.h"
#include "base/text.h"
#include "checkpoint/random_tensors.h"
#include "spec/vision_spec.h"

namespace sluice {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// BF16 values, so that a device with 16-bit activations starts from the same ones.
std::vector<float> random_rows(const std::string& name, int rows, int cols, float deviation = 1) {
  return random_weight(name, Role::kVector, rows, cols, DType::kBf16, deviation).read_floats();
}

Weight random_vector(const std::string& name, int size, float mean) {
  return random_weight(name, Role::kVector, 1, size, DType::kF32, 0.3F, mean);
}

// Those for INT8 rows are converted from floats, which gives each row scales of its own.
Weight random_matrix(const std::string& name, int rows, int cols, MatrixKind kind) {
  const float deviation = 1 / std::sqrt(static_cast<float>(cols));
  const bool converted = takes_int8_rows(kind.format);
  Weight weight =
      is_quantized(kind.format) && !converted
          ? random_codes(name, Role::kDenseFfn, rows, cols, kind.format, kind.scaling, deviation)
          : random_weight(name, Role::kDenseFfn, rows, cols, converted ? DType::kF32 : kind.format,
                          deviation);
  weight.format = kind.format;
  weight.rotation = kind.rotated ? rotation_block(cols) : 0;
  return weight;
}

Owned<Buffer> filled(Backend& backend, BufferKind kind, int cols,
                     const std::vector<float>& values) {
  Owned<Buffer> buffer = backend.ops->make_buffer(kind, cols);
  buffer->write(cols, values);
  return buffer;
}

void append_rows(const Buffer& buffer, int rows, OpResult& result) {
  const size_t count = static_cast<size_t>(rows) * result.cols;
  result.values.resize(result.values.size() + count);
  buffer.read(0, std::span(result.values).last(count));
}

OpResult rows_of(const Buffer& buffer, int rows, int cols) {
  OpResult result = {.cols = cols, .values = {}};
  append_rows(buffer, rows, result);
  return result;
}

// A sequence's part in a step.
struct Piece {
  int first_position = 0;
  int rows = 0;
  std::vector<int32_t> pages;
  int read_slot = 0;
  std::vector<StateWrite> writes;
};

// Every ninth row wants logits, and rotary positions fall behind those in the cache.
void run_step(Backend& backend, const std::vector<Piece>& pieces, Ops::Forward ops,
              int stored_keys = 0) {
  Step step;
  step.stored_keys = stored_keys;
  for (const Piece& piece : pieces) {
    step.add_sequence(std::vector<Token>(piece.rows), piece.first_position, piece.pages,
                      piece.read_slot, piece.writes);
  }
  for (int row = 0; row < step.rows(); ++row) {
    if (row % 9 == 0) step.output_rows.push_back(row);
    step.tokens[row] = row * 37 % 101;
    const int position = step.positions[row];
    step.rotary_positions[row] = {position * 3 / 4, position / 7, position % 7};
    step.hidden_rows.push_back(row * 7 % 20);
  }
  backend.ops->run(step, nullptr, ops);
}

void run_rows(Backend& backend, int rows, Ops::Forward ops) {
  run_step(backend, {{0, rows, {0, 1, 2, 3}, 0, {{rows - 1, 0}}}}, ops);
}

void copy_through_host(CacheStore& cache, CacheKind kind, int from, int via, int to) {
  std::vector<std::byte> bytes(cache.entry_bytes(kind));
  cache.copy(kind, from, via);
  cache.copy_to_host(kind, via, bytes);
  cache.copy_from_host(kind, bytes, to);
}

// Ragged steps on scattered pages. A poisoned sequence leaves its page and slot to a new one, and
// others save their state on the way, from which more go on, the last on copies.
OpResult run_mixer(Backend& backend, int in_cols, int out_cols,
                   FunctionRef<void(const ForwardBatch&, Buffer&, Buffer&)> mix) {
  const std::vector<int32_t> first = {9, 2, 14, 5};
  const std::vector<int32_t> second = {0, 11, 3};
  const std::vector<int32_t> third = {7, 1, 4};
  const std::vector<std::vector<Piece>> steps = {
      {{0, 5, {7}, 4, {{4, 4}}},
       {0, 70, first, 1, {{63, 5}, {69, 1}}},
       {0, 1, second, 2, {{0, 2}}}},
      {{1, 2, second, 2, {{2, 2}}}, {70, 1, first, 1, {{70, 1}}}, {0, 1, {7}, 4, {{0, 4}}}},
      {{71, 131, first, 1, {{201, 0}}}, {0, 3, {12}, 3, {{2, 3}}}, {3, 61, second, 2, {{63, 2}}}},
      {{64, 1, second, 2, {{64, 2}}}, {202, 1, first, 0, {{202, 0}}}, {1, 1, {7}, 4, {{1, 4}}}},
      {{203, 1, first, 0, {{203, 0}}}, {2, 130, third, 4, {{2, 3}, {131, 4}}}},
      {{132, 3, third, 4, {{132, 1}, {134, 4}}}},
      {{133, 1, third, 1, {{133, 1}}}},
      {{3, 2, {6}, 2, {{4, 3}}}, {64, 3, {9, 8}, 5, {{66, 1}}}}};
  const auto projected = backend.ops->make_buffer(BufferKind::kProjection, in_cols);
  const auto out = backend.ops->make_buffer(BufferKind::kMatrixInput, out_cols);
  OpResult result = {.cols = out_cols, .values = {}};
  for (const std::vector<Piece>& pieces : steps) {
    int rows = 0;
    for (const Piece& piece : pieces) rows += piece.rows;
    std::vector<float> inputs = random_rows(concat("x", result.values.size()), rows, in_cols);
    if (result.values.empty()) std::fill_n(inputs.begin(), 5 * in_cols, kNaN);
    projected->write(in_cols, inputs);
    if (&pieces == &steps.back()) {
      copy_through_host(*backend.cache, CacheKind::kPage, third[0], 10, 6);
      copy_through_host(*backend.cache, CacheKind::kStateSlot, 3, 0, 2);
    }
    run_step(backend, pieces, [&](const ForwardBatch& batch) { mix(batch, *projected, *out); });
    append_rows(*out, rows, result);
  }
  return result;
}

}  // namespace

OpResult embed_case(Backend& backend, MatrixKind format, int cols) {
  Weight rows = random_matrix("table", 101, cols, format);
  rows.role = Role::kEmbedding;
  const auto table = backend.ops->load_linear(std::array{rows});
  const auto residual = backend.ops->make_buffer(BufferKind::kResidual, cols);
  run_rows(backend, 101, [&](const ForwardBatch& batch) {
    backend.ops->embed(batch, *table, {0, 101}, 1.5F, *residual);
  });
  return rows_of(*residual, 101, cols);
}

OpResult norm_case(Backend& backend, BufferKind kind, int cols, bool has_bias) {
  Weight weight = random_vector("norm", cols, 1);
  if (has_bias) weight.bias = std::make_shared<Weight>(random_vector("bias", cols, 0));
  const auto norm = backend.ops->load_norm(weight, 0.01F);
  const auto residual = filled(backend, BufferKind::kResidual, cols, random_rows("x", 20, cols));
  residual->overwrite(8, random_rows("other", 3, cols));
  const auto out = backend.ops->make_buffer(kind, cols);
  run_rows(backend, 20,
           [&](const ForwardBatch& batch) { backend.ops->norm(batch, *norm, *residual, *out); });
  return rows_of(*out, has_row_per_output(kind) ? 3 : 20, cols);
}

OpResult gather_norm_case(Backend& backend) {
  constexpr int kCols = 333;
  const auto norm = backend.ops->load_norm(random_vector("norm", kCols, 1), 0.01F);
  const auto from = filled(backend, BufferKind::kResidual, kCols, random_rows("x", 20, kCols));
  const auto to = backend.ops->make_buffer(BufferKind::kResidual, kCols);
  run_rows(backend, 5,
           [&](const ForwardBatch& batch) { backend.ops->gather_norm(batch, *norm, *from, *to); });
  return rows_of(*to, 5, kCols);
}

OpResult gelu_case(Backend& backend, Gelu form) {
  const auto projected = filled(backend, BufferKind::kProjection, 83, random_rows("x", 9, 83, 2));
  const auto out = backend.ops->make_buffer(BufferKind::kMatrixInput, 83);
  run_rows(backend, 9,
           [&](const ForwardBatch& batch) { backend.ops->gelu(batch, form, *projected, *out); });
  return rows_of(*out, 9, 83);
}

OpResult swiglu_case(Backend& backend) {
  const auto projected =
      filled(backend, BufferKind::kProjection, 2 * 83, random_rows("x", 9, 2 * 83, 60));
  const auto out = backend.ops->make_buffer(BufferKind::kMatrixInput, 83);
  run_rows(backend, 9,
           [&](const ForwardBatch& batch) { backend.ops->swiglu(batch, *projected, *out); });
  return rows_of(*out, 9, 83);
}

// One part for each format, the first with a bias; for every tile height and for several blocks.
OpResult linear_case(Backend& backend, const std::vector<MatrixKind>& formats, int outputs,
                     int cols, bool adds, DType half) {
  std::vector<Weight> parts;
  parts.reserve(formats.size());
  for (const MatrixKind format : formats)
    parts.push_back(random_matrix(concat("part", parts.size()), outputs, cols, format));
  parts[0].bias = std::make_shared<Weight>(random_vector("bias", outputs, 0));
  const auto linear = backend.ops->load_linear(parts);

  OpResult result = {.cols = outputs * static_cast<int>(parts.size()), .values = {}};
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 13, 23, 197}) {
    std::vector<float> inputs = random_rows(concat("x", rows), rows, cols);
    if (rows == 7) {
      std::fill_n(inputs.begin(), cols, 0);
      inputs[cols] = half == DType::kF16 ? 0x1p12F : 0x1p17F;
      inputs.back() = kNaN;
    }
    const auto in = filled(backend, BufferKind::kMatrixInput, cols, inputs);
    const auto out = filled(backend, adds ? BufferKind::kResidual : BufferKind::kProjection,
                            result.cols, random_rows("y", rows, result.cols, 0.1F));
    run_rows(backend, rows, [&](const ForwardBatch& batch) {
      adds ? backend.ops->add_linear(batch, *linear, *in, {*out, 0.5F})
           : backend.ops->linear(batch, *linear, *in, 0.5F, *out);
    });
    append_rows(*out, rows, result);
  }
  return result;
}

OpResult attention_case(Backend& backend, AttentionSpec spec, int turned_pairs) {
  spec.norm_eps = kOpCaseEps;
  spec.score_scale = 1 / std::sqrt(static_cast<float>(spec.head_dim));
  for (int j = 0; j < turned_pairs; ++j) {
    spec.rope_frequencies.push_back(
        std::pow(1e-4F, static_cast<float>(j) / static_cast<float>(turned_pairs)));
    if (spec.output_gate) spec.rope_axes.push_back(j % 3);
  }
  AttentionWeights weights;
  if (spec.qk_norm != QkNorm::kNone) {
    const bool per_head = spec.qk_norm == QkNorm::kPerHead;
    weights.q_norm = random_vector("q_norm", per_head ? spec.head_dim : spec.output_width(), 1);
    weights.k_norm = random_vector("k_norm", per_head ? spec.head_dim : spec.kv_width(), 1);
  }
  if (spec.indexer.heads > 0) {
    weights.index_q_norm = random_vector("index_q_norm", spec.indexer.head_dim, 1);
    weights.index_k_norm = random_vector("index_k_norm", spec.indexer.head_dim, 1);
  }
  const auto layer = backend.ops->load_attention(spec, weights, *backend.cache);
  return run_mixer(backend, spec.projected_width(), spec.output_width(),
                   [&](const ForwardBatch& batch, Buffer& in, Buffer& out) {
                     backend.ops->attention(batch, *layer, in, false, out);
                   });
}

// As a vision tower does it: all keys are stored, and then any of the rows see them all.
OpResult full_attention_case(Backend& backend) {
  constexpr int kKeys = 150;
  const AttentionSpec spec = VisionSpec{.hidden_size = 144, .heads = 2}.attention();
  const auto layer = backend.ops->load_attention(spec, {}, *backend.cache);
  const auto projected = backend.ops->make_buffer(BufferKind::kProjection, spec.projected_width());
  const auto out = backend.ops->make_buffer(BufferKind::kMatrixInput, spec.output_width());
  const auto attend = [&](int first, int rows, int stored_keys) {
    projected->write(spec.projected_width(),
                     random_rows(concat("x", rows), rows, spec.projected_width()));
    const auto op = [&](const ForwardBatch& batch) {
      backend.ops->attention(batch, *layer, *projected, false, *out);
    };
    run_step(backend, {{first, rows, {5, 0, 3}, 0, {}}}, op, stored_keys);
  };
  attend(0, kKeys, 0);
  OpResult result = {.cols = spec.output_width(), .values = {}};
  for (const auto& [first, rows] : {std::pair(0, 70), std::pair(70, 1), std::pair(71, 79)}) {
    attend(first, rows, kKeys);
    append_rows(*out, rows, result);
  }
  return result;
}

OpResult delta_case(Backend& backend, const DeltaSpec& spec) {
  DeltaWeights weights;
  weights.conv = random_matrix("conv", spec.conv_channels(), spec.conv_width, {DType::kF32});
  weights.a_log = random_weight("a_log", Role::kVector, 1, spec.value_heads, DType::kF32, 1.5F, -1);
  weights.dt_bias = random_vector("dt_bias", spec.value_heads, -2);
  weights.norm = random_vector("norm", spec.value_dim, 1);
  const auto layer = backend.ops->load_gated_delta(spec, weights, *backend.cache);
  return run_mixer(backend, spec.projected_width(), spec.output_width(),
                   [&](const ForwardBatch& batch, Buffer& in, Buffer& out) {
                     backend.ops->gated_delta(batch, *layer, in, out);
                   });
}

// Matrices take the formats in turn. Unless the rows are plain, one is not finite, and one is zero,
// which ties every expert.
OpResult moe_case(Backend& backend, const MoeSpec& spec, int hidden,
                  const std::vector<MatrixKind>& formats, MoeResult wanted, DType half) {
  size_t made = 0;
  const auto next_matrix = [&](int rows, int cols) {
    ++made;
    return random_matrix(concat("expert", made), rows, cols, formats[made % formats.size()]);
  };
  const auto next_ffn = [&](int width) {
    return FfnWeights{next_matrix(width, hidden), next_matrix(width, hidden),
                      next_matrix(hidden, width)};
  };
  MoeWeights weights;
  weights.router = random_matrix("router", spec.experts, hidden, {half});
  for (int expert = 0; expert < spec.experts; ++expert)
    weights.experts.push_back(next_ffn(spec.width));
  if (spec.shared_width > 0) {
    weights.shared = next_ffn(spec.shared_width);
    weights.shared_gate = random_matrix("shared_gate", 1, hidden, {half});
  }
  const auto router = backend.ops->load_router(spec, weights);
  const auto experts = backend.experts->load(spec, weights, Placement::contiguous(spec.experts, 1));
  const auto routing = backend.ops->make_routing(spec);

  OpResult result = {.cols = hidden, .values = {}};
  for (const int rows : {1, 6, 230}) {
    std::vector<float> inputs = random_rows(concat("x", rows), rows, hidden);
    if (rows == 6 && wanted != MoeResult::kLoadOfPlainRows) {
      std::fill_n(inputs.begin(), hidden, 0);
      inputs[hidden] = kNaN;
    }
    const auto in = filled(backend, BufferKind::kMatrixInput, hidden, inputs);
    const auto residual =
        filled(backend, BufferKind::kResidual, hidden, random_rows("y", rows, hidden, 0.01F));
    run_rows(backend, rows, [&](const ForwardBatch& batch) {
      backend.ops->route(batch, *router, *in, *routing);
      backend.experts->dispatch_ffn_combine(batch, *experts, {*in, *routing}, {*residual, 0.5F});
    });
    append_rows(*residual, rows, result);
  }
  if (wanted == MoeResult::kResidual) return result;
  const std::vector<int64_t> load = router->expert_load();
  return {.cols = 1, .values = {load.begin(), load.end()}};
}

// The logits take only 256 values, so ties abound. The last row is poisoned.
OpResult sample_case(Backend& backend, SamplingMetadata request, bool steered, int top_logprobs) {
  constexpr int kVocabulary = 1237;
  constexpr int kRows = kOpCaseLimits.max_outputs;
  std::vector<Token> history;
  history.reserve(900);
  for (uint64_t i = 0; i < 900; ++i)
    history.push_back(static_cast<Token>(mix_bits(i) % kVocabulary));
  request.history = history;
  request.prompt_length = 300;
  std::vector<TokenBias> biases;
  std::vector<uint32_t> allowed;
  for (Token token = 0; steered && token < kVocabulary; token += 32) {
    biases.push_back({token + 7, static_cast<float>(token % 5) * 2 - 3});
    allowed.push_back(static_cast<uint32_t>(mix_bits(token) & mix_bits(token + 1)));
  }
  request.biases = biases;
  request.allowed = allowed;
  Step step;
  for (int row = 0; row < kRows; ++row) {
    request.draw = static_cast<float>(row % (kRows - 1)) * 0.0331F;
    LogitsRequest& wanted = step.add_logits_request(request);
    if (row % 5 != 0) wanted.top_logprobs = top_logprobs;
    if (steered && row % 7 == 1) wanted.forced_token = row;
    if (!steered || row % 3 != 0) continue;
    wanted.stop_tokens = {step.token_lists.size(), kVocabulary / 2};
    for (Token token = 1; token < kVocabulary; token += 2) step.token_lists.push_back(token);
    wanted.stop_replacement = 4;
  }

  std::vector<float> values = random_rows("logits", kRows, kVocabulary, 3);
  values.back() = kNaN;
  const auto logits = filled(backend, BufferKind::kLogits, kVocabulary, values);
  backend.sampler->reserve(kVocabulary, kRows);
  backend.sampler->submit(*logits, step);
  const Samples samples = backend.sampler->collect();
  OpResult result = {.cols = 1, .values = {samples.tokens.begin(), samples.tokens.end()}};
  for (const TokenLogprob& entry : samples.logprobs)
    result.values.insert(result.values.end(), {static_cast<float>(entry.token), entry.logprob});
  return result;
}

// Two blocks, of which the second is the last. With `projects`, they start as the MTP head does.
OpResult hyper_connection_case(Backend& backend, bool projects) {
  constexpr HyperConnectionSpec kSpec = {
      .streams = 3, .hidden_size = 67, .rank = 21, .norm_eps = kOpCaseEps};
  constexpr int kRows = 230;
  const int size = kSpec.hidden_size;
  const int width = kSpec.width();
  StreamOps& ops = *backend.streams;
  InputWeights weights = {random_vector("norm", width, 1),
                          random_matrix("down", kSpec.rank, width, {DType::kF32}),
                          random_matrix("up", width, kSpec.rank, {DType::kF32}),
                          random_matrix("inject", kSpec.streams, width, {DType::kF32})};
  const auto first = ops.load_hyper_connection(kSpec, weights);
  weights.inject = {};
  const auto last = ops.load_hyper_connection(kSpec, weights);
  const auto linear =
      backend.ops->load_linear(std::array{random_matrix("fc", size, size, {DType::kF32})});
  const auto earlier =
      filled(backend, BufferKind::kResidual, width, random_rows("h", kRows, width));
  const auto branch = filled(backend, BufferKind::kResidual, size, random_rows("x", kRows, size));
  const auto values = backend.ops->make_buffer(BufferKind::kResidual, width);
  const auto injection = backend.ops->make_buffer(BufferKind::kResidual, kSpec.streams);
  const auto mixed = backend.ops->make_buffer(BufferKind::kResidual, size);
  const auto out = backend.ops->make_buffer(BufferKind::kHeadInput, size);
  const Streams streams = {*values, *injection};
  run_rows(backend, kRows, [&](const ForwardBatch& batch) {
    projects ? ops.project(batch, *linear, *earlier, streams)
             : ops.expand(batch, kSpec.streams, *branch, streams);
    ops.combine(batch, *branch, streams);
    ops.mix(batch, *first, streams, *branch);
    ops.combine(batch, *branch, streams);
    ops.mix(batch, *last, streams, *mixed);
    ops.copy_input(batch, *mixed, 0, *out);
  });
  OpResult result = rows_of(*mixed, kRows, size);
  append_rows(*out, ceil_div(kRows, 9), result);
  return result;
}

OpResult ple_case(Backend& backend) {
  constexpr HyperConnectionSpec kStreams = {
      .streams = 3, .hidden_size = 37, .norm_eps = kOpCaseEps};
  constexpr PleSpec kSpec = {.ngram_size = 3, .conv_width = 4};
  const int width = kStreams.width();
  PleWeights weights;
  weights.key_norm = random_vector("key_norm", width, 1);
  weights.query_norm = random_vector("query_norm", width, 1);
  weights.conv_norm = random_vector("conv_norm", width, 1);
  weights.conv = random_matrix("conv", width, kSpec.conv_width, {DType::kF32});
  const auto layer = backend.streams->load_ple(kStreams, kSpec, weights, *backend.cache);
  const auto injection = backend.ops->make_buffer(BufferKind::kResidual, kStreams.streams);
  return run_mixer(backend, width + kStreams.hidden_size, width,
                   [&](const ForwardBatch& batch, Buffer& in, Buffer& out) {
                     out.write(width, random_rows("streams", batch.rows, width));
                     backend.streams->ple(batch, *layer, in, {out, *injection});
                   });
}

}  // namespace sluice
