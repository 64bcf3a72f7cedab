#include "backend/ascend/packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace sluice::ascend {
namespace {

constexpr int kRowsPerTask = 128;

// Rounds to nearest even.
uint16_t float_to_f16(float value) {
  const auto sign = static_cast<uint16_t>(std::signbit(value) ? 0x8000 : 0);
  const float magnitude = std::abs(value);
  if (!(magnitude < 65520)) return sign | (std::isnan(value) ? 0x7E00 : 0x7C00);
  // A mantissa that rounds up to 2048 carries into the exponent.
  const int exponent = std::max(std::ilogb(magnitude), -14);
  const auto mantissa = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + mantissa);
}

std::vector<uint16_t> rounded_to(Type half, std::span<const float> values) {
  std::vector<uint16_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), half == Type::kBf16 ? float_to_bf16 : float_to_f16);
  return bits;
}

void read_rows(const Weight& weight, int first, int count, std::byte* values, float* scales) {
  if (weight.format != DType::kF16) return weight.read(first, count, values, scales);
  const std::vector<uint16_t> bits =
      rounded_to(Type::kF16, weight.slice_rows(first, count).read_floats());
  std::memcpy(values, bits.data(), bits.size() * sizeof(uint16_t));
}

// Writes a row down one column of a panel.
template <size_t kBytes>
void spread(const std::byte* row, int cols, std::byte* column) {
  for (int64_t col = 0; col < cols; ++col)
    std::memcpy(column + col * 32, row + col * kBytes, kBytes);
}

}  // namespace

Tensor float_constant(Context& context, Type type, const Dims& dims,
                      std::span<const float> values) {
  if (type == Type::kF32) return context.constant(type, dims, values.data());
  return context.constant(type, dims, rounded_to(type, values).data());
}

Tensor load_vector(Context& context, const Weight& weight) {
  return float_constant(context, Type::kF32, {weight.size()}, weight.read_floats());
}

Packer::Packed Packer::pack_nz(const Dims& dims, std::span<const Part> parts) {
  const Type type = type_of(parts.front().weight->format);
  const int64_t inputs = dims[dims.size() - 2];
  const int64_t panel_bytes = round_up<int64_t>(inputs, kPanelInputs) * 32;
  const int width = panel_outputs(type);
  Packed packed =
      pack(nz_storage_dims(type, dims), element_count(dims) / inputs, parts,
           [&](int64_t output, const std::byte* row, int cols) {
             std::byte* column =
                 &staged_[output / width * panel_bytes + output % width * type_bytes(type)];
             (type == Type::kInt8 ? spread<1> : spread<2>)(row, cols, column);
           });
  packed.values = packed.values.reshaped(dims);
  packed.values.nz = true;
  return packed;
}

Packer::Packed Packer::pack_rows(const Dims& dims, std::span<const Part> parts) {
  const size_t row_bytes = dims[1] * dtype_bytes(parts.front().weight->format);
  return pack(dims, dims[0], parts, [&](int64_t output, const std::byte* row, int cols) {
    std::memcpy(&staged_[output * row_bytes], row, row_bytes / dims[1] * cols);
  });
}

Packer::Packed Packer::pack(const Dims& stored, int64_t outputs, std::span<const Part> parts,
                            PlaceRow place_row) {
  const Type type = type_of(parts.front().weight->format);
  staged_.resize(element_count(stored) * type_bytes(type));
  std::memset(staged_.data(), 0, staged_.size());
  std::vector<float> scales(outputs);
  std::vector<std::pair<const Part*, int>> tasks;
  for (const Part& part : parts) {
    for (int first = 0; first < part.weight->rows; first += kRowsPerTask)
      tasks.emplace_back(&part, first);
  }
  pool_.run(static_cast<int>(tasks.size()), [&](int task, int) {
    const auto [part, first] = tasks[task];
    const Weight& weight = *part->weight;
    const int count = std::min(kRowsPerTask, weight.rows - first);
    const size_t row_bytes = size_t{1} * weight.cols * type_bytes(type);
    std::vector<std::byte> rows(count * row_bytes);
    read_rows(weight, first, count, rows.data(), &scales[part->first_output + first]);
    for (int row = 0; row < count; ++row)
      place_row(part->first_output + first + row, &rows[row * row_bytes], weight.cols);
  });
  if (type != Type::kInt8) scales.clear();
  return {context_.constant(type, stored, staged_.data()), std::move(scales)};
}

}  // namespace sluice::ascend
