// What Gated DeltaNet does before and after its recurrence.

#include "backend/cuda/kernels/encode_row.cuh"
#include "backend/cuda/kernels/gated_delta.h"
#include "backend/cuda/kernels/sequence_tiles.cuh"

namespace sluice::cuda {
namespace {

constexpr int kHistory = kDeltaConvWidth - 1;
constexpr int kTileTokens = 16;
constexpr int kPrepareWarps = 4;
constexpr int kPerLane = kDeltaKeyDim / kWarp;

// Up to 128 channels that one warp convolves: a head of queries or keys, or part of one of values.
struct Segment {
  static constexpr int count(const DeltaView& layer) {
    return 2 * layer.key_heads + layer.value_heads * ceil_div(layer.value_dim, kDeltaKeyDim);
  }

  __device__ Segment(const DeltaView& layer, int index) {
    if (index < 2 * layer.key_heads) {
      const bool is_query = index < layer.key_heads;
      first_channel = index * layer.key_dim;
      channels = layer.key_dim;
      stored = kDeltaKeyDim;
      out_stride = 2 * layer.key_heads * kDeltaKeyDim;
      out = layer.queries_and_keys + (index % layer.key_heads * 2 + (is_query ? 0 : 1)) * stored;
      length = is_query ? rsqrtf(static_cast<float>(layer.key_dim)) : 1;
      return;
    }
    const int head = (index - 2 * layer.key_heads) % layer.value_heads;
    const int first_dim = (index - 2 * layer.key_heads) / layer.value_heads * kDeltaKeyDim;
    first_channel = 2 * layer.key_width() + head * layer.value_dim + first_dim;
    channels = layer.value_dim - first_dim;
    stored = layer.padded_value_dim() - first_dim;
    out_stride = layer.value_heads * layer.padded_value_dim();
    out = layer.values + head * layer.padded_value_dim() + first_dim;
    gated_head = first_dim == 0 ? head : -1;
  }

  int first_channel;
  int channels;
  int stored;  // with padding
  int out_stride;
  float* out;
  float length = 0;     // to normalise to, if not zero
  int gated_head = -1;  // whose gates this warp also finds
};

// A lane's four channels of one token, still as BF16. Those past `count` are zero.
__device__ uint2 load_four(const Bf16* source, int count) {
  if (count >= kPerLane && reinterpret_cast<uintptr_t>(source) % sizeof(uint2) == 0)
    return load_as<uint2>(source);
  const auto at = [&](int i) -> uint32_t { return i < count ? source[i] : 0; };
  return make_uint2(at(0) | at(1) << 16, at(2) | at(3) << 16);
}

__device__ Bf16 channel_of(const uint2& four, int i) {
  return static_cast<Bf16>((i < 2 ? four.x : four.y) >> (i % 2 * 16));
}

__device__ void find_gates(const DeltaView& layer, const Bf16* projected, int64_t row, int head) {
  const Bf16* gates = projected + layer.channels() + layer.output_width();
  const float x = widen(gates[layer.value_heads + head]) + layer.dt_bias[head];
  const float softplus = x > 20 ? x : log1pf(expf(x));
  store_as(layer.gates + (row * layer.value_heads + head) * 4,
           make_float4(expf(-layer.rates[head] * softplus), sigmoid(widen(gates[head])), 0, 0));
}

// Only a sequence's first tile reads its old state, so that tile also writes the new ones.
template <int kTokens>
__global__ void __launch_bounds__(kPrepareWarps* kWarp)
    prepare_kernel(StepView step, DeltaView layer, Rows<Bf16> projected) {
  const int index = static_cast<int>(blockIdx.y) * kPrepareWarps + warp_index();
  const auto block = static_cast<int>(blockIdx.x);
  const SequenceTile tile = kTokens == 1 ? SequenceTile{step.sequence_info[block], 0}
                                         : find_tile(step, 1, kTokens, block);
  const SequenceInfo& sequence = tile.sequence;
  if (index >= Segment::count(layer) || tile.first_item >= sequence.rows) return;
  const Segment segment(layer, index);
  const int first_dim = lane_index() * kPerLane;
  const int channel = segment.first_channel + first_dim;
  const int count = segment.channels - first_dim;
  const auto state_of = [&](int64_t slot, int age) {
    return layer.conv_states + (slot * kHistory + age) * layer.channels() + channel;
  };

  float4 taps[kPerLane];
  for (int i = 0; i < kPerLane; ++i) {
    taps[i] = i < count ? load_as<float4>(layer.taps + (channel + i) * kDeltaConvWidth)
                        : make_float4(0, 0, 0, 0);
  }
  uint2 inputs[kHistory + kTokens] = {};
  if (tile.first_item == 0 && sequence.read_slot >= 0) {
    for (int i = 0; i < kHistory; ++i)
      inputs[i] = load_four(state_of(sequence.read_slot, i), count);
  }
  prefetch_floats(layer.rates, layer.value_heads);
  prefetch_floats(layer.dt_bias, layer.value_heads);
  await_inputs();

  const int tokens = min(kTokens, sequence.rows - tile.first_item);
  const int first_row = sequence.first_row + tile.first_item;
#pragma unroll
  for (int i = -kHistory; i < kTokens; ++i) {
    if (i < tokens && tile.first_item + i >= 0)
      inputs[kHistory + i] = load_four(projected[first_row + i] + channel, count);
  }
  if (segment.gated_head >= 0 && lane_index() < tokens)
    find_gates(layer, projected[first_row + lane_index()], first_row + lane_index(),
               segment.gated_head);

#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    float mixed[kPerLane];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const auto input = [&](int tap) { return widen(channel_of(inputs[token + tap], i)); };
      mixed[i] = silu(taps[i].x * input(0) + taps[i].y * input(1) + taps[i].z * input(2) +
                      taps[i].w * input(3));
      squares += mixed[i] * mixed[i];
    }
    const float scale =
        segment.length > 0 ? segment.length * rsqrtf(warp_reduce(squares, Sum()) + 1e-6F) : 1;
    if (token < tokens && first_dim < segment.stored) {
      store_as(segment.out + int64_t{first_row + token} * segment.out_stride + first_dim,
               make_float4(mixed[0] * scale, mixed[1] * scale, mixed[2] * scale, mixed[3] * scale));
    }
  }

  for (int write = 0; tile.first_item == 0 && write < sequence.writes; ++write) {
    const int32_t* pair = step.lists + sequence.first_write + 2 * write;
#pragma unroll
    for (int age = 0; age < kHistory; ++age) {
      const int token = pair[0] + 1 - kHistory + age;
      const uint2 four = token >= 0    ? load_four(projected[first_row + token] + channel, count)
                         : token == -1 ? inputs[kHistory - 1]
                                       : inputs[kHistory - 2];
      for (int i = 0; i < kPerLane; ++i) {
        if (i < count) state_of(pair[1], age)[i] = channel_of(four, i);
      }
    }
  }
}

// Sixteen lanes take each head.
__global__ void __launch_bounds__(kMaxRowThreads)
    finish_kernel(DeltaView layer, Rows<Bf16> projected, EncodedRows out) {
  constexpr int kLanes = 16;
  const auto row = static_cast<int>(blockIdx.x);
  const int first_dim = thread_index() % kLanes * kOctet;
  prefetch_floats(layer.norm, layer.value_dim);
  await_inputs();

  for (int first = 0; first < layer.value_heads; first += block_threads() / kLanes) {
    const int head = first + thread_index() / kLanes;
    const int end_dim = head < layer.value_heads ? layer.value_dim : 0;
    const float* results =
        layer.values + (int64_t{row} * layer.value_heads + head) * layer.padded_value_dim();
    // The first pass leaves the thread's first values in registers, which for most models is all.
    Octet gated;
    float squares = 0;
    const auto gate = [&](int dim) {
      Octet z;
      Octet weights;
      load_octet(results + dim, gated);
      load_octet(projected[row] + layer.channels() + head * layer.value_dim + dim, end_dim - dim,
                 z);
      load_octet(layer.norm + dim, weights);
      for (int j = 0; j < kOctet; ++j) {
        squares += gated[j] * gated[j];
        gated[j] *= weights[j] * silu(z[j]);
      }
    };
    for (int dim = first_dim + kLanes * kOctet; dim < end_dim; dim += kLanes * kOctet) gate(dim);
    if (first_dim < end_dim) gate(first_dim);

    const float mean = warp_reduce<kLanes>(squares, Sum()) / static_cast<float>(layer.value_dim);
    const float inverse_rms = rsqrtf(mean + layer.norm_eps);
    for (int dim = first_dim; dim < end_dim; dim += kLanes * kOctet) {
      if (dim > first_dim) gate(dim);
      for (float& value : gated) value *= inverse_rms;
      store_octet(staged_row() + head * layer.value_dim + dim, end_dim - dim, gated);
    }
  }
  encode_staged_row(out, row);
}

}  // namespace

void prepare_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                   Rows<Bf16> projected) {
  const bool single_tokens = step.rows == step.sequences;
  const int tiles = single_tokens ? step.rows : sequence_tile_count(step, 1, kTileTokens);
  const Grid grid = {.blocks = dim3(tiles, ceil_div(Segment::count(layer), kPrepareWarps)),
                     .threads = kPrepareWarps * kWarp};
  launch(gpu, single_tokens ? prepare_kernel<1> : prepare_kernel<kTileTokens>, grid, step, layer,
         projected);
}

void finish_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                  Rows<Bf16> projected, const EncodedRows& out) {
  launch(gpu, finish_kernel, row_grid(gpu, step.rows, out.values.cols), layer, projected, out);
}

}  // namespace sluice::cuda
