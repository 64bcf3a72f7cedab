#include "checkpoint/weight.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

class StridedRows : public RowSource {
 public:
  StridedRows(const Weight& whole, int first, int run, int stride)
      : whole_(whole.source),
        row_bytes_(int64_t{whole.cols} * dtype_bytes(whole.stored)),
        first_(first),
        run_(run),
        stride_(stride) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    for (int done = 0; done < count;) {
      const int64_t row = first_row + done;
      const int rows = std::min(count - done, static_cast<int>(run_ - row % run_));
      whole_->read(first_ + row / run_ * stride_ + row % run_, rows,
                   static_cast<std::byte*>(values) + done * row_bytes_, scales + done);
      done += rows;
    }
  }

 private:
  std::shared_ptr<const RowSource> whole_;
  int64_t row_bytes_;
  int first_;
  int run_;
  int stride_;
};

// Reads rows as stored and hands each to `use(index, floats)`, dequantised.
template <typename Use>
void for_each_float_row(const Weight& weight, int first_row, int count, Use use) {
  const int64_t row_bytes = int64_t{weight.cols} * dtype_bytes(weight.stored);
  // Small batches stay in cache between the read and the conversion.
  const int batch = static_cast<int>(std::clamp<int64_t>((96 << 10) / row_bytes, 1, count));
  std::vector<std::byte> values(batch * row_bytes);
  std::vector<float> scales(batch);
  std::vector<float> row(weight.cols);
  for (int done = 0; done < count; done += batch) {
    const int rows = std::min(batch, count - done);
    weight.source->read(first_row + done, rows, values.data(), scales.data());
    for (int i = 0; i < rows; ++i) {
      to_floats(weight.stored, &values[i * row_bytes], weight.cols, row.data());
      if (weight.stored == DType::kInt8) {
        for (float& value : row) value *= scales[i];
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

int64_t Weight::bytes(DType dtype) const {
  return size() * dtype_bytes(dtype) + (dtype == DType::kInt8 ? int64_t{rows} * 4 : 0);
}

void Weight::read(int first_row, int count, void* values, float* scales) const {
  if (format == stored) return source->read(first_row, count, values, scales);
  for_each_float_row(*this, first_row, count, [&](int64_t index, const std::vector<float>& row) {
    switch (format) {
      case DType::kInt8:
        scales[index] =
            quantize_int8(row.data(), cols, static_cast<int8_t*>(values) + index * cols);
        if (std::isnan(scales[index])) {
          throw CheckpointError(concat("tensor ", name, " holds a value that is not finite"));
        }
        break;
      case DType::kBf16:
        std::ranges::transform(row, static_cast<uint16_t*>(values) + index * cols, float_to_bf16);
        break;
      default:
        throw PlanError(concat("tensor ", name, " cannot be converted to ", dtype_name(format)));
    }
  });
}

std::vector<float> Weight::read_floats() const {
  std::vector<float> floats(size());
  if (!present()) return floats;
  for_each_float_row(*this, 0, rows, [&](int64_t index, const std::vector<float>& row) {
    std::ranges::transform(row, &floats[index * cols], [&](float value) { return value + offset; });
  });
  return floats;
}

Weight Weight::strided_rows(int first, int run, int stride, int runs) const {
  Weight part = *this;
  part.rows = run * runs;
  part.source = std::make_shared<StridedRows>(*this, first, run, stride);
  return part;
}

}  // namespace sluice
