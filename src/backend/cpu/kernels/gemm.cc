#include <algorithm>
#include <type_traits>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/epilogue.h"
#include "backend/cpu/kernels/panels.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// How a panel is walked: every row passes over a chunk, while as much is prefetched further on.
struct PanelWalk {
  size_t chunk_bytes;
  size_t prefetch_distance;
  int ways = 1;  // panels, far apart, that take turns a chunk at a time
};

template <typename Format>
PanelWalk walk_for(int rows, size_t panel_bytes, size_t span_bytes) {
  // Interleaving gains nothing where a turn has to be a long span.
  if (kTuning.interleaves_panels && rows <= kStreamingRows<Format> && span_bytes <= 2 << 10) {
    const size_t turn_bytes = rows <= 2 ? 1 << 10 : 2 << 10;
    return {round_up(turn_bytes, span_bytes), turn_bytes, 2};
  }
  const size_t whole_panel = round_up(panel_bytes, span_bytes);
  // One of AMX's tiles of rows takes a single pass, with its weights prefetched into L2.
  if (runs_on_amx<Format>(rows) && rows <= kAmxTileRows) return {whole_panel, 16 << 10};
  if (rows <= kStreamingRows<Format>) return {whole_panel, kTuning.streaming_distance};
  const bool is_short = rows <= kTuning.memory_bound_tiles * Format::kMaxRows;
  const size_t wanted =
      TakesBlocks<Format> && kTuning.chunk_blocks > 0
          ? kPanelStepBytes<Format> * kBlockSteps * kTuning.chunk_blocks
          : std::min(is_short ? kTuning.short_chunk : kTuning.long_chunk, panel_bytes);
  const size_t chunk_bytes = round_up(wanted, span_bytes);
  return {chunk_bytes, chunk_bytes};
}

// Sums are [rows, kPanelWidth] for each panel.
template <typename Format>
class MatrixProduct {
 public:
  explicit MatrixProduct(const Gemm& gemm)
      : gemm_(gemm),
        matrix_(*gemm.matrix),
        panel_floats_(static_cast<size_t>(gemm.rows) * kPanelWidth),
        k_steps_(
            round_up(ceil_div(matrix_.cols, Format::kGroup), Scaled<Format> ? kBlockSteps : 1)),
        span_steps_(Scaled<Format> ? span_cols(matrix_.scaling) / Format::kGroup : 1),
        span_bytes_(span_steps_ * kPanelStepBytes<Format> +
                    kPanelWidth * span_scale_bytes(matrix_.scaling)),
        walk_(walk_for<Format>(gemm.rows, matrix_.panel_bytes, span_bytes_)),
        chunk_steps_(static_cast<int>(walk_.chunk_bytes / span_bytes_) * span_steps_),
        way_panels_(ceil_div(gemm.end_panel - gemm.first_panel, walk_.ways)) {}

  void multiply() const {
    const PanelWriter writer(gemm_);
    alignas(64) float totals[kMaxGemmRows * kPanelWidth];  // of each way
    alignas(64) float sums[kMaxGemmRows * kPanelWidth];
    // Integer sums are the same wherever they are cut.
    const int splits = kIsInt8 ? 1 : matrix_.splits;
    for (int first = gemm_.first_panel; first < gemm_.first_panel + way_panels_; ++first) {
      const int ways = ceil_div(gemm_.end_panel - first, way_panels_);
      for (int way = 0; way < ways; ++way) writer.prefetch(first + way * way_panels_);
      sum_steps(first, 0, splits == 1 ? k_steps_ : first_step(1), totals, panel_floats_);
      for (int split = 1; split < splits; ++split) {
        sum_steps(first, first_step(split), first_step(split + 1), sums, panel_floats_);
        add_sums(sums, ways * panel_floats_, totals);
      }
      for (int way = 0; way < ways; ++way)
        finish(writer, first + way * way_panels_, totals + way * panel_floats_);
    }
  }

  void sum_splits(int first_split, int end_split) const {
    for (int first = gemm_.first_panel; first < gemm_.first_panel + way_panels_; ++first) {
      for (int split = first_split; split < end_split; ++split) {
        sum_steps(first, first_step(split), first_step(split + 1), partial(first, split),
                  panel_floats_ * matrix_.splits * way_panels_);
      }
    }
  }

  void merge_splits() const {
    const PanelWriter writer(gemm_);
    for (int panel = gemm_.first_panel; panel < gemm_.end_panel; ++panel) {
      for (int split = 1; split < matrix_.splits; ++split)
        add_sums(partial(panel, split), panel_floats_, partial(panel, 0));
      finish(writer, panel, partial(panel, 0));
    }
  }

 private:
  static constexpr bool kIsInt8 = std::is_same_v<Format, Int8Format>;

  static void add_sums(const float* sums, size_t count, float* totals) {
    using Sum = std::conditional_t<kIsInt8, Words, Floats>;
    for (size_t i = 0; i < count; i += kLanes)
      store(load<Sum>(totals + i) + load<Sum>(sums + i), totals + i);
  }

  int first_step(int split) const {
    return std::min(split * matrix_.split_cols / Format::kGroup, k_steps_);
  }
  float* partial(int panel, int split) const {
    return gemm_.partials + panel_floats_ * (panel * matrix_.splits + split);
  }

  // Some K-steps of panel `first` and of those that take turns with it.
  __attribute__((noinline)) void sum_steps(int first, int begin, int end, float* first_sums,
                                           size_t way_stride) const {
    size_t offset = begin / span_steps_ * span_bytes_;
    for (int done = begin; done < end; done += chunk_steps_, offset += walk_.chunk_bytes) {
      const int steps = std::min(chunk_steps_, end - done);
      for (int panel = first, way = 0; panel < gemm_.end_panel; panel += way_panels_, ++way) {
        const std::byte* weights = matrix_.data[panel] + offset;
        const bool leads_on = gemm_.next != nullptr && gemm_.rows > kStreamingRows<Format> &&
                              panel + 1 == gemm_.end_panel && done + steps == k_steps_;
        multiply_panel<Format>(
            {.weights = weights,
             .k_steps = steps,
             .inputs = gemm_.inputs,
             .input_offset = sizeof(RowHeader) + static_cast<size_t>(done) * Format::kInputBytes,
             .rows = gemm_.rows,
             .sums = first_sums + way * way_stride,
             .sum_stride = kPanelWidth,
             .accumulate = done > begin,
             .upcoming = leads_on ? static_cast<const std::byte*>(gemm_.next)
                                  : weights + walk_.prefetch_distance,
             .scaling = matrix_.scaling});
      }
    }
  }

  void finish(const PanelWriter& writer, int panel, float* sums) const {
    if constexpr (requires { typename Format::Outlier; }) {
      for (int row = 0; row < gemm_.rows; ++row) {
        Format::add_outliers(matrix_.data[panel], gemm_.inputs[row], matrix_.cols,
                             sums + row * kPanelWidth);
      }
    }
    if constexpr (Scaled<Format>) writer.rescale(panel, Format::kFactor, sums);
    writer.write<kIsInt8>(panel, sums);
  }

  const Gemm& gemm_;
  const PackedMatrix& matrix_;
  size_t panel_floats_;
  int k_steps_;
  int span_steps_;  // a chunk is whole spans, if the format has them
  size_t span_bytes_;
  PanelWalk walk_;
  int chunk_steps_;
  int way_panels_;
};

template <typename Use>
void with_product(const Gemm& gemm, Use use) {
  switch (gemm.matrix->format) {
    case DType::kInt8:
      return use(MatrixProduct<Int8Format>(gemm));
    case DType::kBf16:
      return use(MatrixProduct<Bf16Format>(gemm));
    case DType::kF16:
      return use(MatrixProduct<F16Format>(gemm));
    case DType::kF32:
      return use(MatrixProduct<F32Format>(gemm));
    case DType::kFp8:
      return use(MatrixProduct<Fp8Format>(gemm));
    default:
      with_block_format(gemm.matrix->format, [&]<typename Format>(Format) {
        if constexpr (Format::Codes::kBits == 4) {
          if (gemm.matrix->scaling.subgroup == 16)
            return use(MatrixProduct<typename Format::InHalves>(gemm));
        }
        use(MatrixProduct<Format>(gemm));
      });
  }
}

}  // namespace

void gemm(const Gemm& gemm) {
  with_product(gemm, [](const auto& product) { product.multiply(); });
}

void sum_splits(const Gemm& gemm, int first, int end) {
  with_product(gemm, [&](const auto& product) { product.sum_splits(first, end); });
}

void merge_splits(const Gemm& gemm) {
  with_product(gemm, [](const auto& product) { product.merge_splits(); });
}

}  // namespace sluice::cpu::SLUICE_ISA
