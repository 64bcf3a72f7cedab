#include "diagnostics/op_cases.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/hadamard.h"
#include "base/numbers.h"
#include "base/text.h"
#include "checkpoint/gguf/ggml_types.h"
#include "checkpoint/random_tensors.h"
#include "spec/vision_spec.h"

namespace sluice {
namespace {

// One rounding to BF16 moves a value by at most 2^-8 of itself, and a row by under half that.
constexpr double kBf16Rounding = 0x1p-8;
// FP32 sums of some thousand terms, in another order.
constexpr double kFp32Rounding = 2e-5;
// A last-bit difference before a requantisation can move a few codes by one step of peak / 127.
constexpr double kRequantization = 3 * kBf16Rounding;
// Where the values are first rounded to 16 bits, the two sides' quantisation errors are at worst
// independent. They then differ by step / sqrt(6), which is this for a peak of 7 times the RMS.
constexpr double kIndependentRequantization = 7 / (127 * 2.449);
// The taps, the convolved q, k and v, q and k again at unit length, beta, the rule's output, its
// norm, the gate and their product.
constexpr int kChainedDeltaRoundings = 11;
constexpr float kEps = 1e-6F;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// BF16 values, so that a device with 16-bit activations starts from the same ones.
std::vector<float> random_rows(const std::string& name, int rows, int cols, float deviation = 1) {
  return random_weight(name, Role::kVector, rows, cols, DType::kBf16, deviation).read_floats();
}

Weight random_vector(const std::string& name, int size, float mean) {
  return random_weight(name, Role::kVector, 1, size, DType::kF32, 0.3F, mean);
}

// A way to store and compute a matrix.
struct MatrixKind {
  DType format = DType::kBf16;
  Scaling scaling{};
  bool rotated = false;
  std::string_view label = "";
};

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

// Each format of the device, with the scales that checkpoints give it.
std::vector<MatrixKind> matrix_kinds(const DeviceProfile& device) {
  std::vector<MatrixKind> kinds;
  for (const DType format : device.weight_formats) {
    if (format == DType::kFp8 || format == DType::kFp4)
      kinds.push_back({format, {32, ScaleType::kE8m0}});
    if (format == DType::kFp8) kinds.push_back({format, {128, ScaleType::kF32}});
    if (format == DType::kInt4) kinds.push_back({format, {128, ScaleType::kF16}});
    if (format == DType::kInt4)
      kinds.push_back({format, {64, ScaleType::kBf16, Offsets::kZeroPoints}, false, "AWQ"});
    if (format != DType::kFp4 && format != DType::kLut4) kinds.push_back({format});
  }
  // Between them, these have every way of scaling that the kernels tell apart.
  for (const char* name : {"Q2_K", "Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ2_S", "IQ4_XS", "NVFP4"}) {
    const gguf::GgmlType& type = gguf::ggml_type_named(name);
    if (device.takes(type.dtype)) kinds.push_back({type.dtype, type.scaling, false, type.name});
  }
  return kinds;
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

OpResult attention_case(Backend& backend, AttentionSpec spec, int turned_pairs) {
  spec.norm_eps = kEps;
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

enum class MoeResult { kResidual, kLoad, kLoadOfPlainRows };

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

class CaseList {
 public:
  explicit CaseList(const DeviceProfile& device)
      : formats_(matrix_kinds(device)),
        rotates_(device.rotates_inputs),
        mixes_gate_and_up_(device.mixes_gate_and_up),
        mixes_experts_(device.mixes_experts),
        chains_operators_(device.chains_operators),
        half_(device.half_dtype()),
        activation_limit_(device.activation_bytes == 4 ? kFp32Rounding : kBf16Rounding) {}

  std::vector<OpCase> all() {
    add_row_ops();
    add_matrix_ops();
    if (rotates_) add_rotated_ops();
    add_mixers();
    add_sampling();
    return cases_;
  }

 private:
  template <typename Case, typename... Args>
  void add(const std::string& name, double limit, Case run, Args... args) {
    cases_.push_back({name, limit, [=](Backend backend) { return run(backend, args...); }});
  }

  void add_row_ops() {
    add("norm", activation_limit_, norm_case, BufferKind::kMatrixInput, 67, false);
    add("norm of the output rows", activation_limit_, norm_case, BufferKind::kHeadInput, 2048,
        false);
    add("layer norm", activation_limit_, norm_case, BufferKind::kMatrixInput, 67, true);
    add("gelu", activation_limit_, gelu_case, Gelu::kExact);
    add("gelu by tanh", activation_limit_, gelu_case, Gelu::kTanh);
    add("carry", activation_limit_, gather_norm_case);
    add("swiglu", activation_limit_, swiglu_case);
  }

  void add_linear(const std::string& name, const std::vector<MatrixKind>& formats, int outputs,
                  int cols, bool adds) {
    add(name, activation_limit_, linear_case, formats, outputs, cols, adds, half_);
  }

  void add_moe(const std::string& name, double limit, const MoeSpec& spec, int hidden,
               const std::vector<MatrixKind>& formats) {
    add("dispatch_ffn_combine" + name, limit, moe_case, spec, hidden, formats, MoeResult::kResidual,
        half_);
  }

  double requantization_limit() const {
    return chains_operators_ ? kIndependentRequantization : kRequantization;
  }

  void add_matrix_ops() {
    const MoeSpec awkward = {.experts = 19, .top_k = 3, .width = 37, .shared_width = 75};
    const MoeSpec plain = {.experts = 4, .top_k = 4, .width = 128, .renormalize = false};
    for (const MatrixKind format : formats_) {
      const int group = format.scaling.group;
      const std::string name =
          concat(dtype_name(format.format), group > 0 ? concat(" in groups of ", group) : "",
                 format.label.empty() ? "" : ", as in ", format.label);
      const bool requantizes = format.format == DType::kInt8 || takes_int8_blocks(format.format);
      const double moe_limit = requantizes ? requantization_limit() : 2 * kBf16Rounding;
      add("embed " + name, kFp32Rounding, embed_case, format, 67);
      add_linear("linear " + name, {format}, 71, 1103, false);
      add_linear("add_linear " + name, {format}, 256, 128, true);
      add_moe(" " + name, moe_limit, awkward, 69, {format});
      if (group == 0) add_moe(" " + name + ", no shared expert", moe_limit, plain, 128, {format});
    }
    const MatrixKind int8 = {DType::kInt8};
    const MatrixKind bf16 = {DType::kBf16};
    const std::vector mixed = {int8, bf16};
    const std::vector paired = {int8, int8, int8, bf16, bf16, bf16};
    add_linear("linear, mixed formats", formats_, 21, 45, false);
    if (mixes_gate_and_up_) add_moe(", mixed formats", requantization_limit(), awkward, 69, mixed);
    if (mixes_experts_) add_moe(", gate and up alike", requantization_limit(), awkward, 69, paired);
    // A vendor's top-k promises no order for ties, and cannot leave a row out.
    add("route", 0, moe_case, MoeSpec{.experts = 67, .top_k = 5, .width = 3}, 45,
        std::vector{MatrixKind{half_}},
        chains_operators_ ? MoeResult::kLoadOfPlainRows : MoeResult::kLoad, half_);
  }

  // Beside matrices that are not rotated, and in blocks of each size.
  void add_rotated_ops() {
    const MatrixKind int8 = {.format = DType::kInt8, .rotated = true};
    const MatrixKind w4a8 = {.format = DType::kW4a8, .rotated = true};
    add("embed, rotated", kFp32Rounding, embed_case, int8, 96);
    add_linear("linear, rotated", {int8, MatrixKind(), w4a8, MatrixKind{DType::kInt8}}, 21, 256,
               false);
    add_moe(", rotated", kRequantization,
            {.experts = 5, .top_k = 2, .width = 64, .shared_width = 96}, 128, {int8, w4a8});
  }

  void add_mixers() {
    const auto add_attention = [&](const std::string& name, int heads, int kv_heads, int dim,
                                   int turned_pairs, QkNorm norm) {
      AttentionSpec spec;
      spec.heads = heads;
      spec.kv_heads = kv_heads;
      spec.head_dim = dim;
      spec.qk_norm = norm;
      spec.output_gate = norm == QkNorm::kPerHead;
      spec.clip = norm == QkNorm::kWholeProjection ? 1.25F : 0;
      spec.rope_scale = norm == QkNorm::kNone ? 1.125F : 1;
      // Queries, probabilities and the output may each be rounded to BF16.
      add("attention, " + name, 3 * kBf16Rounding, attention_case, spec, turned_pairs);
    };
    add_attention("gated, heads of 256", 8, 1, 256, 32, QkNorm::kPerHead);
    add_attention("gated, heads of 37", 6, 2, 37, 5, QkNorm::kPerHead);
    add_attention("clipped, heads of 128", 2, 2, 128, 64, QkNorm::kWholeProjection);
    add_attention("plain, heads of 64", 9, 3, 64, 32, QkNorm::kNone);
    add("attention, not causal", 3 * kBf16Rounding, full_attention_case);

    const double limit =
        chains_operators_ ? kChainedDeltaRoundings * kBf16Rounding / 2 : 2 * activation_limit_;
    add("gated_delta, heads of 128 x 128", limit, delta_case, DeltaSpec{2, 4, 128, 128, 4, kEps});
    add("gated_delta, heads of 21 x 35", limit, delta_case, DeltaSpec{3, 9, 21, 35, 3, kEps});
  }

  void add_sampling() {
    const auto add_sample = [&](const std::string& name, float temperature, int top_k, float top_p,
                                float min_p, bool penalised = false, bool steered = false,
                                int top_logprobs = kNoLogprobs) {
      SamplingMetadata request;
      request.temperature = temperature;
      request.top_k = top_k;
      request.top_p = top_p;
      request.min_p = min_p;
      if (penalised) {
        request.repetition_penalty = 1.01F;
        request.presence_penalty = -0.25F;
        request.frequency_penalty = 0.125F;
      }
      const double limit = top_logprobs == kNoLogprobs ? 0 : kFp32Rounding;
      add("sample, " + name, limit, sample_case, request, steered, top_logprobs);
    };
    add_sample("greedy", 0, 0, 1, 0);
    add_sample("greedy with penalties", 0, 0, 1, 0, true);
    add_sample("temperature", 1.3F, 0, 1, 0);
    add_sample("top-k", 0.7F, 20, 1, 0);
    add_sample("top-p", 0.9F, 0, 0.6F, 0);
    add_sample("min-p", 1, 0, 1, 0.2F);
    add_sample("greedy with biases and a mask", 0, 0, 1, 0, false, true);
    add_sample("temperature with biases and a mask", 1.3F, 0, 1, 0, false, true);
    add_sample("all together", 0.6F, 700, 0.83F, 0.1F, true, true);
    add_sample("with its logprob", 1.3F, 0, 1, 0, false, false, 0);
    add_sample("all together with logprobs", 0.6F, 700, 0.83F, 0.1F, true, true, kMaxLogprobs);
  }

  std::vector<MatrixKind> formats_;
  bool rotates_;
  bool mixes_gate_and_up_;
  bool mixes_experts_;
  bool chains_operators_;
  DType half_;
  double activation_limit_;
  std::vector<OpCase> cases_;
};

}  // namespace

std::vector<OpCase> op_cases(const DeviceProfile& device) { return CaseList(device).all(); }

double worst_row_error(const OpResult& actual, const OpResult& expected) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (actual.values.size() != expected.values.size()) return kWrong;
  double worst = 0;
  for (size_t first = 0; first < expected.values.size(); first += expected.cols) {
    double distance = 0;
    double actual_size = 0;
    double expected_size = 0;
    for (size_t i = first; i < first + expected.cols; ++i) {
      distance = std::hypot(distance, double{actual.values[i]} - expected.values[i]);
      actual_size += std::abs(actual.values[i]);
      expected_size = std::hypot(expected_size, double{expected.values[i]});
    }
    if (std::isfinite(actual_size) != std::isfinite(expected_size)) return kWrong;
    if (std::isfinite(expected_size) && distance > 0)
      worst = std::max(worst, distance / expected_size);
  }
  return worst;
}

}  // namespace sluice
