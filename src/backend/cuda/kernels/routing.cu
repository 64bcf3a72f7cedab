#include <algorithm>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/math.cuh"
#include "backend/cuda/kernels/routing.h"

namespace sluice::cuda {
namespace {

constexpr int kChoiceWarps = 4;
constexpr int kMaxGroupingThreads = 1024;

// A warp per token. Lane l holds experts l, l + 32 and so on, and ends up with the choice of rank
// l.
template <int kPerLane>
__global__ void __launch_bounds__(kChoiceWarps* kWarp)
    choose_kernel(int rows, MoeSpec spec, Rows<float> scores, int splits, Choices choices,
                  unsigned long long* load) {
  await_inputs();
  const int row = static_cast<int>(blockIdx.x) * kChoiceWarps + warp_index();
  const int lane = lane_index();
  if (row >= rows) return;

  float logits[kPerLane] = {};
  float shared_logit = 0;
#pragma unroll(32 / kPerLane)
  for (int split = 0; split < splits; ++split) {
    const float* share = scores[split * rows + row];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] += share[min(i * kWarp + lane, spec.experts - 1)];
    shared_logit += share[scores.cols - 1];
  }
  uint32_t keys[kPerLane];
  bool spoiled = false;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = i * kWarp + lane < spec.experts ? order_key(logits[i]) : 0;
    spoiled = spoiled || magnitude_bits(logits[i]) >= kInfinityBits;
  }
  spoiled = __any_sync(kAllLanes, spoiled) != 0;

  int expert = spec.experts;
  float logit = 0;
  for (int rank = 0; rank < spec.top_k; ++rank) {
    uint32_t own_key = 0;
    int own_expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > own_key) own_expert = i * kWarp + lane;
      own_key = max(own_key, keys[i]);
    }
    const uint32_t best_key = __reduce_max_sync(kAllLanes, own_key);
    const int best = __reduce_min_sync(kAllLanes, own_key == best_key ? own_expert : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarp + lane == best ? 0 : keys[i];
    if (lane == rank) {
      expert = best;
      logit = from_order_key(best_key);
    }
  }

  const float peak = __shfl_sync(kAllLanes, logit, 0);
  const float weight = lane < spec.top_k ? expf(logit - peak) : 0;
  float total = weight;
  if (!spec.renormalize) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) total += keys[i] != 0 ? expf(logits[i] - peak) : 0;
  }
  total = warp_reduce(total, Sum());
  if (lane >= choices.active_experts) return;
  const float share = lane < spec.top_k ? weight / total : sigmoid(shared_logit);
  choices.experts[row * choices.active_experts + lane] = spoiled ? -1 : expert;
  choices.weights[row * choices.active_experts + lane] = spoiled ? NAN : share;
  if (!spoiled && lane < spec.top_k) atomicAdd(&load[expert], 1ULL);
}

template <typename Visit>
__device__ void for_each_entry(const Grouping& grouping, Visit visit) {
  constexpr int kAtOnce = 8;
  for (int first = thread_index(); first < grouping.entry_count;
       first += kAtOnce * block_threads()) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int entry = first + i * block_threads();
      experts[i] = entry < grouping.entry_count ? grouping.expert_of_entry[entry] : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] >= 0) visit(first + i * block_threads(), experts[i]);
    }
  }
}

// The sum over the threads below this one.
__device__ int64_t block_offset(int64_t value) {
  __shared__ int64_t of_warp[kWarp];
  const int64_t within_warp = warp_prefix_sum(value);
  if (lane_index() == kWarp - 1) of_warp[warp_index()] = within_warp;
  __syncthreads();
  const int64_t before =
      warp_reduce(lane_index() < warp_index() ? of_warp[lane_index()] : 0, Sum());
  return before + within_warp - value;
}

// A thread per expert. Every block counts all entries, and then places those of its own experts.
__global__ void __launch_bounds__(kMaxGroupingThreads) group_kernel(Grouping grouping) {
  __shared__ int counters[kMaxGroupingThreads];
  __shared__ bool is_here[kMaxGroupingThreads];
  const int expert = thread_index();
  const auto is_own = [](int index) { return (index & (gridDim.x - 1)) == blockIdx.x; };
  const ExpertView view = grouping.experts[min(expert, grouping.expert_count - 1)];
  counters[expert] = 0;
  is_here[expert] = view.is_here();
  __syncthreads();
  await_inputs();

  for_each_entry(grouping, [&](int, int index) { atomicAdd(&counters[index], 1); });
  __syncthreads();
  const int rows = view.is_here() ? counters[expert] : 0;
  const int groups = ceil_div(rows, grouping.group_rows);
  const int64_t offsets = block_offset(int64_t{groups} << 32 | rows);
  const auto first_entry = static_cast<int>(offsets & INT32_MAX);
  const auto first_group = static_cast<int>(offsets >> 32);
  counters[expert] = first_entry;
  __syncthreads();

  for_each_entry(grouping, [&](int entry, int index) {
    if (is_own(index) && is_here[index]) grouping.entries[atomicAdd(&counters[index], 1)] = entry;
  });
  if (!is_own(expert)) return;
  if (expert == block_threads() - 1) *grouping.group_count = first_group + groups;
  for (int i = 0; i < groups; ++i) {
    const int first = first_entry + i * grouping.group_rows;
    const int count = min(grouping.group_rows, first_entry + rows - first);
    grouping.gate_up_groups[first_group + i] = {view.gate_up, first, count, view.down.int8};
    grouping.down_groups[first_group + i] = {view.down, first, count, false};
  }
}

// A warp per entry. The first columns stay in registers between the two passes.
__global__ void __launch_bounds__(kChoiceWarps* kWarp)
    requantize_kernel(Grouping grouping, Rows<float> raw, EncodedRows out) {
  constexpr int kStride = 4 * kWarp;
  constexpr int kKept = 4;
  await_inputs();
  const int entry = static_cast<int>(blockIdx.x) * kChoiceWarps + warp_index();
  const int expert = entry < grouping.entry_count ? grouping.expert_of_entry[entry] : -1;
  const bool wanted = expert >= 0 && grouping.experts[expert].down.int8;
  const int cols = wanted ? grouping.experts[expert].gate_up.outputs / 2 : 0;
  if (!wanted) return;

  const int first_col = 4 * lane_index();
  uint32_t peak = 0;
  const auto load = [&](int col) {
    const float4 four = col < cols ? load_as<float4>(raw[entry] + col) : make_float4(0, 0, 0, 0);
    peak = max(max(peak, max(magnitude_bits(four.x), magnitude_bits(four.y))),
               max(magnitude_bits(four.z), magnitude_bits(four.w)));
    return four;
  };
  float4 kept[kKept];
  for (int i = 0; i < kKept; ++i) kept[i] = load(first_col + i * kStride);
  for (int col = first_col + kKept * kStride; col < cols; col += kStride) load(col);

  const Quantizer quantizer(__reduce_max_sync(kAllLanes, peak));
  const auto encode = [&](int col, const float4& four) {
    if (col < cols)
      store_as(out.codes[entry] + col, quantizer.codes(four.x, four.y, four.z, four.w));
  };
  for (int i = 0; i < kKept; ++i) encode(first_col + i * kStride, kept[i]);
  for (int col = first_col + kKept * kStride; col < cols; col += kStride) encode(col, load(col));
  if (lane_index() == 0) out.scales[entry] = quantizer.scale;
}

}  // namespace

void choose_experts(const Gpu& gpu, int rows, const MoeSpec& spec, Rows<float> scores, int splits,
                    Choices choices, unsigned long long* load) {
  const Grid grid = {.blocks = dim3(ceil_div(rows, kChoiceWarps)), .threads = kChoiceWarps * kWarp};
  launch(gpu, spec.experts <= 8 * kWarp ? choose_kernel<8> : choose_kernel<32>, grid, rows, spec,
         scores, splits, choices, load);
}

void group_by_expert(const Gpu& gpu, const Grouping& grouping) {
  const bool is_large = grouping.entry_count > 2 * kMaxGroupingThreads;
  const Grid grid = {
      .blocks = dim3(is_large ? 16 : 1),
      .threads = round_up(
          std::clamp(grouping.entry_count, grouping.expert_count, kMaxGroupingThreads), kWarp)};
  launch(gpu, group_kernel, grid, grouping);
}

void requantize(const Gpu& gpu, const Grouping& grouping, Rows<float> raw, const EncodedRows& out) {
  const Grid grid = {.blocks = dim3(ceil_div(grouping.entry_count, kChoiceWarps)),
                     .threads = kChoiceWarps * kWarp};
  launch(gpu, requantize_kernel, grid, grouping, raw, out);
}

}  // namespace sluice::cuda
