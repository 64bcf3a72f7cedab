// The delta rule on tensor cores, 64 tokens at a time. With S the state at the chunk's start, d_i
// its decay at token i, and d_ij = d_i / d_j:
//
//   updates   U = solver (V - d K S),  solver = (I + A)^-1 diag(beta),  A_ij = beta_i d_ij k_i.k_j,
//   j < i results   O = d Q S + attention U, attention_ij = d_ij q_i.k_j, j <= i state     S' =
//   d_last S + K^T diag(d_last / d) U
//
// `solver` and `attention` need no state, so all chunks find them at once. The scan then works on
// the transposes, which keeps S in FP32 registers and makes every left operand a register tile.

#include <algorithm>

#include "backend/cuda/kernels/delta_common.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace sluice::cuda {
namespace {

constexpr int kHeadsAtOnce = kWarpgroup / kChunkTokens;

struct MixMemory {
  union {
    Tile queries_and_keys[4];
    float lower[kHeadsAtOnce][kChunkTokens][kChunkTokens];  // A
  };
  float log_decay[kHeadsAtOnce][kChunkTokens];  // of d, to base 2
  float beta[kHeadsAtOnce][kChunkTokens];
  uint64_t landed;
};

// The first chunk's blocks share the channels. A thread reads its old state before it writes any.
__device__ void save_conv_states(const StepView& step, const SequenceInfo& sequence,
                                 const DeltaView& layer, Rows<Bf16> projected) {
  for (auto channel = static_cast<int>(blockIdx.x * kWarpgroup + threadIdx.x);
       channel < layer.channels(); channel += static_cast<int>(gridDim.x) * kWarpgroup) {
    const auto old_input = [&](int age) -> Bf16 {
      return sequence.read_slot >= 0 ? layer.conv_state(sequence.read_slot, age)[channel] : 0;
    };
    const Bf16 last = old_input(kConvHistory - 1);
    const Bf16 before_last = old_input(kConvHistory - 2);
    for (int i = 0; i < sequence.writes * kConvHistory; ++i) {
      const int32_t* write = step.lists + sequence.first_write + i / kConvHistory * 2;
      const int token = write[0] + 1 - kConvHistory + i % kConvHistory;
      layer.conv_state(write[1], i % kConvHistory)[channel] =
          token >= 0    ? projected[sequence.first_row + token][channel]
          : token == -1 ? last
                        : before_last;
    }
  }
}

// One warp, two tokens to a lane.
__device__ void accumulate_gates(const DeltaView& layer, Rows<Bf16> projected,
                                 const ChunkInfo& chunk, int head, float* log_decay, float* beta,
                                 ChunkMixing& mixing) {
  const int first = 2 * lane_index();
  DeltaGates gates[2];
  for (int i = 0; i < 2; ++i) {
    if (first + i < chunk.rows)
      gates[i] = gates_of(layer, projected[chunk.first_row + first + i], head);
  }
  const float second = warp_prefix_sum((gates[0].log_decay + gates[1].log_decay) * kLog2E);
  const float before = __shfl_up_sync(kAllLanes, second, 1);
  const float sums[] = {(lane_index() > 0 ? before : 0) + gates[0].log_decay * kLog2E, second};
  const float total = __shfl_sync(kAllLanes, second, kWarp - 1);
  for (int i = 0; i < 2; ++i) {
    log_decay[first + i] = sums[i];
    beta[first + i] = gates[i].beta;
    mixing.decay_so_far[first + i] = ptx::exp2_approx(sums[i]);
    mixing.decay_to_come[first + i] = ptx::exp2_approx(total - sums[i]);
  }
}

// A thread finds one column by forward substitution.
__device__ void solve(const float (&lower)[kChunkTokens][kChunkTokens], int column, float beta,
                      Tile& solver) {
  float solved[kChunkTokens] = {};
#pragma unroll
  for (int row = 0; row < kChunkTokens; ++row) {
    float sums[2] = {row == column ? beta : 0, 0};
#pragma unroll
    for (int j = 0; j < row; j += 4) {
      const auto four = load_as<float4>(&lower[row][j]);
      sums[0] -= four.x * solved[j];
      if (j + 1 < row) sums[1] -= four.y * solved[j + 1];
      if (j + 2 < row) sums[0] -= four.z * solved[j + 2];
      if (j + 3 < row) sums[1] -= four.w * solved[j + 3];
    }
    solved[row] = sums[0] + sums[1];
    store_as(solver.bytes + offset_in_tile(row, 2 * column),
             static_cast<uint16_t>(narrow_pair<kChunkHalf>(solved[row], 0)));
  }
}

// A block takes two value heads of one key head.
__global__ void __launch_bounds__(kWarpgroup, 4)
    mix_chunks_kernel(StepView step, DeltaView layer, Rows<Bf16> projected) {
  auto& memory = *reinterpret_cast<MixMemory*>(ptx::dynamic_shared());
  const ChunkInfo chunk = step.chunk_info[blockIdx.y];
  const SequenceInfo sequence = step.sequence_info[chunk.sequence];
  const int group = layer.value_heads / layer.key_heads;
  const int key_head = static_cast<int>(blockIdx.x) % layer.key_heads;
  const int first_of_group = static_cast<int>(blockIdx.x) / layer.key_heads * kHeadsAtOnce;
  const int heads = min(kHeadsAtOnce, group - first_of_group);
  const int first_head = key_head * group + first_of_group;
  ChunkMixing* const mixing = layer.mixing + blockIdx.y * layer.value_heads + first_head;
  const int warp = uniform(warp_index());
  if (thread_index() == 0) ptx::barrier_init(&memory.landed, arrivals_per_fetch());
  ptx::fence_async_proxy();
  __syncthreads();
  await_inputs();

  if (warp == kHeadsAtOnce) {
    fetch_tiles(memory.queries_and_keys[0].bytes,
                layer.key_tiles[blockIdx.y * layer.key_heads + key_head].queries[0].bytes,
                sizeof(memory.queries_and_keys), 1, 0, &memory.landed);
  } else if (warp < heads) {
    accumulate_gates(layer, projected, chunk, first_head + warp, memory.log_decay[warp],
                     memory.beta[warp], mixing[warp]);
  }
  if (chunk.first_row == sequence.first_row) save_conv_states(step, sequence, layer, projected);
  ptx::barrier_wait(&memory.landed, 0);

  float dots[2][32] = {};  // of queries with keys, and of keys with keys
  const Tile* tiles = memory.queries_and_keys;
  begin_products(dots);
  for (int i = 0; i < 4; ++i)
    add_product<kChunkHalf>(dots[i / 2], tiles[i].bytes, tiles[2 + i % 2].bytes);
  commit_products();
  await_products<0>(dots);
  __syncthreads();

#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const int row = left_row_of(i);
      const int col = right_row_of(i);
      const float* logs = memory.log_decay[head];
      const float first = col <= row ? ptx::exp2_approx(logs[row] - logs[col]) : 0;
      const float second = col < row ? ptx::exp2_approx(logs[row] - logs[col + 1]) : 0;
      const float beta = memory.beta[head][row];
      store_as(mixing[head].attention.bytes + offset_in_tile(row, 2 * col),
               narrow_pair<kChunkHalf>(dots[0][i] * first, dots[0][i + 1] * second));
      store_as(&memory.lower[head][row][col],
               make_float2(dots[1][i] * first * beta, dots[1][i + 1] * second * beta));
    }
  }
  __syncthreads();
  const int head = thread_index() / kChunkTokens;
  const int column = thread_index() % kChunkTokens;
  if (head < heads)
    solve(memory.lower[head], column, memory.beta[head][column], mixing[head].solver);
}

constexpr int kMaxScanStages = 3;

struct ScanStage {
  KeyTiles keys;
  ChunkMixing mixing;
  Tile values;
};

// For a thread's sums of a tile whose right rows are tokens: the entry of `per_token` for each.
__device__ float of_token(const float* per_token, int i) {
  const auto pair = load_as<float2>(per_token + right_row_of(i & ~1));
  return i % 2 == 0 ? pair.x : pair.y;
}

// Leaves the results in reads[1]. Left rows are the state's columns throughout.
__device__ void advance_by_chunk(float (&state)[2][32], const ScanStage& stage,
                                 float (&reads)[2][32]) {
  const ChunkMixing& mixing = stage.mixing;
  LeftTile rounded_state[2];
  for (int half = 0; half < 2; ++half)
    make_left_tile<kChunkHalf>(rounded_state[half], [&](int i) { return state[half][i]; });
  begin_products(reads);
  for (int half = 0; half < 2; ++half) {
    add_product<kChunkHalf>(reads[0], rounded_state[half], stage.keys.keys[half].bytes);
    add_product<kChunkHalf>(reads[1], rounded_state[half], stage.keys.queries[half].bytes);
  }
  commit_products();
  await_products<0>(reads);

  LeftTile errors;
  make_left_tile<kChunkHalf>(errors, [&](int i) {
    const auto pair = load_as<uint32_t>(stage.values.bytes +
                                        offset_in_tile(left_row_of(i), 2 * right_row_of(i & ~1)));
    return ptx::widen_f16(static_cast<uint16_t>(pair >> (i % 2 * 16))) -
           of_token(mixing.decay_so_far, i) * reads[0][i];
  });
  float updates[1][32] = {};
  begin_products(updates);
  add_product<kChunkHalf>(updates[0], errors, mixing.solver.bytes);
  commit_products();
#pragma unroll
  for (int i = 0; i < 32; ++i) reads[1][i] *= of_token(mixing.decay_so_far, i);
  await_products<0>(updates);
  const float whole_decay = mixing.decay_so_far[kChunkTokens - 1];
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i / 32][i % 32] *= whole_decay;

  LeftTile plain;
  LeftTile decayed;
  make_left_tile<kChunkHalf>(plain, [&](int i) { return updates[0][i]; });
  make_left_tile<kChunkHalf>(
      decayed, [&](int i) { return updates[0][i] * of_token(mixing.decay_to_come, i); });
  pin_all(state);
  begin_products(reads);
  add_product<kChunkHalf>(reads[1], plain, mixing.attention.bytes);
  for (int half = 0; half < 2; ++half)
    add_product<kChunkHalf>(state[half], decayed, stage.keys.keys_by_dim[half].bytes);
  commit_products();
  await_products<0>(reads);
  pin_all(state);
}

// A block takes 64 columns of one sequence's state through all its chunks.
__global__ void __launch_bounds__(kWarpgroup)
    scan_chunks_kernel(StepView step, DeltaView layer, int stage_count) {
  const SequenceInfo sequence = step.sequence_info[blockIdx.y];
  const int chunks = uniform(sequence.chunks);
  if (chunks == 0) return;
  auto* const stages = reinterpret_cast<ScanStage*>(ptx::dynamic_shared());
  auto* const landed = reinterpret_cast<uint64_t*>(stages + stage_count);
  if (thread_index() < stage_count)
    ptx::barrier_init(&landed[thread_index()], 3 * arrivals_per_fetch());
  ptx::fence_async_proxy();
  __syncthreads();

  const int first_column = static_cast<int>(blockIdx.x) * kTileRows;
  const int head = first_column / layer.padded_value_dim();
  const int key_head = head / (layer.value_heads / layer.key_heads);
  const bool fetches = uniform(warp_index()) == 0;
  const auto fetch = [&](int index, int stage) {
    if (!fetches || index >= chunks) return;
    const int chunk = sequence.first_chunk + index;
    const auto copy = [&](auto& target, const auto& source) {
      fetch_tiles(reinterpret_cast<char*>(&target), reinterpret_cast<const char*>(&source),
                  sizeof(source), 1, 0, &landed[stage]);
    };
    copy(stages[stage].keys, layer.key_tiles[chunk * layer.key_heads + key_head]);
    copy(stages[stage].mixing, layer.mixing[chunk * layer.value_heads + head]);
    copy(stages[stage].values,
         layer.value_tiles[chunk * layer.value_tiles_per_chunk() + blockIdx.x]);
  };

  await_inputs();
  for (int stage = 0; stage < stage_count; ++stage) fetch(stage, stage);

  // The thread's two left rows are this column and the next.
  const int column = first_column + warp_index() * 16 + lane_index() / 4 * 2;
  const auto pair_in_slot = [&](int slot, int i) {
    return layer.state_column(slot, column + i / 2 % 2) + right_row_of(i);
  };
  float state[2][32] = {};
  if (sequence.read_slot >= 0) {
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      const auto pair = load_as<float2>(pair_in_slot(sequence.read_slot, i));
      state[i / 32][i % 32] = pair.x;
      state[i / 32][i % 32 + 1] = pair.y;
    }
  }

  RingCursor stage;
  for (int index = 0; index < chunks; ++index, stage.advance(stage_count)) {
    const ChunkInfo chunk = step.chunk_info[sequence.first_chunk + index];
    float reads[2][32] = {};
    ptx::barrier_wait(&landed[stage.index], stage.parity);
    advance_by_chunk(state, stages[uniform(stage.index)], reads);
    __syncthreads();
    fetch(index + stage_count, stage.index);

    float* const results = layer.values + int64_t{chunk.first_row} * layer.columns() + column;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const int i = j / 2 * 4 + j % 2;
      if (right_row_of(i) < chunk.rows)
        store_as(results + right_row_of(i) * layer.columns(),
                 make_float2(reads[1][i], reads[1][i + 2]));
    }
    if (chunk.write_slot < 0) continue;
#pragma unroll
    for (int i = 0; i < 64; i += 2)
      store_as(pair_in_slot(chunk.write_slot, i),
               make_float2(state[i / 32][i % 32], state[i / 32][i % 32 + 1]));
  }
}

}  // namespace

void mix_chunks(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                Rows<Bf16> projected) {
  const int per_key_head = ceil_div(layer.value_heads / layer.key_heads, kHeadsAtOnce);
  const Grid grid = {.blocks = dim3(layer.key_heads * per_key_head, step.chunks),
                     .threads = kWarpgroup,
                     .shared_bytes = sizeof(MixMemory)};
  launch(gpu, mix_chunks_kernel, grid, step, layer, projected);
}

void scan_chunks(const Gpu& gpu, const StepView& step, const DeltaView& layer) {
  constexpr int kStageBytes = sizeof(ScanStage) + sizeof(uint64_t);
  const int stages = std::min(kMaxScanStages, gpu.shared_bytes / kStageBytes);
  const Grid grid = {.blocks = dim3(layer.value_tiles_per_chunk(), step.sequences),
                     .threads = kWarpgroup,
                     .shared_bytes = stages * kStageBytes};
  launch(gpu, scan_chunks_kernel, grid, step, layer, stages);
}

}  // namespace sluice::cuda
