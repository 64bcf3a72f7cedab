#include <algorithm>
#include <limits>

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
Pace pace_for(int rows, size_t panel_bytes) {
  if (rows <= kStreamingRows<Format>) return {panel_bytes, 1 << 10};
  // AVX-512 tiles need the chunk in L1. Narrower ones are fed well enough by L2, and once
  // arithmetic is the limit they gain from longer loops.
  const bool from_l2 = kLanes < 16 && rows > 2 * Format::kMaxRows;
  const size_t chunk_bytes = std::min<size_t>(from_l2 ? 64 << 10 : 16 << 10, panel_bytes);
  return {chunk_bytes, chunk_bytes};
}

// An encoded row is this, then its values, padded with zeros to a whole vector.
struct alignas(64) RowHeader {
  float scale;
  uint32_t row_term;
};

float peak_magnitude(const float* row, int cols) {
  // Magnitudes order like their bits, with infinity and NaN on top.
  Ints peak{};
  for (int i = 0; i < cols; i += kLanes)
    peak = max(peak, load<Ints>(row + i, cols - i) & 0x7FFFFFFF);
  return bits_as<float>(max_lane(peak));
}

// The vector form of `quantize_int8`.
void encode_int8(const float* row, int cols, std::byte* encoded) {
  const float peak = peak_magnitude(row, cols);
  const bool finite = peak <= std::numeric_limits<float>::max();
  const bool zero = !finite || peak < kSmallestInt8Peak;
  const float multiplier = zero ? 0 : 127 / peak;

  auto* codes = reinterpret_cast<Int8Format::Input*>(encoded + sizeof(RowHeader));
  Words row_term{};
  for (int i = 0; i < cols; i += kLanes) {
    const Floats shifted = load(row + i, zero ? 0 : cols - i) * multiplier + kRoundingShift;
    const Ints rounded = bits_as<Ints>(shifted) - bits_as<int32_t>(kRoundingShift);
    row_term += bits_as<Words>(Int8Format::store_inputs(rounded, codes + i));
  }
  auto* header = reinterpret_cast<RowHeader*>(encoded);
  header->scale = !finite ? std::numeric_limits<float>::quiet_NaN() : zero ? 0 : peak / 127;
  header->row_term = sum_lanes(row_term);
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
  const Pace pace = pace_for<Format>(gemm.rows, matrix.panel_bytes);
  const int steps = ceil_div(matrix.cols, Format::kGroup);
  const auto chunk_steps = static_cast<int>(pace.chunk_bytes / kPanelStepBytes<Format>);
  alignas(64) float sums[kMaxGemmRows * kPanelWidth];

  for (int panel = gemm.first_panel; panel < gemm.end_panel; ++panel) {
    const std::byte* weights = matrix.data + panel * matrix.panel_bytes;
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
           .upcoming = weights + pace.prefetch_distance});
    }
    if (matrix.format == DType::kInt8) dequantize(gemm, panel, sums);
    write_panel(gemm, panel, sums);
  }
}

}  // namespace

size_t encoded_bytes(DType format, int cols) {
  const size_t value_bytes = format == DType::kInt8   ? sizeof(Int8Format::Input)
                             : format == DType::kBf16 ? Bf16Format::kInputBytes / Bf16Format::kGroup
                                                      : sizeof(float);
  return sizeof(RowHeader) + round_up(round_up(cols, kLanes) * value_bytes, sizeof(RowHeader));
}

void encode(DType format, const float* row, int cols, std::byte* encoded) {
  if (format == DType::kInt8) return encode_int8(row, cols, encoded);
  std::byte* values = encoded + sizeof(RowHeader);
  for (int i = 0; i < cols; i += kLanes) {
    const Floats inputs = load(row + i, cols - i);
    if (format == DType::kBf16) {
      Bf16Format::store_inputs(inputs, values, i);
    } else {
      store(inputs, values + i * sizeof(float));
    }
  }
}

void encode_int8_wire(const std::byte* wire, int cols, std::byte* encoded) {
  auto* codes = reinterpret_cast<Int8Format::Input*>(encoded + sizeof(RowHeader));
  Words row_term{};
  for (int i = 0; i < cols; i += kLanes) {
    row_term += bits_as<Words>(Int8Format::store_inputs(widen(load<Bytes>(wire + i)), codes + i));
  }
  auto* header = reinterpret_cast<RowHeader*>(encoded);
  header->scale = load<float>(wire + wire_row_bytes(WireFormat::kInt8, cols) - sizeof(float));
  header->row_term = sum_lanes(row_term);
}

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
  }
}

void find_output_terms(const PackedMatrix& matrix, int panel) {
  constexpr std::byte kZeros[Int8Format::kInputBytes] = {};
  const RowPointers<1> inputs = {kZeros};
  Words sums[1][kPanelVectors] = {};
  const std::byte* weights = matrix.data + panel * matrix.panel_bytes;
  for (size_t at = 0; at < matrix.panel_bytes; at += kPanelStepBytes<Int8Format>) {
    Int8Format::step(sums, weights + at, inputs, 0);
  }
  std::memcpy(matrix.output_terms + panel * kPanelWidth, sums, sizeof(sums));
}

}  // namespace sluice::cpu::SLUICE_ISA
