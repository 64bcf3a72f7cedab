// What attention does to each token on its own, before and after the products.

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/encode_row.cuh"

namespace sluice::cuda {
namespace {

// One token's projected row in shared memory. Its heads are the queries', then the keys'.
class TokenHeads {
 public:
  static constexpr int extra_shared_bytes(const AttentionView& layer) {
    return (2 * layer.rope_pairs + layer.heads + layer.kv_heads) * 4;
  }

  __device__ TokenHeads(const AttentionView& layer, int stride)
      : layer_(layer),
        turns_(reinterpret_cast<float2*>(staged_row() + stride)),
        squares_(reinterpret_cast<float*>(turns_ + layer.rope_pairs)) {}

  __device__ void find_turns(int position) {
    for (int pair = thread_index(); pair < layer_.rope_pairs; pair += block_threads()) {
      float sine = 0;
      float cosine = 0;
      sincosf(static_cast<float>(position) * layer_.rope_frequencies[pair], &sine, &cosine);
      turns_[pair] = make_float2(cosine * layer_.rope_scale, sine * layer_.rope_scale);
    }
  }

  __device__ void load(const Bf16* row, int cols) {
    for_each_octet(cols, [&](int col) { store_as(staged_row() + col, load_as<uint4>(row + col)); });
    __syncthreads();
    for (int head = warp_index(); head < layer_.heads + layer_.kv_heads; head += block_warps()) {
      float squares = 0;
      for (int dim = lane_index(); dim < layer_.head_dim; dim += kWarp)
        squares += raw(head, dim) * raw(head, dim);
      squares = warp_reduce(squares, Sum());
      if (lane_index() == 0) squares_[head] = squares;
    }
    __syncthreads();
  }

  // Eight values of a head after the norm, the clip and RoPE. Padding is zero.
  __device__ void finished_octet(int head, int first_dim, Octet& values) const {
    const bool is_query = head < layer_.heads;
    const bool whole = layer_.qk_norm == QkNorm::kWholeProjection;
    const int first = !whole ? head : is_query ? 0 : layer_.heads;
    const int count = !whole ? 1 : is_query ? layer_.heads : layer_.kv_heads;
    float squares = 0;
    for (int other = first; other < first + count; ++other) squares += squares_[other];
    const float inverse_rms =
        rsqrtf(squares / static_cast<float>(count * layer_.head_dim) + layer_.norm_eps);
    const float* weights = is_query ? layer_.q_norm : layer_.k_norm;
    const auto normed = [&](int dim) {
      const float x = raw(head, dim);
      if (layer_.qk_norm == QkNorm::kNone) return clipped(x);
      return clipped(x * inverse_rms * weights[(head - first) * layer_.head_dim + dim]);
    };

    const int pairs = layer_.rope_pairs;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const int dim = first_dim + i;
      values[i] = dim < layer_.head_dim ? normed(dim) : 0;
      if (dim >= 2 * pairs) continue;
      const float2 turn = turns_[dim < pairs ? dim : dim - pairs];
      const float partner = normed(dim < pairs ? dim + pairs : dim - pairs);
      values[i] = values[i] * turn.x + (dim < pairs ? -partner : partner) * turn.y;
    }
  }

  __device__ float value(int kv_head, int dim) const {
    return clipped(raw(layer_.heads + layer_.kv_heads + kv_head, dim));
  }

 private:
  __device__ float raw(int head, int dim) const {
    const int queries = min(head, layer_.heads);
    return widen(
        staged_row()[queries * layer_.query_stride() + (head - queries) * layer_.head_dim + dim]);
  }

  // A NaN stays one.
  __device__ float clipped(float x) const {
    return layer_.clip > 0 && fabsf(x) > layer_.clip ? copysignf(layer_.clip, x) : x;
  }

  const AttentionView& layer_;
  float2* turns_;
  float* squares_;
};

__global__ void __launch_bounds__(kMaxRowThreads)
    prepare_kernel(StepView step, const __grid_constant__ AttentionView layer,
                   Rows<Bf16> projected) {
  const auto row = static_cast<int>(blockIdx.x);
  const RowInfo info = step.row_info[row];
  const SequenceInfo sequence = step.sequence_info[info.sequence];
  const int page = step.lists[sequence.first_page + info.position / kPageTokens];
  const int place = info.position % kPageTokens;
  TokenHeads heads(layer, projected.stride());
  heads.find_turns(info.position);
  if (layer.qk_norm != QkNorm::kNone) {
    prefetch_floats(layer.q_norm, layer.head_dim);
    prefetch_floats(layer.k_norm, layer.head_dim);
  }
  await_inputs();
  heads.load(projected[row], projected.cols);

  for_each_octet((layer.heads + layer.kv_heads) * layer.padded_dim, [&](int col) {
    const int head = col / layer.padded_dim;
    const int dim = col % layer.padded_dim;
    Octet values;
    heads.finished_octet(head, dim, values);
    if (head < layer.heads) {
      store_as(layer.queries + int64_t{row} * layer.heads * layer.padded_dim + col, narrow(values));
    } else {
      char* const tile = layer.keys(page, head - layer.heads) + 2 * dim / kLineBytes * kTileBytes;
      store_as(tile + offset_in_tile(place, 2 * dim % kLineBytes), narrow(values));
    }
  });

  // A new page may hold another sequence's NaN, which a weight of zero would not hide.
  const bool ends_in_new_page = row == sequence.first_row + sequence.rows - 1 &&
                                info.position - place >= sequence.first_position;
  for (int col = thread_index(); col < layer.kv_heads * layer.head_dim; col += block_threads()) {
    const int kv_head = col / layer.head_dim;
    const int dim = col % layer.head_dim;
    char* const tiles = layer.keys(page, kv_head) + layer.half_page_bytes();
    store_as(tiles + offset_in_tile(dim, 2 * place), narrow(heads.value(kv_head, dim)));
    for (int later = place + 1; ends_in_new_page && later < kPageTokens;) {
      char* const target = tiles + offset_in_tile(dim, 2 * later);
      later % kOctet == 0 ? store_as(target, make_uint4(0, 0, 0, 0)) : store_as(target, Bf16{0});
      later += later % kOctet == 0 ? kOctet : 1;
    }
  }
}

__global__ void __launch_bounds__(kMaxRowThreads)
    finish_kernel(StepView step, AttentionView layer, Rows<Bf16> projected, EncodedRows out) {
  const auto row = static_cast<int>(blockIdx.x);
  const RowInfo info = step.row_info[row];
  const int splits =
      info.position / kPageTokens / layer.pages_per_split(step.sequence_info[info.sequence]) + 1;
  await_inputs();

  for_each_octet(layer.heads * layer.padded_dim, [&](int col) {
    const int head = col / layer.padded_dim;
    const int dim = col % layer.padded_dim;
    const int count = layer.head_dim - dim;
    Octet gate = {};
    if (layer.output_gate)
      load_octet(projected[row] + head * layer.query_stride() + layer.head_dim + dim, count, gate);

    Octet sums = {};
    float peak = -INFINITY;
    float total = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const int64_t query = (int64_t{split} * step.rows + row) * layer.heads + head;
      Octet average;
      widen(load_as<uint4>(layer.averages + query * layer.padded_dim + dim), average);
      const float log_weight = layer.log_weights[query];
      const float new_peak = fmaxf(peak, log_weight);
      const float fade = ptx::exp2_approx(peak - new_peak);
      const float weight = ptx::exp2_approx(log_weight - new_peak);
      peak = new_peak;
      total = total * fade + weight;
      for (int j = 0; j < kOctet; ++j) sums[j] = sums[j] * fade + weight * average[j];
    }
    for (int j = 0; j < kOctet; ++j)
      sums[j] *= __fdividef(layer.output_gate ? sigmoid(gate[j]) : 1, total);
    store_octet(staged_row() + head * layer.head_dim + dim, count, sums);
  });
  encode_staged_row(out, row);
}

}  // namespace

void prepare_attention(const Gpu& gpu, const StepView& step, const AttentionView& layer,
                       Rows<Bf16> projected) {
  const Grid grid = row_grid(gpu, step.rows, projected.cols, TokenHeads::extra_shared_bytes(layer));
  launch(gpu, prepare_kernel, grid, step, layer, projected);
}

void finish_attention(const Gpu& gpu, const StepView& step, const AttentionView& layer,
                      Rows<Bf16> projected, const EncodedRows& out) {
  launch(gpu, finish_kernel, row_grid(gpu, step.rows, out.values.cols), step, layer, projected,
         out);
}

}  // namespace sluice::cuda
