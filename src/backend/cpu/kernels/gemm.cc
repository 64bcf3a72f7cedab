#include <algorithm>
#include <type_traits>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/panels.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// How a panel is walked: every row passes over a chunk, while as much is prefetched further on.
struct PanelWalk {
  size_t chunk_bytes;
  size_t prefetch_distance;
  int ways = 1;  // panels, far apart, that take turns a chunk at a time
};

// Zen 3 reads two interleaved runs of memory faster than one. No such gain is known on newer
// cores, or where a turn has to be a long span.
#if defined(SLUICE_PLAIN_AVX2)
constexpr bool kInterleavesPanels = true;
#else
constexpr bool kInterleavesPanels = false;
#endif

template <typename Format>
PanelWalk walk_for(int rows, size_t panel_bytes, size_t span_bytes) {
  if (kInterleavesPanels && rows <= kStreamingRows<Format> && span_bytes <= 2 << 10) {
    const size_t turn_bytes = rows <= 2 ? 1 << 10 : 2 << 10;
    return {round_up(turn_bytes, span_bytes), turn_bytes, 2};
  }
  const size_t whole_panel = round_up(panel_bytes, span_bytes);
  // One of AMX's tiles of rows takes a single pass, with its weights prefetched into L2.
  if (runs_on_amx<Format>(rows) && rows <= kAmxTileRows) return {whole_panel, 16 << 10};
  if (rows <= kStreamingRows<Format>) return {whole_panel, kLanes == 16 ? 4 << 10 : 2 << 10};
  // Blocks are expanded a few at a time, so a longer chunk would gain nothing.
  if (kPrefetchesIntoL1 && TakesBlocks<Format>) {
    const size_t chunk_bytes = round_up<size_t>(8 << 10, span_bytes);
    return {chunk_bytes, chunk_bytes};
  }
  // L2 feeds the tiles well enough, and once arithmetic is the limit they gain from long loops.
  const size_t longest = kLanes == 16 ? 128 << 10 : 64 << 10;
  const size_t shortest = kLanes == 16 ? 32 << 10 : 16 << 10;
  // Zen 5 multiplies fast, and the Xeons that lack BF16 read slowly, so memory binds for longer.
  const int waiting_tiles = kPrefetchesIntoL1 ? 12 : kLanes == 16 && !kHasBf16Dot ? 4 : 2;
  const int waiting_rows = waiting_tiles * Format::kMaxRows;
  const size_t wanted = std::min(rows > waiting_rows ? longest : shortest, panel_bytes);
  const size_t chunk_bytes = round_up(wanted, span_bytes);
  return {chunk_bytes, chunk_bytes};
}

// Applies what the tiles of a Scaled format leave out: its factor, and the scales of whole rows of
// weights or of inputs.
void rescale(const Gemm& gemm, int panel, float factor, float* sums) {
  const float* scales = gemm.matrix->scales;
  const bool scales_inputs = gemm.matrix->format == DType::kW4a8;
  if (scales == nullptr && factor == 1 && !scales_inputs) return;
  for (int row = 0; row < gemm.rows; ++row, sums += kPanelWidth) {
    const auto* block = reinterpret_cast<const InputBlock*>(gemm.inputs[row] + sizeof(RowHeader));
    const float row_factor = scales_inputs ? factor * block->scale : factor;
    SLUICE_UNROLL
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      const Floats scale = scales != nullptr ? load(scales + panel * kPanelWidth + i) : splat(1);
      store(load(sums + i) * (scale * row_factor), sums + i);
    }
  }
}

// `sums` are floats or, with `kIsInt8`, wrapped integers.
template <bool kIsInt8, Epilogue kEpilogue>
void write_panel(const Gemm& gemm, int panel, const float* sums) {
  using Value = std::conditional_t<kEpilogue == Epilogue::kStoreBf16, uint16_t, float>;
  const PackedMatrix& matrix = *gemm.matrix;
  const int first = panel * kPanelWidth;
  const int width = matrix.rows - first;
  const float* const bias = matrix.bias;
  const float scale = gemm.scale;
  Floats output_scales[kPanelVectors] = {};
  if constexpr (kIsInt8) std::memcpy(output_scales, matrix.scales + first, sizeof(output_scales));
  const bool has_next = panel + 1 < gemm.end_panel;
  for (int row = 0; row < gemm.rows; ++row, sums += kPanelWidth) {
    auto* const output = static_cast<Value*>(gemm.outputs[row]);
    // A wide matrix's rows of output are too many and too far apart for the core to foresee.
    if (has_next && (kEpilogue != Epilogue::kStoreBf16 || kLanes == 16)) {
      for (size_t i = 0; i < kPanelWidth; i += 64 / sizeof(Value))
        __builtin_prefetch(output + first + kPanelWidth + i, 1, 2);
    }
    const auto* header = reinterpret_cast<const RowHeader*>(gemm.inputs[row]);
    const uint32_t offset_term = kIsInt8 ? header->offset_term : 0;
    const float row_scale = kIsInt8 ? header->scale : 0;
    SLUICE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int i = v * kLanes;
      Floats sum = load(sums + i);
      if constexpr (kIsInt8) {
        const auto exact = bits_as<Ints>(bits_as<Words>(sum) - offset_term);
        sum = __builtin_convertvector(exact, Floats) * output_scales[v] * row_scale;
      }
      const Floats y = (bias != nullptr ? sum + load(bias + first + i) : sum) * scale;
      const int count = width - i;
      if constexpr (kEpilogue == Epilogue::kStoreBf16) {
        store(to_bf16_quickly(y), output + first + i, count);
      } else {
        float* out = output + first + i;
        if constexpr (kEpilogue == Epilogue::kStore) store(y, out, count);
        if constexpr (kEpilogue == Epilogue::kAdd) store(load(out, count) + y, out, count);
        if constexpr (kEpilogue == Epilogue::kSwiglu) store(silu(load(out, count)) * y, out, count);
      }
    }
  }
}

template <bool kIsInt8>
void write_panel(const Gemm& gemm, int panel, const float* sums) {
  switch (gemm.epilogue) {
    case Epilogue::kStore:
      return write_panel<kIsInt8, Epilogue::kStore>(gemm, panel, sums);
    case Epilogue::kAdd:
      return write_panel<kIsInt8, Epilogue::kAdd>(gemm, panel, sums);
    case Epilogue::kSwiglu:
      return write_panel<kIsInt8, Epilogue::kSwiglu>(gemm, panel, sums);
    case Epilogue::kStoreBf16:
      return write_panel<kIsInt8, Epilogue::kStoreBf16>(gemm, panel, sums);
  }
}

template <typename Format>
void multiply(const Gemm& gemm) {
  const PackedMatrix& matrix = *gemm.matrix;
  // A chunk is whole spans, if the format has them.
  const int span_steps = Scaled<Format> ? span_cols(matrix.scaling) / Format::kGroup : 1;
  const size_t span_bytes =
      span_steps * kPanelStepBytes<Format> + kPanelWidth * span_scale_bytes(matrix.scaling);
  const int k_steps =
      round_up(ceil_div(matrix.cols, Format::kGroup), Scaled<Format> ? kBlockSteps : 1);
  const PanelWalk walk = walk_for<Format>(gemm.rows, matrix.panel_bytes, span_bytes);
  const auto chunk_k_steps = static_cast<int>(walk.chunk_bytes / span_bytes) * span_steps;
  alignas(64) float all_sums[kMaxGemmRows * kPanelWidth];  // [ways, rows, kPanelWidth]

  const int way_panels = ceil_div(gemm.end_panel - gemm.first_panel, walk.ways);
  for (int first = gemm.first_panel; first < gemm.first_panel + way_panels; ++first) {
    size_t offset = 0;
    for (int done = 0; done < k_steps; done += chunk_k_steps, offset += walk.chunk_bytes) {
      const bool is_last_chunk = done + chunk_k_steps >= k_steps;
      float* sums = all_sums;
      for (int panel = first; panel < gemm.end_panel; panel += way_panels) {
        const std::byte* weights = matrix.data[panel] + offset;
        const bool leads_on = gemm.next != nullptr && gemm.rows > kStreamingRows<Format> &&
                              panel + 1 == gemm.end_panel && is_last_chunk;
        multiply_panel<Format>(
            {.weights = weights,
             .k_steps = std::min(chunk_k_steps, k_steps - done),
             .inputs = gemm.inputs,
             .input_offset = sizeof(RowHeader) + static_cast<size_t>(done) * Format::kInputBytes,
             .rows = gemm.rows,
             .sums = sums,
             .sum_stride = kPanelWidth,
             .accumulate = done > 0,
             .upcoming = leads_on ? static_cast<const std::byte*>(gemm.next)
                                  : weights + walk.prefetch_distance,
             .scaling = matrix.scaling});
        if (is_last_chunk) {
          if constexpr (requires { typename Format::Outlier; }) {
            for (int row = 0; row < gemm.rows; ++row) {
              Format::add_outliers(matrix.data[panel], gemm.inputs[row], matrix.cols,
                                   sums + row * kPanelWidth);
            }
          }
          if constexpr (Scaled<Format>) rescale(gemm, panel, Format::kFactor, sums);
          write_panel<std::is_same_v<Format, Int8Format>>(gemm, panel, sums);
        }
        sums += gemm.rows * kPanelWidth;
      }
    }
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
    default:
      with_block_format(gemm.matrix->format, [&]<typename Format>(Format) {
        if constexpr (Format::Codes::kBits == 4) {
          if (gemm.matrix->scaling.subgroup == 16) return multiply<typename Format::InHalves>(gemm);
        }
        multiply<Format>(gemm);
      });
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
