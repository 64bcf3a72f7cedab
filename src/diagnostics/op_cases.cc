#include "diagnostics/op_cases.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "checkpoint/gguf/ggml_types.h"
#include "diagnostics/op_calls.h"

namespace sluice {
namespace {

// One rounding to BF16 moves a value by at most 2^-8 of itself, and a row by under half that.
constexpr double kBf16Rounding = 0x1p-8;
// A last-bit difference before a requantisation can move a few codes by one step of peak / 127.
constexpr double kRequantization = 3 * kBf16Rounding;
// Where the values are first rounded to 16 bits, the two sides' quantisation errors are at worst
// independent. They then differ by step / sqrt(6), which is this for a peak of 7 times the RMS.
constexpr double kIndependentRequantization = 7 / (127 * 2.449);
// The taps, the convolved q, k and v, q and k again at unit length, beta, the rule's output, its
// norm, the gate and their product.
constexpr int kChainedDeltaRoundings = 11;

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

class CaseList {
 public:
  explicit CaseList(const DeviceProfile& device)
      : formats_(matrix_kinds(device)),
        optional_ops_(device.optional_ops),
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
    if (!optional_ops_.contains(kHyperConnectionOp)) return;
    add("hyper-connections", kFp32Rounding, hyper_connection_case, false);
    add("hyper-connections after a projection", kFp32Rounding, hyper_connection_case, true);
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
                                   int turned_pairs, QkNorm norm, IndexerSpec indexer = {}) {
      AttentionSpec spec;
      spec.indexer = indexer;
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
    if (optional_ops_.contains(kIndexerOp)) {
      add_attention("sparse, heads of 256", 12, 1, 256, 32, QkNorm::kPerHead, {4, 128, 64, 4});
      add_attention("sparse, heads of 37", 6, 2, 37, 5, QkNorm::kPerHead, {5, 13, 6, 2});
      // With one head, half of the scores are zero.
      add_attention("sparse, with ties", 2, 1, 32, 4, QkNorm::kPerHead, {1, 16, 128, 16});
    }

    const double limit =
        chains_operators_ ? kChainedDeltaRoundings * kBf16Rounding / 2 : 2 * activation_limit_;
    add("gated_delta, heads of 128 x 128", limit, delta_case,
        DeltaSpec{2, 4, 128, 128, 4, kOpCaseEps});
    add("gated_delta, heads of 21 x 35", limit, delta_case, DeltaSpec{3, 9, 21, 35, 3, kOpCaseEps});
    if (optional_ops_.contains(kSigmoidGateOp))
      add("gated_delta, sigmoid gate", limit, delta_case,
          DeltaSpec{1, 3, 21, 35, 3, kOpCaseEps, true});
    if (optional_ops_.contains(kPleOp)) add("ple", kFp32Rounding, ple_case);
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
  std::set<std::string_view> optional_ops_;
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
