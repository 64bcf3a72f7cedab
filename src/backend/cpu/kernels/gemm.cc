#include <algorithm>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/tiles.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// How a panel is walked: every row passes over a chunk, while as much is prefetched further on.
struct Pace {
  size_t chunk_bytes;
  size_t prefetch_distance;
};

template <typename Format>
Pace pace_for(int rows, size_t panel_bytes, size_t span_bytes) {
  if (rows <= kStreamingRows<Format>) return {round_up(panel_bytes, span_bytes), 1 << 10};
  // AVX-512 tiles need the chunk in L1. Narrower ones are fed well enough by L2, and once
  // arithmetic is the limit they gain from longer loops.
  const bool from_l2 = kLanes < 16 && rows > 2 * Format::kMaxRows;
  const size_t wanted = std::min<size_t>(from_l2 ? 64 << 10 : 16 << 10, panel_bytes);
  const size_t chunk_bytes = round_up(wanted, span_bytes);
  return {chunk_bytes, chunk_bytes};
}

// Turns a panel's wrapped INT8 sums into floats, in place.
void dequantize(const Gemm& gemm, int panel, float* sums) {
  const uint32_t* output_terms = gemm.matrix->output_terms + panel * kPanelWidth;
  const float* scales = gemm.matrix->scales + panel * kPanelWidth;
  for (int row = 0; row < gemm.rows; ++row, sums += kPanelWidth) {
    const auto* header = reinterpret_cast<const RowHeader*>(gemm.inputs[row]);
    const uint32_t row_term = header->row_term;
    const float row_scale = header->scale;
    SLUICE_UNROLL
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      const Words exact = load<Words>(sums + i) - load<Words>(output_terms + i) - row_term;
      store(__builtin_convertvector(bits_as<Ints>(exact), Floats) * load(scales + i) * row_scale,
            sums + i);
    }
  }
}

// Applies what the tiles of a Scaled format leave out: its factor, and the scales of whole rows.
void rescale(const Gemm& gemm, int panel, float factor, float* sums) {
  const float* scales = gemm.matrix->scales;
  if (scales == nullptr && factor == 1) return;
  for (int i = 0; i < kPanelWidth; i += kLanes) {
    const Floats scale =
        (scales != nullptr ? load(scales + panel * kPanelWidth + i) : splat(1)) * factor;
    for (int row = 0; row < gemm.rows; ++row) {
      float* const sum = sums + row * kPanelWidth + i;
      store(load(sum) * scale, sum);
    }
  }
}

template <Epilogue kEpilogue>
void write_panel(const Gemm& gemm, int panel, const float* sums) {
  const int first = panel * kPanelWidth;
  const int width = gemm.matrix->rows - first;
  const float* bias = gemm.matrix->bias;
  const float scale = gemm.scale;
  for (int row = 0; row < gemm.rows; ++row, sums += kPanelWidth) {
    void* const output = gemm.outputs[row];
    SLUICE_UNROLL
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      const int count = width - i;
      const Floats sum = load(sums + i);
      const Floats y = (bias != nullptr ? sum + load(bias + first + i) : sum) * scale;
      if constexpr (kEpilogue == Epilogue::kStoreBf16) {
        store(to_bf16(y), static_cast<uint16_t*>(output) + first + i, count);
      } else {
        float* out = static_cast<float*>(output) + first + i;
        if constexpr (kEpilogue == Epilogue::kStore) store(y, out, count);
        if constexpr (kEpilogue == Epilogue::kAdd) store(load(out, count) + y, out, count);
        if constexpr (kEpilogue == Epilogue::kSwiglu) store(silu(load(out, count)) * y, out, count);
      }
    }
  }
}

void write_panel(const Gemm& gemm, int panel, const float* sums) {
  switch (gemm.epilogue) {
    case Epilogue::kStore:
      return write_panel<Epilogue::kStore>(gemm, panel, sums);
    case Epilogue::kAdd:
      return write_panel<Epilogue::kAdd>(gemm, panel, sums);
    case Epilogue::kSwiglu:
      return write_panel<Epilogue::kSwiglu>(gemm, panel, sums);
    case Epilogue::kStoreBf16:
      return write_panel<Epilogue::kStoreBf16>(gemm, panel, sums);
  }
}

template <typename Format>
void multiply(const Gemm& gemm) {
  const PackedMatrix& matrix = *gemm.matrix;
  // A chunk is whole spans, if the format has them.
  const int span_steps = Scaled<Format> ? span_cols(matrix.scaling) / Format::kGroup : 1;
  const size_t span_bytes =
      span_steps * kPanelStepBytes<Format> + kPanelWidth * span_scale_bytes(matrix.scaling);
  const int steps =
      round_up(ceil_div(matrix.cols, Format::kGroup), Scaled<Format> ? kBlockSteps : 1);
  const Pace pace = pace_for<Format>(gemm.rows, matrix.panel_bytes, span_bytes);
  const auto chunk_steps = static_cast<int>(pace.chunk_bytes / span_bytes) * span_steps;
  alignas(64) float sums[kMaxGemmRows * kPanelWidth];

  for (int panel = gemm.first_panel; panel < gemm.end_panel; ++panel) {
    const std::byte* weights = matrix.data[panel];
    for (int done = 0; done < steps; done += chunk_steps, weights += pace.chunk_bytes) {
      multiply_panel<Format>(
          {.weights = weights,
           .steps = std::min(chunk_steps, steps - done),
           .inputs = gemm.inputs,
           .input_offset = sizeof(RowHeader) + static_cast<size_t>(done) * Format::kInputBytes,
           .rows = gemm.rows,
           .sums = sums,
           .sum_stride = kPanelWidth,
           .accumulate = done > 0,
           .upcoming = weights + pace.prefetch_distance,
           .scaling = matrix.scaling});
    }
    if (matrix.format == DType::kInt8) dequantize(gemm, panel, sums);
    if constexpr (Scaled<Format>) rescale(gemm, panel, Format::kFactor, sums);
    write_panel(gemm, panel, sums);
  }
}

}  // namespace

void gemm(const Gemm& gemm) {
  switch (gemm.matrix->format) {
    case DType::kInt8:
      return multiply<Int8Format>(gemm);
    case DType::kBf16:
      return multiply<Bf16Format>(gemm);
    case DType::kF16:
      return multiply<F16Format>(gemm);
    case DType::kF32:
      return multiply<F32Format>(gemm);
    case DType::kFp8:
      return multiply<Fp8Format>(gemm);
    case DType::kInt4:
    case DType::kW4a8:
      return multiply<Int4Format>(gemm);
    case DType::kFp4:
      return multiply<Fp4Format>(gemm);
  }
}

void find_output_terms(const PackedMatrix& matrix, int panel) {
  constexpr std::byte kZeros[Int8Format::kInputBytes] = {};
  const RowPointers<1> inputs = {kZeros};
  Words sums[1][kPanelVectors] = {};
  const std::byte* weights = matrix.data[panel];
  for (size_t at = 0; at < matrix.panel_bytes; at += kPanelStepBytes<Int8Format>) {
    Int8Format::step(sums, weights + at, inputs, 0);
  }
  std::memcpy(matrix.output_terms + panel * kPanelWidth, sums, sizeof(sums));
}

}  // namespace sluice::cpu::SLUICE_ISA
