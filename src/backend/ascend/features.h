#pragma once

// What an NPU and its CANN may or may not do. `Device::features` holds those that passed a trial.

namespace sluice::ascend::feature {

inline constexpr const char* kMoeKernel = "sluice's fused MoE kernel";
inline constexpr const char* kDeltaKernels = "sluice's DeltaNet kernels";
inline constexpr const char* kRecurrentRule = "RecurrentGatedDeltaRule with an f32 state";
inline constexpr const char* kChunkedRule = "ChunkGatedDeltaRule with an f32 state";
inline constexpr const char* kAttentionV4 = "FusedInferAttentionScoreV4";
inline constexpr const char* kAttentionV5 = "FusedInferAttentionScoreV5";
inline constexpr const char* kGraphs = "graphs";

}  // namespace sluice::ascend::feature
