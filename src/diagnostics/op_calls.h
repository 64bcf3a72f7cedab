#pragma once

// The calls behind the op cases. Each makes seeded inputs, and returns what a back end gives.

#include "diagnostics/op_cases.h"

namespace sluice {

inline constexpr float kOpCaseEps = 1e-6F;

// A way to store and compute a matrix.
struct MatrixKind {
  DType format = DType::kBf16;
  Scaling scaling{};
  bool rotated = false;
  std::string_view label = "";
};

enum class MoeResult { kResidual, kLoad, kLoadOfPlainRows };

OpResult embed_case(Backend& backend, MatrixKind format, int cols);
OpResult norm_case(Backend& backend, BufferKind kind, int cols, bool has_bias);
OpResult gather_norm_case(Backend& backend);
OpResult gelu_case(Backend& backend, Gelu form);
OpResult swiglu_case(Backend& backend);
OpResult linear_case(Backend& backend, const std::vector<MatrixKind>& formats, int outputs,
                     int cols, bool adds, DType half);
OpResult attention_case(Backend& backend, AttentionSpec spec, int turned_pairs);
OpResult full_attention_case(Backend& backend);
OpResult delta_case(Backend& backend, const DeltaSpec& spec);
OpResult moe_case(Backend& backend, const MoeSpec& spec, int hidden,
                  const std::vector<MatrixKind>& formats, MoeResult wanted, DType half);
OpResult sample_case(Backend& backend, SamplingMetadata request, bool steered, int top_logprobs);
OpResult hyper_connection_case(Backend& backend, bool projects);
OpResult ple_case(Backend& backend);

}  // namespace sluice
