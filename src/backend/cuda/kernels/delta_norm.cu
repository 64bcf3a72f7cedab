#include "backend/cuda/kernels/encode_row.cuh"
#include "backend/cuda/kernels/gated_delta.h"

namespace sluice::cuda {
namespace {

// Sixteen lanes take each head.
__global__ void __launch_bounds__(kMaxRowThreads)
    gated_norm_kernel(DeltaView layer, Rows<Bf16> projected, EncodedRows out) {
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

void finish_delta(const Gpu& gpu, const StepView& step, const DeltaView& layer,
                  Rows<Bf16> projected, const EncodedRows& out) {
  launch(gpu, gated_norm_kernel, row_grid(gpu, step.rows, out.values.cols), layer, projected, out);
}

}  // namespace sluice::cuda
