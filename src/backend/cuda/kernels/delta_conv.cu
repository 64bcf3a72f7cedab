// Gated DeltaNet's causal convolution, and the norms of its queries and keys. A warp takes a
// segment of up to 128 channels, four to a lane.

#include "backend/cuda/kernels/delta_common.cuh"
#include "backend/cuda/kernels/launch.cuh"

namespace sluice::cuda {
namespace {

constexpr int kConvWarps = 4;
constexpr int kLaneChannels = kDeltaKeyDim / kWarp;
constexpr int kRunTokens = kChunkTokens / kConvWarps;

using Four = uint2;  // of BF16

__device__ Bf16 channel_of(const Four& four, int i) {
  return static_cast<Bf16>((i < 2 ? four.x : four.y) >> (i % 2 * 16));
}

// A head of queries or keys, or part of one of values. `kAligned` promises that head sizes are
// multiples of four.
template <bool kAligned>
class Segment {
 public:
  static constexpr int count(const DeltaView& layer) {
    return 2 * layer.key_heads + layer.value_heads * ceil_div(layer.value_dim, kDeltaKeyDim);
  }

  __device__ Segment(const DeltaView& layer, int index)
      : is_query(index < layer.key_heads), is_value(index >= 2 * layer.key_heads) {
    const int of_values = index - 2 * layer.key_heads;
    head = is_value ? of_values % layer.value_heads : index % layer.key_heads;
    dim = (is_value ? of_values / layer.value_heads * kDeltaKeyDim : 0) +
          lane_index() * kLaneChannels;
    channel_ =
        dim + (is_value ? 2 * layer.key_width() + head * layer.value_dim : index * layer.key_dim);
    channels_ = (is_value ? layer.value_dim : layer.key_dim) - dim;
    length_ = is_query ? rsqrtf(static_cast<float>(layer.key_dim)) : 1;
    for (int i = 0; i < kLaneChannels; ++i) {
      taps_[i] = i < channels_ ? load_as<float4>(layer.taps + (channel_ + i) * kDeltaConvWidth)
                               : make_float4(0, 0, 0, 0);
    }
  }

  // The lane's channels of a row of all channels. Those past the head's end are zero.
  __device__ Four load(const Bf16* row) const {
    if (kAligned) return channels_ > 0 ? load_as<Four>(row + channel_) : make_uint2(0, 0);
    const auto at = [&](int i) -> uint32_t { return i < channels_ ? row[channel_ + i] : 0; };
    return make_uint2(at(0) | at(1) << 16, at(2) | at(3) << 16);
  }

  __device__ void store(Bf16* row, const Four& four) const {
    if (kAligned && channels_ > 0) store_as(row + channel_, four);
    for (int i = 0; !kAligned && i < kLaneChannels; ++i) {
      if (i < channels_) row[channel_ + i] = channel_of(four, i);
    }
  }

  // From the inputs of the last four tokens. The whole warp calls it.
  __device__ void convolve(const Four* inputs, float (&out)[kLaneChannels]) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const auto input = [&](int tap) { return widen(channel_of(inputs[tap], i)); };
      const float4& taps = taps_[i];
      out[i] = silu(taps.x * input(0) + taps.y * input(1) + taps.z * input(2) + taps.w * input(3));
      squares += out[i] * out[i];
    }
    if (is_value) return;
    const float scale = length_ * rsqrtf(warp_reduce(squares, Sum()) + 1e-6F);
    for (float& value : out) value *= scale;
  }

  const bool is_query;
  const bool is_value;
  int head;
  int dim;  // the lane's first

 private:
  int channel_;
  int channels_;  // from the lane's first to the head's end
  float length_;
  float4 taps_[kLaneChannels];
};

template <bool kAligned>
__global__ void __launch_bounds__(kConvWarps* kWarp)
    convolve_tokens_kernel(StepView step, DeltaView layer, Rows<Bf16> projected) {
  const SequenceInfo sequence = step.sequence_info[blockIdx.y];
  const int index = static_cast<int>(blockIdx.x) * kConvWarps + warp_index();
  if (sequence.chunks > 0 || index >= Segment<kAligned>::count(layer)) return;
  const Segment<kAligned> segment(layer, index);
  Four inputs[kDeltaConvWidth] = {};
  for (int age = 0; age < kConvHistory; ++age) {
    if (sequence.read_slot >= 0)
      inputs[age] = segment.load(layer.conv_state(sequence.read_slot, age));
  }
  const int32_t* write = step.lists + sequence.first_write;
  int write_after = write[0];
  int write_slot = write[1];
  prefetch_floats(layer.rates, layer.value_heads);
  prefetch_floats(layer.dt_bias, layer.value_heads);
  await_inputs();

  Four next = segment.load(projected[sequence.first_row]);
  const bool finds_gates = segment.is_value && segment.dim < kDeltaKeyDim;
  for (int token = lane_index(); finds_gates && token < sequence.rows; token += kWarp) {
    const int64_t row = sequence.first_row + token;
    const DeltaGates gates = gates_of(layer, projected[row], segment.head);
    store_as(layer.gates + (row * layer.value_heads + segment.head) * 4,
             make_float4(expf(gates.log_decay), gates.beta, 0, 0));
  }
#pragma unroll 1
  for (int token = 0; token < sequence.rows; ++token) {
    const int64_t row = sequence.first_row + token;
    inputs[kConvHistory] = next;
    if (token + 1 < sequence.rows) next = segment.load(projected[row + 1]);
    float out[kLaneChannels];
    segment.convolve(inputs, out);
    const int64_t half = (row * layer.key_heads + segment.head) * 2 + (segment.is_query ? 0 : 1);
    float* const head = segment.is_value ? layer.values + row * layer.columns() +
                                               segment.head * layer.padded_value_dim()
                                         : layer.queries_and_keys + half * kDeltaKeyDim;
    if (!segment.is_value || segment.dim < layer.padded_value_dim())
      store_as(head + segment.dim, make_float4(out[0], out[1], out[2], out[3]));

    for (int age = 0; age < kConvHistory; ++age) inputs[age] = inputs[age + 1];
    if (token != write_after) continue;
    for (int age = 0; age < kConvHistory; ++age)
      segment.store(layer.conv_state(write_slot, age), inputs[age]);
    if (token + 1 == sequence.rows) break;
    write += 2;
    write_after = write[0];
    write_slot = write[1];
  }
}

// A block takes one segment of one chunk, and each warp a run of its tokens. The new convolution
// state is left to `mix_chunks`, since other blocks may still need the old one.
template <bool kAligned>
__global__ void __launch_bounds__(kConvWarps* kWarp)
    convolve_chunks_kernel(StepView step, DeltaView layer, Rows<Bf16> projected) {
  const ChunkInfo chunk = step.chunk_info[blockIdx.y];
  const SequenceInfo sequence = step.sequence_info[chunk.sequence];
  const Segment<kAligned> segment(layer, static_cast<int>(blockIdx.x));
  const int first_token = warp_index() * kRunTokens;
  await_inputs();

  Four inputs[kConvHistory + kRunTokens];
#pragma unroll
  for (int i = -kConvHistory; i < kRunTokens; ++i) {
    const int row = chunk.first_row + min(first_token + i, chunk.rows - 1);
    const int age = row - sequence.first_row + kConvHistory;
    inputs[kConvHistory + i] = i >= 0 || age >= kConvHistory ? segment.load(projected[row])
                               : sequence.read_slot >= 0
                                   ? segment.load(layer.conv_state(sequence.read_slot, age))
                                   : make_uint2(0, 0);
  }

  KeyTiles& keys =
      layer.key_tiles[blockIdx.y * layer.key_heads + (segment.is_value ? 0 : segment.head)];
  const int tile = segment.dim / kTileRows;
  char* const by_token =
      (segment.is_query ? keys.queries : keys.keys)[segment.is_value ? 0 : tile].bytes;
  uint32_t by_dim[kLaneChannels][kRunTokens / 2];
#pragma unroll
  for (int pair = 0; pair < kRunTokens / 2; ++pair) {
    float out[2][kLaneChannels];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_token + 2 * pair + i;
      segment.convolve(&inputs[2 * pair + i], out[i]);
      for (float& value : out[i]) value = token < chunk.rows ? value : 0;
      if (segment.is_value) continue;
      store_as(by_token + offset_in_tile(token, segment.dim % kTileRows * 2),
               make_uint2(narrow_pair<kChunkHalf>(out[i][0], out[i][1]),
                          narrow_pair<kChunkHalf>(out[i][2], out[i][3])));
    }
    for (int i = 0; i < kLaneChannels; ++i)
      by_dim[i][pair] = narrow_pair<kChunkHalf>(out[0][i], out[1][i]);
  }

  if (segment.is_query || (segment.is_value && segment.dim >= layer.padded_value_dim())) return;
  const int value_tile = segment.head * layer.padded_value_dim() / kTileRows + tile;
  char* const target =
      segment.is_value
          ? layer.value_tiles[blockIdx.y * layer.value_tiles_per_chunk() + value_tile].bytes
          : keys.keys_by_dim[tile].bytes;
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    const int dim = segment.dim % kTileRows + i;
    const int row = segment.is_value ? tile_row_of_output(dim) : dim;
    for (int pair = 0; pair < kRunTokens / 2; pair += 4) {
      const uint32_t* words = &by_dim[i][pair];
      store_as(target + offset_in_tile(row, 2 * first_token + 4 * pair),
               make_uint4(words[0], words[1], words[2], words[3]));
    }
  }
}

bool is_aligned(const DeltaView& layer) {
  return layer.key_dim % kLaneChannels == 0 && layer.value_dim % kLaneChannels == 0;
}

}  // namespace

void convolve_tokens(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                     Rows<Bf16> projected) {
  const Grid grid = {
      .blocks = dim3(ceil_div(Segment<true>::count(layer), kConvWarps), step.sequences),
      .threads = kConvWarps * kWarp};
  launch(gpu, is_aligned(layer) ? convolve_tokens_kernel<true> : convolve_tokens_kernel<false>,
         grid, step, layer, projected);
}

void convolve_chunks(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                     Rows<Bf16> projected) {
  const Grid grid = {.blocks = dim3(Segment<true>::count(layer), step.chunks),
                     .threads = kConvWarps * kWarp};
  launch(gpu, is_aligned(layer) ? convolve_chunks_kernel<true> : convolve_chunks_kernel<false>,
         grid, step, layer, projected);
}

}  // namespace sluice::cuda
