#include "core/matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/operator.h"

namespace stand_in {
namespace {

constexpr int64_t kTileRows = 16;
constexpr int64_t kTileRowBytes = 32;

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

float widen(float value) { return value; }
float widen(Bf16 value) { return bf16_value(static_cast<uint16_t>(value)); }
float widen(F16 value) { return f16_value(static_cast<uint16_t>(value)); }
int16_t widen(int8_t value) { return value; }

// Unpacks `count` rows of a matrix as it lies in memory.
template <typename Stored, typename Value>
void unpack_rows(const Tensor& matrix, const Stored* stored, int64_t first, int64_t count,
                 Value* out) {
  const int64_t columns = matrix[1];
  const bool tiled = matrix.format == kNz;
  const int64_t strip = tiled ? kTileRowBytes / static_cast<int64_t>(sizeof(Stored)) : columns;
  const int64_t pitch = tiled ? strip : matrix.strides[0];
  const int64_t padded_rows = round_up(matrix[0], kTileRows);
  for (int64_t column = 0; column < columns; column += strip) {
    const int64_t width = std::min(strip, columns - column);
    for (int64_t row = 0; row < count; ++row) {
      const Stored* source = stored + column * padded_rows + (first + row) * pitch;
      Value* target = out + row * columns + column;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) target[i] = widen(source[i]);
    }
  }
}

template <typename Sum, typename Value>
Sum dot_product(const Value* a, const Value* b, int64_t length) {
  Sum sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(32)
  for (int64_t i = 0; i < length; ++i) sum += a[i] * b[i];
  return sum;
}

template <typename Stored, typename Value, typename Sum>
Floats multiply_as(const Floats& rows, const Tensor& weight) {
  const int64_t depth = weight[0];
  const int64_t width = weight[1];
  const int64_t height = std::ssize(rows) / depth;
  const bool transposed = is_transposed(weight);
  const Tensor matrix = transposed ? weight.swap_axes(0, 1) : weight;
  const auto* stored =
      reinterpret_cast<const Stored*>(device_bytes(matrix.address, matrix.span_bytes()));

  const std::vector<Value> left(rows.begin(), rows.end());
  std::vector<Value> block(kTileRows * matrix[1]);
  std::vector<Sum> sums(height * width);
  for (int64_t first = 0; first < matrix[0]; first += kTileRows) {
    const int64_t count = std::min(kTileRows, matrix[0] - first);
    unpack_rows(matrix, stored, first, count, block.data());
    for (int64_t m = 0; m < height; ++m) {
      const Value* row = left.data() + m * depth;
      Sum* sum = sums.data() + m * width;
      for (int64_t i = 0; i < count; ++i) {
        if (transposed) {
          sum[first + i] = dot_product<Sum>(row, block.data() + i * depth, depth);
          continue;
        }
        const Value factor = row[first + i];
        const Value* line = block.data() + i * width;
#pragma omp simd
        for (int64_t n = 0; n < width; ++n) sum[n] += factor * line[n];
      }
    }
  }
  return {sums.begin(), sums.end()};
}

}  // namespace

Shape nz_storage(const Shape& shape, Type type) {
  const int64_t strip = kTileRowBytes / size_of(type);
  Ints sizes(shape.sizes, shape.sizes + shape.index(-2));
  for (const int64_t size :
       {divide_up(shape[-1], strip), divide_up(shape[-2], kTileRows), kTileRows, strip}) {
    sizes.push_back(size);
  }
  return {sizes.data(), sizes.size()};
}

bool is_transposed(const Tensor& matrix) {
  return !matrix.contiguous() && matrix.swap_axes(-1, -2).contiguous();
}

void check_weight(const Tensor& weight) {
  const Tensor stored = is_transposed(weight) ? weight.swap_axes(-1, -2) : weight;
  REQUIRE(stored.contiguous() && stored.count() > 0);
  if (weight.format != kNz) return;
  MODELLED(weight.is_any({kBf16, kF16, kInt8}));
  REQUIRE(weight.storage == nz_storage(stored.shape, stored.type));
}

Floats multiply(const Floats& rows, const Tensor& weight) {
  if (rows.empty()) return {};
  if (weight.type == kInt8) return multiply_as<int8_t, int16_t, int32_t>(rows, weight);
  if (weight.type == kBf16) return multiply_as<Bf16, float, float>(rows, weight);
  if (weight.type == kF16) return multiply_as<F16, float, float>(rows, weight);
  MODELLED(weight.type == kF32);
  return multiply_as<float, float, float>(rows, weight);
}

float dot(const float* a, const float* b, int64_t length) {
  return dot_product<float>(a, b, length);
}

void blend(float* values, float keep, float factor, const float* addend, int64_t length) {
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) values[i] = keep * values[i] + factor * addend[i];
}

float silu(float value) { return value / (1 + std::exp(-value)); }

void softmax(float* values, int64_t length) {
  const float largest = *std::max_element(values, values + length);
  float total = 0;
  for (int64_t i = 0; i < length; ++i) total += values[i] = std::exp(values[i] - largest);
  for (int64_t i = 0; i < length; ++i) values[i] /= total;
}

Ints sorted_positions(const float* values, int64_t length, bool descending) {
  Ints positions(length);
  std::iota(positions.begin(), positions.end(), 0);
  std::sort(positions.begin(), positions.end(), [=](int64_t a, int64_t b) {
    if (exceeds(values[a], values[b])) return descending;
    return exceeds(values[b], values[a]) ? !descending : a < b;
  });
  return positions;
}

Floats swiglu(const Floats& rows, int64_t width) {
  const int64_t half = width / 2;
  Floats result(rows.size() / 2);
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    const float* gate = &rows[i / half * width + i % half];
    result[i] = silu(*gate) * gate[half];
  }
  return result;
}

Floats quantize_rows(Floats& rows, int64_t width) {
  Floats scales(rows.size() / width);
  for (int64_t m = 0; m < std::ssize(scales); ++m) {
    float* row = &rows[m * width];
    float largest = 0;
    for (int64_t i = 0; i < width; ++i)
      if (std::abs(row[i]) > largest || std::isnan(row[i])) largest = std::abs(row[i]);
    scales[m] = largest / 127;
    for (int64_t i = 0; i < width; ++i) {
      const float level = std::nearbyint(row[i] / scales[m]);
      row[i] = std::isfinite(level) ? std::clamp(level, -127.0f, 127.0f) : 0;
    }
  }
  return scales;
}

void scale_rows_and_columns(Floats& rows, const Floats& row_scales, const Floats& column_scales) {
  const size_t width = column_scales.size();
  for (size_t m = 0; m < rows.size() / width; ++m) {
    const float row_scale = row_scales.empty() ? 1 : row_scales[m];
    float* row = &rows[m * width];
    for (size_t n = 0; n < width; ++n) row[n] = row[n] * column_scales[n] * row_scale;
  }
}

}  // namespace stand_in
