// The delta rule in its recurrent form. The columns of a head's state evolve on their own, so a
// block keeps 32 of them in registers: eight lanes share two columns, 16 keys to a lane.

#include "backend/cuda/kernels/gated_delta.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/math.cuh"

namespace sluice::cuda {
namespace {

constexpr int kScanColumns = 32;
constexpr int kScanLanes = 8;
constexpr int kScanThreads = kScanColumns / 2 * kScanLanes;
constexpr int kQuads = kDeltaKeyDim / kScanLanes / 4;
constexpr int kBatchTokens = 16;

// What a block needs of one token, in shared memory.
struct TokenInputs {
  float4 query[kDeltaKeyDim / 4];
  float4 key[kDeltaKeyDim / 4];
  float2 values[kScanColumns / 2];
  float4 gates;
};

using Column = float4[kQuads];

__device__ float dot(const Column& a, const Column& b) {
  float even = 0;
  float odd = 0;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    even = fmaf(a[i].z, b[i].z, fmaf(a[i].x, b[i].x, even));
    odd = fmaf(a[i].w, b[i].w, fmaf(a[i].y, b[i].y, odd));
  }
  return even + odd;
}

// Returns the result of the lane's first column in even lanes, and of its second in odd ones.
__device__ float advance_by_token(Column (&state)[2], const TokenInputs& token) {
  Column query;
  Column key;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    query[i] = token.query[i * kScanLanes + thread_index() % kScanLanes];
    key[i] = token.key[i * kScanLanes + thread_index() % kScanLanes];
  }
  const float2 values = token.values[thread_index() / kScanLanes];
  const float decay = token.gates.x;
  const float beta = token.gates.y;

  float results[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    const float recalled = decay * warp_reduce<kScanLanes>(dot(state[c], key), Sum());
    const float delta = beta * ((c == 0 ? values.x : values.y) - recalled);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float4& s = state[c][i];
      s = make_float4(fmaf(key[i].x, delta, s.x * decay), fmaf(key[i].y, delta, s.y * decay),
                      fmaf(key[i].z, delta, s.z * decay), fmaf(key[i].w, delta, s.w * decay));
    }
    results[c] = dot(state[c], query);
  }
  const bool odd = thread_index() % 2 != 0;
  float result = (odd ? results[1] : results[0]) +
                 __shfl_xor_sync(kAllLanes, odd ? results[0] : results[1], 1);
  result += __shfl_xor_sync(kAllLanes, result, 2);
  return result + __shfl_xor_sync(kAllLanes, result, 4);
}

__global__ void __launch_bounds__(kScanThreads)
    scan_tokens_kernel(StepView step, DeltaView layer, int batch_tokens) {
  const SequenceInfo sequence = step.sequence_info[blockIdx.y];
  if (sequence.chunks > 0) return;
  const int row_values = layer.value_heads * layer.padded_value_dim();
  const int first_column = static_cast<int>(blockIdx.x) * kScanColumns;
  const int head = first_column / layer.padded_value_dim();
  const int key_head = head / (layer.value_heads / layer.key_heads);
  const auto quad_in_slot = [&](int slot, int quad) {
    const int column = first_column + thread_index() / kScanLanes * 2 + quad / kQuads;
    return layer.state_column(slot, column) +
           (quad % kQuads * kScanLanes + thread_index() % kScanLanes) * 4;
  };
  Column state[2] = {};
  if (sequence.read_slot >= 0) {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i)
      state[i / kQuads][i % kQuads] = load_as<float4>(quad_in_slot(sequence.read_slot, i));
  }

  // Thread i fetches chunk i of each token's inputs.
  constexpr int kValueChunk = offsetof(TokenInputs, values) / kChunkBytes;
  constexpr int kGateChunk = offsetof(TokenInputs, gates) / kChunkBytes;
  const int chunk = thread_index();
  const float* source = layer.queries_and_keys + key_head * 2 * kDeltaKeyDim + 4 * chunk;
  int64_t source_stride = layer.key_heads * 2 * kDeltaKeyDim;
  if (chunk >= kValueChunk) {
    source = chunk < kGateChunk ? layer.values + first_column + 4 * (chunk - kValueChunk)
                                : layer.gates + 4 * head;
    source_stride = chunk < kGateChunk ? row_values : 4 * layer.value_heads;
  }
  auto* const batches = reinterpret_cast<TokenInputs*>(ptx::dynamic_shared());
  const auto fetch = [&](TokenInputs* batch, int first) {
    const int tokens = chunk <= kGateChunk ? min(batch_tokens, sequence.rows - first) : 0;
    const float* from = source + (sequence.first_row + first) * source_stride;
    for (int token = 0; token < tokens; ++token, from += source_stride)
      ptx::copy_async(reinterpret_cast<char*>(batch + token) + chunk * kChunkBytes, from);
  };

  const int32_t* write = step.lists + sequence.first_write;
  int write_after = write[0];
  float* result = layer.values + int64_t{sequence.first_row} * row_values + first_column +
                  thread_index() / kScanLanes * 2 + thread_index() % 2;
  await_inputs();
  fetch(batches, 0);
  for (int done = 0, half = 0; done < sequence.rows; half ^= 1) {
    // A batch ends early where the state must be saved.
    const int tokens = min(batch_tokens, write_after + 1 - done);
    done += tokens;
    ptx::wait_for_copies();
    __syncthreads();
    fetch(batches + (half ^ 1) * batch_tokens, done);
#pragma unroll 1
    for (int token = 0; token < tokens; ++token, result += row_values) {
      const float value = advance_by_token(state, batches[half * batch_tokens + token]);
      if (thread_index() % kScanLanes < 2) *result = value;
    }
    if (done <= write_after) continue;
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i)
      store_as(quad_in_slot(write[1], i), state[i / kQuads][i % kQuads]);
    write += 2;
    if (done < sequence.rows) write_after = write[0];
  }
}

}  // namespace

void scan_tokens(const Gpu& gpu, const StepView& step, const DeltaView& layer) {
  const int batch_tokens = min(kBatchTokens, step.rows - step.sequences + 1);
  const Grid grid = {
      .blocks = dim3(layer.value_heads * layer.padded_value_dim() / kScanColumns, step.sequences),
      .threads = kScanThreads,
      .shared_bytes = 2 * batch_tokens * static_cast<int>(sizeof(TokenInputs))};
  launch(gpu, scan_tokens_kernel, grid, step, layer, batch_tokens);
}

}  // namespace sluice::cuda
