// Attention over pages, with a running softmax. The queries of a block are (token, head)
// pairs of one sequence and one KV head, 64 for each warpgroup, so decoding reads a page only once.

#include <algorithm>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace sluice::cuda {
namespace {

static_assert(kPageTokens == kTileRows && 2 * kPageTokens == kLineBytes);

constexpr int kMaxWarpgroups = 2;
constexpr int kMaxBuffers = 5;
constexpr int kBarrierBytes = 2 * kMaxBuffers * 8;

// A block's work: some queries of a sequence, from its `first_item` on, over one split.
struct QueryTile {
  SequenceInfo sequence;
  int first_item;
  int split;
};

// Tiles are numbered with no table, so that a launch depends only on the step's counts. Some are
// empty.
constexpr int tile_count(const StepView& step, int group, int tile_queries) {
  return ceil_div(step.max_split_rows * group, tile_queries) + step.max_splits - 1;
}

__device__ QueryTile find_tile(const StepView& step, int group, int tile_queries, int tile) {
  const auto first_tile_of = [&](const SequenceInfo& sequence) {
    return sequence.first_split_row * group / tile_queries + sequence.first_split;
  };
  int started = 0;
  for (int first = 0; first < step.sequences; first += block_threads()) {
    const int index = first + thread_index();
    const bool has_started =
        index < step.sequences && first_tile_of(step.sequence_info[index]) <= tile;
    started += __syncthreads_count(has_started ? 1 : 0);
  }
  const SequenceInfo sequence = step.sequence_info[started - 1];
  const int own_tile = tile - first_tile_of(sequence);
  return {sequence, own_tile / sequence.splits * tile_queries, own_tile % sequence.splits};
}

// Brings the keys and then the values of each page through a ring in shared memory. The first warp
// fetches between its own products: a warp set aside for it would cost the others their registers.
class PagePipeline {
 public:
  __device__ PagePipeline(const AttentionView& layer, const int32_t* pages, int page_count,
                          int kv_head, char* memory, int buffers)
      : first_keys_(layer.keys(0, kv_head)),
        page_bytes_(static_cast<int>(layer.keys(1, 0) - layer.keys(0, 0))),
        bytes_(layer.half_page_bytes()),
        pages_(pages),
        halves_(2 * page_count),
        memory_(memory),
        buffers_(buffers) {
    if (thread_index() != 0) return;
    for (int buffer = 0; buffer < buffers; ++buffer) {
      ptx::barrier_init(filled(buffer), arrivals_per_fetch());
      ptx::barrier_init(freed(buffer), block_warps());
    }
  }

  // With room to spare it fetches less far ahead, so that one warpgroup can lead the other.
  __device__ void fetch_ahead() {
    if (!fetches_) return;
    const int end = min(halves_, used_ + (buffers_ > 3 ? buffers_ - 1 : buffers_));
    for (; fetched_ < end; ++fetched_, fetching_.advance(buffers_)) {
      const char* keys = first_keys_ + int64_t{pages_[fetched_ / 2]} * page_bytes_;
      ptx::barrier_wait(freed(fetching_.index), fetching_.parity ^ 1);
      fetch_tiles(memory_ + fetching_.index * bytes_, keys + fetched_ % 2 * bytes_, bytes_, 1, 0,
                  filled(fetching_.index));
    }
  }

  __device__ const char* next() {
    if (fetched_ == used_) fetch_ahead();
    ptx::barrier_wait(filled(using_.index), using_.parity);
    return memory_ + uniform(using_.index) * bytes_;
  }

  __device__ void release() {
    if (lane_index() == 0) ptx::barrier_arrive(freed(using_.index));
    using_.advance(buffers_);
    ++used_;
  }

 private:
  __device__ uint64_t* filled(int buffer) const {
    return reinterpret_cast<uint64_t*>(memory_ + buffers_ * bytes_) + buffer;
  }
  __device__ uint64_t* freed(int buffer) const { return filled(buffer) + kMaxBuffers; }

  const char* first_keys_;
  int page_bytes_;
  int bytes_;
  const int32_t* pages_;
  int halves_;
  char* memory_;
  int buffers_;
  bool fetches_ = uniform(warp_index()) == 0;
  int fetched_ = 0;
  int used_ = 0;
  RingCursor fetching_;
  RingCursor using_;
};

// A thread's share of two queries: h is 0 or 1, as in the layout of sums.
template <int kTiles>
struct RunningSoftmax {
  // Turns scores into weights, and fades what came before. Query h sees keys up to last_keys[h].
  __device__ void weigh(float (&scores)[32], const int (&last_keys)[2], float scale,
                        LeftTile& weights) {
    if (min(last_keys[0], last_keys[1]) < kPageTokens - 1) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (right_row_of(i) > last_keys[i / 2 % 2]) scores[i] = -INFINITY;
      }
    }
    float fades[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float best = -INFINITY;
#pragma unroll
      for (int j = 0; j < 8; ++j)
        best = fmaxf(best, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
      const float peak = fmaxf(peaks[h], warp_reduce<4>(best, Max()) * scale);
      fades[h] = ptx::exp2_approx(peaks[h] - peak);
      peaks[h] = peak;
      totals[h] *= fades[h];
    }
    make_left_tile(weights, [&](int i) {
      const float weight = ptx::exp2_approx(fmaf(scores[i], scale, -peaks[i / 2 % 2]));
      totals[i / 2 % 2] += weight;
      return weight;
    });
    if (__any_sync(kAllLanes, fades[0] != 1 || fades[1] != 1) == 0) return;
#pragma unroll
    for (int i = 0; i < kTiles * 32; ++i) sums[i / 32][i % 32] *= fades[i / 2 % 2];
  }

  float sums[kTiles][32] = {};
  float peaks[2] = {-1e30F, -1e30F};  // finite, so that a page with no key to see weighs nothing
  float totals[2] = {};
};

template <int kTiles>
__global__ void __launch_bounds__(kMaxWarpgroups* kWarpgroup, kTiles == 1 ? 2 : 1)
    attend_kernel(StepView step, AttentionView layer, int buffers) {
  constexpr int kDim = kTiles * 64;
  const int group = layer.group();
  const int block_queries = block_threads() / kWarpgroup * kTileRows;
  // Late tokens have the most keys, so their blocks go first.
  const auto index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int kv_head = index % layer.kv_heads;
  const QueryTile tile = find_tile(step, group, block_queries, index / layer.kv_heads);
  const SequenceInfo& sequence = tile.sequence;
  const int last_item = min(tile.first_item + block_queries, sequence.rows * group) - 1;
  const auto last_key_of = [&](int item) { return sequence.last_key(item / group); };
  const auto query_of = [&](int first_row, int item) {
    return int64_t{first_row + item / group} * layer.heads + kv_head * group + item % group;
  };
  const int first_page = tile.split * sequence.pages_per_split();
  const int end_page =
      min(first_page + sequence.pages_per_split(), last_key_of(last_item) / kPageTokens + 1);
  if (last_item < tile.first_item || first_page >= end_page) return;

  char* const queries = ptx::dynamic_shared() + uniform(warp_index() / 4) * kTiles * kTileBytes;
  PagePipeline pipeline(layer, step.lists + sequence.first_page + first_page, end_page - first_page,
                        kv_head, ptx::dynamic_shared() + block_queries * kDim * 2, buffers);
  ptx::fence_async_proxy();
  __syncthreads();
  await_inputs();
  pipeline.fetch_ahead();

  // Two threads fetch each query. Spare places repeat the last one.
  const int first_item = tile.first_item + thread_index() / kWarpgroup * kTileRows;
  const int fetched_row = thread_index() % kWarpgroup / 2;
  const auto* source = reinterpret_cast<const char*>(
      layer.queries +
      query_of(sequence.first_row, min(first_item + fetched_row, last_item)) * kDim);
  for (int byte = thread_index() % 2 * kChunkBytes; byte < 2 * kDim; byte += 2 * kChunkBytes) {
    ptx::copy_async(
        queries + byte / kLineBytes * kTileBytes + offset_in_tile(fetched_row, byte % kLineBytes),
        source + byte);
  }
  ptx::wait_for_copies();
  ptx::fence_async_proxy();
  __syncthreads();

  const int own_item = first_item + warp_index() % 4 * 16 + lane_index() / 4;
  int last_keys[2] = {last_key_of(min(own_item, last_item)) - first_page * kPageTokens,
                      last_key_of(min(own_item + 8, last_item)) - first_page * kPageTokens};
  RunningSoftmax<kTiles> softmax;
  for (int pages = uniform(end_page - first_page); pages > 0; --pages) {
    float scores[1][32] = {};
    const char* keys = pipeline.next();
    begin_products(scores);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      add_product(scores[0], queries + i * kTileBytes, keys + i * kTileBytes);
    commit_products();
    pipeline.fetch_ahead();
    await_products<0>(scores);
    pipeline.release();

    LeftTile weights;
    softmax.weigh(scores[0], last_keys, layer.score_scale * kLog2E, weights);
    for (int& last_key : last_keys) last_key -= kPageTokens;

    const char* values = pipeline.next();
    begin_products(softmax.sums);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) add_product(softmax.sums[i], weights, values + i * kTileBytes);
    commit_products();
    pipeline.fetch_ahead();
    await_products<0>(softmax.sums);
    pipeline.release();
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = warp_reduce<4>(softmax.totals[h], Sum());
    if (own_item + 8 * h > last_item) continue;
    const int64_t query = query_of(sequence.split_row(tile.split, 0), own_item + 8 * h);
    Bf16* const average = layer.averages + query * kDim + lane_index() % 4 * 2;
    const float inverse = 1 / total;
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const float* pair = &softmax.sums[j / 8][j % 8 * 4 + 2 * h];
      store_as(average + 8 * j, narrow_pair(pair[0] * inverse, pair[1] * inverse));
    }
    if (lane_index() % 4 == 0) layer.log_weights[query] = softmax.peaks[h] + log2f(total);
  }
}

// A warpgroup's queries take as much shared memory as a buffer does.
int half_pages_that_fit(const Gpu& gpu, const AttentionView& layer) {
  return (gpu.shared_bytes - kBarrierBytes) / layer.half_page_bytes();
}

int warpgroups_for(const Gpu& gpu, const StepView& step, const AttentionView& layer) {
  const bool has_prompts = step.rows * layer.group() > step.sequences * kTileRows;
  return has_prompts && half_pages_that_fit(gpu, layer) >= kMaxWarpgroups + 2 ? kMaxWarpgroups : 1;
}

}  // namespace

void attend(const Gpu& gpu, const StepView& step, const AttentionView& layer) {
  const int warpgroups = warpgroups_for(gpu, step, layer);
  // Two blocks of one warpgroup share a multiprocessor.
  const int buffers =
      std::min(half_pages_that_fit(gpu, layer) - warpgroups, warpgroups == 1 ? 2 : kMaxBuffers);
  const Grid grid = {
      .blocks = dim3(layer.kv_heads * tile_count(step, layer.group(), warpgroups * kTileRows)),
      .threads = warpgroups * kWarpgroup,
      .shared_bytes = (warpgroups + buffers) * layer.half_page_bytes() + kBarrierBytes};
  const auto kernel = layer.padded_dim == 64    ? attend_kernel<1>
                      : layer.padded_dim == 128 ? attend_kernel<2>
                                                : attend_kernel<4>;
  launch(gpu, kernel, grid, step, layer, buffers);
}

}  // namespace sluice::cuda
