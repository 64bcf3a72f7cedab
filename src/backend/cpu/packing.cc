#include "backend/cpu/packing.h"

#include <algorithm>
#include <cstring>

namespace sluice::cpu {
namespace {

constexpr uint32_t kInt8Offsets = 0x80808080;  // xor adds 128 to each byte

template <typename T>
T* allocate_zeros(Arena& arena, size_t count) {
  auto* values = reinterpret_cast<T*>(arena.allocate(count * sizeof(T)));
  std::fill_n(values, count, 0);
  return values;
}

PackedMatrix allocate(Context& context, const Weight& weight) {
  const int width = context.kernels.panel_width;
  PackedMatrix matrix;
  matrix.format = weight.format;
  matrix.rows = weight.rows;
  matrix.cols = weight.cols;
  matrix.panels = ceil_div(weight.rows, width);
  matrix.panel_bytes = static_cast<size_t>(width) *
                       round_up(weight.cols, group_size(weight.format)) *
                       dtype_bytes(weight.format);
  const size_t outputs = round_up(weight.rows, width);
  if (weight.format == DType::kInt8) {
    matrix.scales = allocate_zeros<float>(context.weights, outputs);
    matrix.output_terms = allocate_zeros<uint32_t>(context.weights, outputs);
  }
  if (weight.bias) {
    matrix.bias = allocate_zeros<float>(context.weights, outputs);
    std::ranges::copy(weight.bias->read_floats(), matrix.bias);
  }
  matrix.data = context.weights.allocate(matrix.panels * matrix.panel_bytes);
  return matrix;
}

// [rows, row_bytes] to [groups, width], a Group being one output's weights for one group of inputs.
template <typename Group>
void interleave(const std::byte* rows, int row_count, size_t row_bytes, int width, Group flip,
                Group* panel) {
  constexpr size_t kBlock = 64 / sizeof(Group);  // a cache line of each row at a time
  const size_t whole = row_bytes / sizeof(Group);
  const size_t tail_bytes = row_bytes % sizeof(Group);
  if (row_count < width) std::fill_n(panel, ceil_div(row_bytes, sizeof(Group)) * width, flip);
  const auto copy = [&](int row, size_t group, size_t bytes) {
    Group value = 0;
    std::memcpy(&value, rows + row * row_bytes + group * sizeof(Group), bytes);
    panel[group * width + row] = value ^ flip;
  };
  for (size_t block = 0; block < whole; block += kBlock) {
    const size_t end = std::min(whole, block + kBlock);
    for (int row = 0; row < row_count; ++row) {
      for (size_t group = block; group < end; ++group) copy(row, group, sizeof(Group));
    }
  }
  for (int row = 0; tail_bytes > 0 && row < row_count; ++row) copy(row, whole, tail_bytes);
}

void pack_panel(const Kernels& kernels, const Weight& weight, const PackedMatrix& matrix, int panel,
                std::byte* scratch) {
  const int width = kernels.panel_width;
  const int first = panel * width;
  const int count = std::min(width, weight.rows - first);
  const bool int8 = matrix.format == DType::kInt8;
  float unused_scales[kMaxPanelWidth];
  weight.read(first, count, scratch, int8 ? matrix.scales + first : unused_scales);

  const size_t row_bytes = static_cast<size_t>(weight.cols) * dtype_bytes(matrix.format);
  std::byte* out = matrix.data + panel * matrix.panel_bytes;
  if (matrix.format == DType::kF16) {
    interleave<uint16_t>(scratch, count, row_bytes, width, 0, reinterpret_cast<uint16_t*>(out));
  } else {
    interleave<uint32_t>(scratch, count, row_bytes, width, int8 ? kInt8Offsets : 0,
                         reinterpret_cast<uint32_t*>(out));
  }
  if (int8) kernels.find_output_terms(matrix, panel);
}

template <DType kFormat, typename Value, typename Decode>
void gather(const std::byte* panel, int lane, int width, int cols, float* out, Decode decode) {
  constexpr int kGroup = group_size(kFormat);
  const Value* values = reinterpret_cast<const Value*>(panel) + lane * kGroup;
  for (int first = 0; first < cols; first += kGroup, values += width * kGroup) {
    for (int i = 0; i < kGroup && first + i < cols; ++i) out[first + i] = decode(values[i]);
  }
}

}  // namespace

std::vector<PackedMatrix> pack(Context& context, std::span<const Weight> weights) {
  std::vector<PackedMatrix> matrices;
  std::vector<int> first_tasks;
  int tasks = 0;
  for (const Weight& weight : weights) {
    matrices.push_back(allocate(context, weight));
    first_tasks.push_back(tasks);
    tasks += matrices.back().panels;
    context.reserve_scratch(matrices.back().panel_bytes);
  }
  // Threads take long runs of panels, so that they do not wait on each other's page faults.
  context.for_each_row(tasks, [&](int task, int thread) {
    const auto index = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
    pack_panel(context.kernels, weights[index], matrices[index], task - first_tasks[index],
               context.scratch(thread));
  });
  return matrices;
}

void unpack_row(const Kernels& kernels, const PackedMatrix& matrix, int row, float scale,
                float* out) {
  const int width = kernels.panel_width;
  const int lane = row % width;
  const std::byte* panel = matrix.data + row / width * matrix.panel_bytes;
  switch (matrix.format) {
    case DType::kInt8:
      return gather<DType::kInt8, uint8_t>(panel, lane, width, matrix.cols, out,
                                           [factor = matrix.scales[row] * scale](int code) {
                                             return static_cast<float>(code - 128) * factor;
                                           });
    case DType::kBf16:
      return gather<DType::kBf16, uint16_t>(
          panel, lane, width, matrix.cols, out,
          [scale](uint16_t bits) { return bf16_to_float(bits) * scale; });
    case DType::kF16:
      return gather<DType::kF16, uint16_t>(
          panel, lane, width, matrix.cols, out,
          [scale](uint16_t bits) { return f16_to_float(bits) * scale; });
    case DType::kF32:
      return gather<DType::kF32, float>(panel, lane, width, matrix.cols, out,
                                        [scale](float value) { return value * scale; });
  }
}

}  // namespace sluice::cpu
