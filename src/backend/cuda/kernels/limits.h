#pragma once

namespace sluice::cuda {

inline constexpr int kMaxCudaRanks = 16;

}  // namespace sluice::cuda
