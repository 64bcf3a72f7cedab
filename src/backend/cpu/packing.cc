#include "backend/cpu/packing.h"

#include <algorithm>
#include <cstring>

#include "base/hadamard.h"

namespace sluice::cpu {
namespace {

// Xor with this adds the offset to each byte, or takes it off.
uint32_t offsets_of(const Kernels& kernels, DType format) {
  return format == DType::kInt8 ? kernels.int8_offset * 0x01010101U : 0;
}

// Plain formats have one span, with no scales.
int span_cols_of(const PackedMatrix& matrix) {
  return has_spans(matrix.format) ? span_cols(matrix.scaling) : matrix.cols;
}

int scales_per_span(const PackedMatrix& matrix) {
  return matrix.scaling.group > 0 ? matrix.scaling.per_group() : 0;
}

template <typename T>
T* allocate_zeros(Arena& arena, size_t count) {
  auto* values = reinterpret_cast<T*>(arena.allocate(count * sizeof(T)));
  std::fill_n(values, count, T());
  return values;
}

PackedMatrix allocate(Context& context, const Weight& weight) {
  const int width = context.kernels.panel_width;
  const DType format = weight.format;
  PackedMatrix matrix;
  matrix.format = format;
  matrix.scaling = weight.scaling();
  matrix.rotation = weight.rotation;
  matrix.rows = weight.rows;
  matrix.cols = weight.cols;
  matrix.panels = ceil_div(weight.rows, width);
  split_sums(matrix, kSplitCols);
  const int granule = format == DType::kInt8 ? 8 : 1;  // AVX2 takes two units at a time
  const int padded = round_up(weight.cols, has_spans(format) ? kScaleBlock : granule);
  const auto code_bytes = round_up<int64_t>(row_bytes(format, padded), unit_bytes(format));
  const int spans = ceil_div(weight.cols, span_cols_of(matrix));
  matrix.panel_bytes = width * (code_bytes + spans * span_scale_bytes(matrix.scaling));

  const size_t outputs = round_up(weight.rows, width);
  if (is_quantized(format) && matrix.scaling.group == 0) {
    matrix.scales = allocate_zeros<float>(context.tables(), outputs);
  }
  if (weight.bias) {
    matrix.bias = allocate_zeros<float>(context.tables(), outputs);
    std::ranges::copy(weight.bias->read_floats(), matrix.bias);
  }
  matrix.data = allocate_zeros<std::byte*>(context.tables(), matrix.panels);
  for (int node = 0; node < context.pool.nodes(); ++node) {
    const Range share = Range::part_of(matrix.panels, context.pool.nodes(), node);
    std::byte* next = context.weights_of(node).allocate(share.size * matrix.panel_bytes);
    for (int panel = share.first; panel < share.end(); ++panel, next += matrix.panel_bytes)
      matrix.data[panel] = next;
  }
  return matrix;
}

// Some rows of a matrix, as `Weight::read` gives them.
struct ReadRows {
  const std::byte* values;
  const float* scales;
  int count;
  size_t stride;
  int row_scales;
};

// Four words from each of four rows, to four rows of `out`.
void transpose_words(const std::byte* in, size_t in_stride, uint32_t flip, uint32_t* out,
                     size_t out_stride) {
  using Four = uint32_t __attribute__((vector_size(16)));
  Four rows[4];
  for (size_t i = 0; i < 4; ++i) std::memcpy(&rows[i], in + i * in_stride, sizeof(Four));
  for (int round = 0; round < 2; ++round) {
    const Four mixed[4] = {__builtin_shufflevector(rows[0], rows[2], 0, 4, 1, 5),
                           __builtin_shufflevector(rows[0], rows[2], 2, 6, 3, 7),
                           __builtin_shufflevector(rows[1], rows[3], 0, 4, 1, 5),
                           __builtin_shufflevector(rows[1], rows[3], 2, 6, 3, 7)};
    std::ranges::copy(mixed, rows);
  }
  for (size_t i = 0; i < 4; ++i) {
    rows[i] ^= flip;
    std::memcpy(out + i * out_stride, &rows[i], sizeof(Four));
  }
}

// `bytes` of each row from `first` on, to [units, width], a Unit being what stands together of one
// output.
template <typename Unit>
void interleave(const ReadRows& rows, size_t first, size_t bytes, int width, Unit flip,
                std::byte* out) {
  constexpr size_t kBlock = 64 / sizeof(Unit);  // a cache line of each row at a time
  auto* const panel = reinterpret_cast<Unit*>(out);
  const std::byte* const values = rows.values + first;
  const size_t stride = rows.stride;
  const int count = rows.count;
  const size_t whole = bytes / sizeof(Unit);
  const size_t tail_bytes = bytes % sizeof(Unit);
  if (count < width) std::fill_n(panel, ceil_div(bytes, sizeof(Unit)) * width, flip);
  const auto copy = [&](int row, size_t unit, size_t size) {
    Unit value = 0;
    std::memcpy(&value, values + row * stride + unit * sizeof(Unit), size);
    panel[unit * width + row] = value ^ flip;
  };
  for (size_t block = 0; block < whole; block += kBlock) {
    const size_t end = std::min(whole, block + kBlock);
    int row = 0;
    if constexpr (sizeof(Unit) == sizeof(uint32_t)) {
      for (; row + 4 <= count && end % 4 == 0; row += 4) {
        for (size_t unit = block; unit < end; unit += 4) {
          transpose_words(values + row * stride + unit * sizeof(Unit), stride, flip,
                          panel + unit * width + row, width);
        }
      }
    }
    for (; row < count; ++row) {
      for (size_t unit = block; unit < end; ++unit) copy(row, unit, sizeof(Unit));
    }
  }
  for (int row = 0; tail_bytes > 0 && row < count; ++row) copy(row, whole, tail_bytes);
}

void pack_panel(const Kernels& kernels, const ReadRows& rows, const PackedMatrix& matrix,
                int panel) {
  const int width = kernels.panel_width;
  const DType format = matrix.format;
  const int span = span_cols_of(matrix);
  if (matrix.scales != nullptr) std::copy_n(rows.scales, rows.count, matrix.scales + panel * width);

  const int per_span = scales_per_span(matrix);
  const float* next_scale = rows.scales;
  std::byte* out = matrix.data[panel];
  if (has_spans(format) && matrix.cols % kScaleBlock != 0) std::memset(out, 0, matrix.panel_bytes);
  for (int first = 0; first < matrix.cols; first += span) {
    for (int index = 0; index < per_span; ++index, ++next_scale) {
      float scales[kMaxPanelWidth];
      for (int row = 0; row < rows.count; ++row) scales[row] = next_scale[row * rows.row_scales];
      std::fill(scales + rows.count, scales + width, 0);
      encode_scales(matrix.scaling.type_at(index), scales, width, out);
      out += width * scale_bytes(matrix.scaling.type_at(index));
    }
    const size_t start = row_bytes(format, first);
    const size_t bytes = row_bytes(format, std::min(span, matrix.cols - first));
    if (unit_bytes(format) == sizeof(uint16_t)) {
      interleave<uint16_t>(rows, start, bytes, width, 0, out);
    } else {
      interleave<uint32_t>(rows, start, bytes, width, offsets_of(kernels, format), out);
    }
    out += width * bytes;
  }
}

// Some panels that are read together.
struct Strip {
  int rows(const Kernels& kernels) const { return panels * kernels.panel_width; }
  size_t stride() const { return row_bytes(matrix->format, matrix->cols); }
  int row_scales() const { return matrix->scaling.per_row(matrix->cols); }

  const Weight* weight;
  const PackedMatrix* matrix;
  int first_panel;
  int panels;
};

void add_strips(Context& context, const Weight& weight, const PackedMatrix& matrix, Range share,
                std::vector<Strip>& strips) {
  const int64_t stored_panel = context.kernels.panel_width * row_bytes(weight.stored, weight.cols);
  const int64_t wanted = weight.is_transposed ? kTransposedReadBytes / stored_panel : 1;
  const auto limit = static_cast<int>(std::clamp<int64_t>(wanted, 1, matrix.panels));
  for (int first = share.first; first < share.end(); first += limit) {
    const Strip strip = {&weight, &matrix, first, std::min(limit, share.end() - first)};
    context.reserve_scratch(strip.rows(context.kernels) *
                            (strip.stride() + strip.row_scales() * sizeof(float)));
    strips.push_back(strip);
  }
}

void pack_strip(const Kernels& kernels, const Strip& strip, float* scratch) {
  const int width = kernels.panel_width;
  const int first = strip.first_panel * width;
  const int count = std::min(strip.rows(kernels), strip.weight->rows - first);
  const size_t stride = strip.stride();
  const int row_scales = strip.row_scales();
  auto* values = reinterpret_cast<std::byte*>(scratch + strip.rows(kernels) * row_scales);
  strip.weight->read(first, count, values, scratch);
  for (int row = 0; row < count; row += width) {
    pack_panel(kernels,
               {values + row * stride, scratch + row * row_scales, std::min(width, count - row),
                stride, row_scales},
               *strip.matrix, strip.first_panel + row / width);
  }
}

// One output's values from a span of a panel, without their scales.
template <typename Unit>
void gather(const Kernels& kernels, DType format, const std::byte* span, int lane, int cols,
            float* out) {
  const int width = kernels.panel_width;
  constexpr int kColsAtOnce = 64;
  const auto flip = static_cast<Unit>(offsets_of(kernels, format));
  const Unit* values = reinterpret_cast<const Unit*>(span) + lane;
  for (int first = 0; first < cols; first += kColsAtOnce) {
    const int count = std::min(kColsAtOnce, cols - first);
    const auto units = ceil_div<int64_t>(row_bytes(format, count), sizeof(Unit));
    Unit row[kColsAtOnce] = {};
    for (int i = 0; i < units; ++i, values += width) row[i] = *values ^ flip;
    to_floats(format, row, count, out + first);
  }
}

}  // namespace

void split_sums(PackedMatrix& matrix, int cols) {
  matrix.split_cols =
      round_up(cols, has_spans(matrix.format) ? span_cols(matrix.scaling) : kScaleBlock);
  matrix.splits = ceil_div(matrix.cols, matrix.split_cols);
}

std::vector<PackedMatrix> allocate_matrices(Context& context, std::span<const Weight> weights) {
  std::vector<PackedMatrix> matrices;
  matrices.reserve(weights.size());
  for (const Weight& weight : weights) matrices.push_back(allocate(context, weight));
  return matrices;
}

std::vector<PackedMatrix> pack(Context& context, std::span<const Weight> weights) {
  std::vector<PackedMatrix> matrices = allocate_matrices(context, weights);
  std::vector<Packing> packings;
  packings.reserve(weights.size());
  for (size_t index = 0; index < weights.size(); ++index)
    packings.push_back({&weights[index], &matrices[index]});
  pack_into(context, packings);
  return matrices;
}

void pack_into(Context& context, std::span<const Packing> packings) {
  const int nodes = std::max(1, context.pool.nodes());
  std::vector<std::vector<Strip>> strips(nodes);
  for (const auto [weight, matrix] : packings) {
    for (int node = 0; node < nodes; ++node)
      add_strips(context, *weight, *matrix, Range::part_of(matrix->panels, nodes, node),
                 strips[node]);
  }
  // Threads take long runs of strips, so that they do not wait on each other's page faults.
  const int runs = ceil_div(context.balanced_tasks(), nodes);
  context.pool.run_on_own_nodes(nodes * runs, [&](int task, int thread) {
    const std::vector<Strip>& own = strips[task / runs];
    const Range run = Range::part_of(static_cast<int>(own.size()), runs, task % runs);
    for (int index = run.first; index < run.end(); ++index)
      pack_strip(context.kernels, own[index], context.scratch<float>(thread));
  });
}

void unpack_row(const Kernels& kernels, const PackedMatrix& matrix, int row, float scale,
                float* out) {
  const int width = kernels.panel_width;
  const int lane = row % width;
  const int span = span_cols_of(matrix);
  const std::byte* in = matrix.data[row / width];
  for (int first = 0; first < matrix.cols; first += span) {
    float scales[Scaling::kMaxPerGroup] = {1};
    for (int index = 0; index < scales_per_span(matrix); ++index) {
      const ScaleType type = matrix.scaling.type_at(index);
      decode_scales(type, in + lane * scale_bytes(type), 1, &scales[index]);
      in += width * scale_bytes(type);
    }
    const int count = std::min(span, matrix.cols - first);
    if (unit_bytes(matrix.format) == sizeof(uint16_t)) {
      gather<uint16_t>(kernels, matrix.format, in, lane, count, out + first);
    } else {
      gather<uint32_t>(kernels, matrix.format, in, lane, count, out + first);
    }
    if (has_spans(matrix.format))
      apply_scales(matrix.format, matrix.scaling, scales, count, out + first);
    in += width * row_bytes(matrix.format, count);
  }
  if (matrix.scales != nullptr) scale *= matrix.scales[row];
  for (int i = 0; i < matrix.cols; ++i) out[i] *= scale;
  if (matrix.rotation > 0) rotate_blocks(out, matrix.cols, matrix.rotation, out);
}

}  // namespace sluice::cpu
