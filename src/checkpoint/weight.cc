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

class StridedRows : public RowSource {
 public:
  StridedRows(const Weight& whole, int first, int run, int stride)
      : whole_(whole.source),
        row_bytes_(row_bytes(whole.stored, whole.cols)),
        row_scales_(whole.stored_scaling.per_row(whole.cols)),
        first_(first),
        run_(run),
        stride_(stride) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    for (int done = 0; done < count;) {
      const int64_t row = first_row + done;
      const int rows = std::min(count - done, static_cast<int>(run_ - row % run_));
      whole_->read(first_ + row / run_ * stride_ + row % run_, rows,
                   static_cast<std::byte*>(values) + done * row_bytes_,
                   scales + done * row_scales_);
      done += rows;
    }
  }

 private:
  std::shared_ptr<const RowSource> whole_;
  int64_t row_bytes_;
  int64_t row_scales_;
  int first_;
  int run_;
  int stride_;
};

class SlicedCols : public RowSource {
 public:
  // `whole` is read in its `format`, which has no scales.
  SlicedCols(Weight whole, int first, int count)
      : whole_(std::move(whole)),
        offset_(row_bytes(whole_.format, first)),
        bytes_(row_bytes(whole_.format, count)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    const int64_t stride = row_bytes(whole_.format, whole_.cols);
    std::vector<std::byte> rows(count * stride);
    whole_.read(static_cast<int>(first_row), count, rows.data(), scales);
    for (int row = 0; row < count; ++row) {
      std::copy_n(&rows[row * stride + offset_], bytes_,
                  static_cast<std::byte*>(values) + row * bytes_);
    }
  }

 private:
  Weight whole_;
  int64_t offset_;
  int64_t bytes_;
};

void apply_scales(const float* scales, int group, std::vector<float>& row) {
  const auto cols = static_cast<int>(row.size());
  if (group == 0) group = cols;
  for (int first = 0; first < cols; first += group) {
    const float scale = *scales++;
    const int end = std::min(cols, first + group);
    for (int i = first; i < end; ++i) row[i] *= scale;
  }
}

// Reads rows as stored and hands each to `use(index, floats)`, dequantised and in `rotation`.
template <typename Use>
void for_each_float_row(const Weight& weight, int first_row, int count, int rotation, Use use) {
  const int cols = weight.cols;
  const int64_t stride = row_bytes(weight.stored, cols);
  const int64_t row_scales = weight.stored_scaling.per_row(cols);
  // Small batches stay in cache between the read and the conversion. Some 4-bit layouts are
  // transposed, and read much faster in large ones.
  const int64_t batch_bytes = is_4_bit(weight.stored) ? kTransposedReadBytes : 96 << 10;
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
        apply_scales(&scales[i * row_scales], weight.stored_scaling.group, row);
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
  constexpr std::array<std::string_view, 10> kNames = {
      "embedding", "attention", "delta_net",     "delta_gates", "dense_ffn",
      "router",    "experts",   "shared_expert", "head",        "vectors"};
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

Weight Weight::slice_cols(int first, int count) const {
  Weight part = *this;
  part.format = is_quantized(stored) ? DType::kBf16 : stored;
  part.rotation = 0;
  part.source = std::make_shared<SlicedCols>(part, first, count);
  part.cols = count;
  part.stored = part.format;
  part.stored_scaling = {};
  part.stored_rotation = 0;
  return part;
}

Weight Weight::strided_rows(int first, int run, int stride, int runs) const {
  Weight part = *this;
  part.rows = run * runs;
  part.source = std::make_shared<StridedRows>(*this, first, run, stride);
  return part;
}

}  // namespace sluice
