// What attention does to each token on its own, before and after the products.

#include <numbers>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/encode_row.cuh"

namespace sluice::cuda {
namespace {

constexpr int kMaxRopePairs = 128;

// A NaN stays one.
__device__ float clipped(const AttentionView& layer, float x) {
  return layer.clip > 0 && fabsf(x) > layer.clip ? copysignf(layer.clip, x) : x;
}

// Heads are numbered through the queries', the keys' and the values'.
__device__ const Bf16* head_in(const AttentionView& layer, const Bf16* row, int head) {
  const int queries = min(head, layer.heads);
  return row + queries * layer.query_stride() + (head - queries) * layer.head_dim;
}

__device__ float mean_square_of_heads(const AttentionView& layer, const Bf16* row, int first,
                                      int count) {
  float squares = 0;
#pragma unroll 1
  for (int i = thread_index(); i < count * layer.head_dim; i += block_threads()) {
    const float x = widen(head_in(layer, row, first + i / layer.head_dim)[i % layer.head_dim]);
    squares += x * x;
  }
  return block_reduce(squares, Sum()) / static_cast<float>(count * layer.head_dim);
}

// A page keeps eight tokens of a value in 16 bytes. If this step brings all eight, their blocks
// share the work of storing them whole.
__device__ void store_values(const AttentionView& layer, const SequenceInfo& sequence,
                             Rows<Bf16> projected, int row, int position, int page) {
  const int place = position % kPageTokens;
  const int first_row = row - place % kOctet;
  const int end_row = sequence.first_row + sequence.rows;
  const bool whole = first_row >= sequence.first_row && first_row + kOctet <= end_row;
  // A new page may hold another sequence's NaN, which a weight of zero would not hide.
  const bool clears_rest = row == end_row - 1 && position - place >= sequence.first_position;

  const int cols = layer.kv_heads * layer.head_dim;
  const int share = round_up(ceil_div(cols, kOctet), kWarp);
  const auto value = [&](int of_row, int col) {
    return clipped(layer,
                   widen(head_in(layer, projected[of_row], layer.heads + layer.kv_heads)[col]));
  };
  const auto target = [&](int col, int of_place) {
    return layer.keys(page, col / layer.head_dim) + layer.half_page_bytes() +
           offset_in_tile(col % layer.head_dim, 2 * of_place);
  };
  const int first_col = whole ? place % kOctet * share : 0;
  const int end_col = whole ? min(cols, first_col + share) : cols;
#pragma unroll 1
  for (int col = first_col + thread_index(); col < end_col; col += block_threads()) {
    if (whole) {
      Octet values;
      for (int i = 0; i < kOctet; ++i) values[i] = value(first_row + i, col);
      store_as(target(col, place - place % kOctet), narrow(values));
    } else {
      store_as(target(col, place), narrow(value(row, col)));
    }
  }
#pragma unroll 1
  for (int col = thread_index(); clears_rest && col < cols; col += block_threads()) {
    for (int later = place + 1; later < kPageTokens; later += later % kOctet == 0 ? kOctet : 1) {
      later % kOctet == 0 ? store_as(target(col, later), make_uint4(0, 0, 0, 0))
                          : store_as(target(col, later), Bf16{0});
    }
  }
}

// A thread takes eight values of a head of queries or keys, and a head lies within a warp.
template <int kDim>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    prepare_heads_kernel(StepView step, AttentionView layer, Rows<Bf16> projected) {
  constexpr int kLanes = kDim / kOctet;
  __shared__ float2 turns[kMaxRopePairs];
  const auto row = static_cast<int>(blockIdx.x);
  const RowInfo info = step.row_info[row];
  const SequenceInfo sequence = step.sequence_info[info.sequence];
  const int page = step.lists[sequence.first_page + info.position / kPageTokens];
  const int pairs = layer.rope_pairs;
  for (int pair = thread_index(); pair < pairs; pair += block_threads()) {
    const int axis = layer.rope_axes != nullptr ? layer.rope_axes[pair] : 0;
    const int position = axis == 0   ? info.rotary_time
                         : axis == 1 ? info.rotary_height
                                     : info.rotary_width;
    // Whole turns are taken off in FP64, which is exact enough and far shorter than sinf's way.
    const double angle = static_cast<float>(position) * layer.rope_frequencies[pair];
    const double turned = angle * (0.5 * std::numbers::inv_pi);
    const auto half_turns = static_cast<float>(2 * (turned - rint(turned)));
    turns[pair] =
        make_float2(cospif(half_turns) * layer.rope_scale, sinpif(half_turns) * layer.rope_scale);
  }
  if (layer.qk_norm != QkNorm::kNone) {
    prefetch_floats(layer.q_norm, kDim);
    prefetch_floats(layer.k_norm, kDim);
  }
  __syncthreads();
  await_inputs();

  const bool whole = layer.qk_norm == QkNorm::kWholeProjection;
  float whole_means[2] = {};
#pragma unroll 1
  for (int keys = 0; whole && keys < 2; ++keys) {
    const float mean = mean_square_of_heads(layer, projected[row], keys * layer.heads,
                                            keys == 0 ? layer.heads : layer.kv_heads);
    (keys == 0 ? whole_means[0] : whole_means[1]) = mean;
  }
  const int dim = thread_index() % kLanes * kOctet;
  float* const own_head =
      reinterpret_cast<float*>(ptx::dynamic_shared()) + thread_index() / kLanes * kDim;
#pragma unroll 1
  for (int first = 0; first < layer.heads + layer.kv_heads; first += block_threads() / kLanes) {
    const int head = first + thread_index() / kLanes;
    const bool exists = head < layer.heads + layer.kv_heads;
    const bool is_query = head < layer.heads;
    const int of_kind = is_query ? head : head - layer.heads;
    Octet x;
    load_octet(head_in(layer, projected[row], head) + dim, exists ? layer.head_dim - dim : 0, x);
    if (layer.qk_norm != QkNorm::kNone) {
      Octet weights;
      load_octet(
          (is_query ? layer.q_norm : layer.k_norm) + (whole && exists ? of_kind * kDim : 0) + dim,
          weights);
      float squares = 0;
      for (const float value : x) squares += value * value;
      const float head_mean =
          warp_reduce<kLanes>(squares, Sum()) / static_cast<float>(layer.head_dim);
      const float mean = !whole ? head_mean : is_query ? whole_means[0] : whole_means[1];
      for (int i = 0; i < kOctet; ++i) x[i] *= rsqrtf(mean + layer.norm_eps) * weights[i];
    }
    for (float& value : x) value = clipped(layer, value);

    __syncwarp();
    if (dim < 2 * pairs) store_octet(own_head + dim, x);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (dim + i >= 2 * pairs) break;
      const bool is_low = dim + i < pairs;
      const float2 turn = turns[is_low ? dim + i : dim + i - pairs];
      const float partner = own_head[is_low ? dim + i + pairs : dim + i - pairs];
      x[i] = x[i] * turn.x + (is_low ? -partner : partner) * turn.y;
    }
    if (is_query) {
      store_as(layer.queries + (int64_t{row} * layer.heads + head) * kDim + dim, narrow(x));
    } else if (exists && sequence.stored_keys == 0) {
      char* const tile = layer.keys(page, of_kind) + 2 * dim / kLineBytes * kTileBytes;
      store_as(tile + offset_in_tile(info.position % kPageTokens, 2 * dim % kLineBytes), narrow(x));
    }
  }
  if (sequence.stored_keys == 0) store_values(layer, sequence, projected, row, info.position, page);
}

__global__ void __launch_bounds__(kMaxRowThreads)
    merge_kernel(StepView step, AttentionView layer, Rows<Bf16> projected, EncodedRows out) {
  const auto row = static_cast<int>(blockIdx.x);
  const RowInfo info = step.row_info[row];
  const SequenceInfo sequence = step.sequence_info[info.sequence];
  const int splits =
      sequence.last_key(row - sequence.first_row) / kPageTokens / sequence.pages_per_split() + 1;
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
      const int64_t query =
          int64_t{sequence.split_row(split, row - sequence.first_row)} * layer.heads + head;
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
  Grid grid = row_grid(gpu, step.rows, (layer.heads + layer.kv_heads) * layer.padded_dim);
  grid.shared_bytes = grid.threads * static_cast<int>(sizeof(Octet));
  const auto kernel = layer.padded_dim == 64    ? prepare_heads_kernel<64>
                      : layer.padded_dim == 128 ? prepare_heads_kernel<128>
                                                : prepare_heads_kernel<256>;
  launch(gpu, kernel, grid, step, layer, projected);
}

void finish_attention(const Gpu& gpu, const StepView& step, const AttentionView& layer,
                      Rows<Bf16> projected, const EncodedRows& out) {
  launch(gpu, merge_kernel, row_grid(gpu, step.rows, out.values.cols), step, layer, projected, out);
}

}  // namespace sluice::cuda
