#include "checkpoint/weight.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

#include "base/hadamard.h"
#include "base/int4.h"
#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// Reads rows as stored and hands each to `use(index, floats)`, dequantised and in `rotation`.
template <typename Use>
void for_each_float_row(const Weight& weight, int first_row, int count, int rotation, Use use) {
  const int cols = weight.cols;
  const int64_t stride = row_bytes(weight.stored, cols);
  const int64_t row_scales = weight.stored_scaling.per_row(cols);
  // Small batches stay in cache between the read and the conversion.
  const int64_t batch_bytes = weight.is_transposed ? kTransposedReadBytes : 96 << 10;
  const int batch = static_cast<int>(std::clamp<int64_t>(batch_bytes / stride, 1, count));
  std::vector<std::byte> values(batch * stride);
  std::vector<float> scales(batch * row_scales);
  std::vector<float> row(cols);
  for (int done = 0; done < count; done += batch) {
    const int rows = std::min(batch, count - done);
    weight.source->read(first_row + done, rows, values.data(), scales.data());
    for (int i = 0; i < rows; ++i) {
      to_floats(weight.stored, &values[i * stride], cols, row.data());
      if (is_quantized(weight.stored)) {
        apply_scales(weight.stored, weight.stored_scaling, &scales[i * row_scales], cols,
                     row.data());
      }
      for (const int block : {weight.stored_rotation, rotation}) {
        if (block > 0 && rotation != weight.stored_rotation) {
          rotate_blocks(row.data(), cols, block, row.data());
        }
      }
      use(int64_t{done + i}, std::as_const(row));
    }
  }
}

}  // namespace

std::string_view role_name(Role role) {
  constexpr std::array kNames = {
      "embedding", "attention", "delta_net",     "delta_gates", "dense_ffn",
      "router",    "experts",   "shared_expert", "head",        "hyper_connections",
      "indexer",   "ple",       "ngram_table",   "vectors"};
  return kNames[static_cast<int>(role)];
}

Scaling Weight::scaling_in(DType dtype) const {
  if (dtype == stored && rotation == stored_rotation) return stored_scaling;
  return dtype == DType::kW4a8 ? kInt4Scaling : Scaling();
}

int64_t Weight::bytes(DType dtype) const {
  const int64_t scales = is_quantized(dtype) ? scaling_in(dtype).bytes_per_row(cols) : 0;
  return rows * (row_bytes(dtype, cols) + scales);
}

void Weight::read(int first_row, int count, void* values, float* scales) const {
  if (format == stored && rotation == stored_rotation) {
    return source->read(first_row, count, values, scales);
  }
  const auto convert = [&](int64_t index, const std::vector<float>& row) {
    void* out = static_cast<std::byte*>(values) + index * row_bytes(format, cols);
    bool finite = true;
    switch (format) {
      case DType::kInt8:
        scales[index] = quantize_int8(row.data(), cols, static_cast<int8_t*>(out));
        finite = !std::isnan(scales[index]);
        break;
      case DType::kW4a8:
        finite = quantize_int4(row.data(), cols, static_cast<uint8_t*>(out),
                               scales + index * kInt4Scaling.per_row(cols));
        break;
      case DType::kBf16:
        std::ranges::transform(row, static_cast<uint16_t*>(out), float_to_bf16);
        break;
      default:
        throw PlanError(concat("tensor ", name, " cannot be converted to ", dtype_name(format)));
    }
    if (!finite)
      throw CheckpointError(concat("tensor ", name, " holds a value that is not finite"));
  };
  for_each_float_row(*this, first_row, count, rotation, convert);
}

std::vector<float> Weight::read_floats() const {
  std::vector<float> floats(size());
  if (!present()) return floats;
  for_each_float_row(*this, 0, rows, 0, [&](int64_t index, const std::vector<float>& row) {
    std::ranges::transform(row, &floats[index * cols], [&](float value) { return value + offset; });
  });
  return floats;
}

}  // namespace sluice
