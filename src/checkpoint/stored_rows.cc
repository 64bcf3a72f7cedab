#include "checkpoint/stored_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

template <typename T>
std::vector<T> read_elements(const StoredTensor& tensor, int64_t first, int64_t count) {
  constexpr int64_t kSize = sizeof(T);
  std::vector<T> elements(count);
  tensor.shard->read(tensor.offset + first * kSize, count * kSize, elements.data());
  return elements;
}

// Columns `first` on, of a tensor with `width` columns, as [count, lines].
template <typename T>
void read_transposed(const StoredTensor& tensor, int64_t width, int64_t first, int count,
                     void* out) {
  constexpr int64_t kLinesAtOnce = 64 / sizeof(T);
  const int64_t lines = tensor.bytes / sizeof(T) / width;
  // Reading whole lines costs less than a call for each, unless little of them is wanted.
  const int64_t step = 4 * count >= width ? kLinesAtOnce : 1;
  for (int64_t line = 0; line < lines; line += step) {
    const int64_t taken = std::min(step, lines - line);
    const auto piece = read_elements<T>(tensor, line * width + first, (taken - 1) * width + count);
    for (int64_t column = 0; column < count; ++column) {
      std::byte* place = static_cast<std::byte*>(out) + (column * lines + line) * sizeof(T);
      for (int64_t i = 0; i < taken; ++i)
        std::memcpy(place + i * sizeof(T), &piece[i * width + column], sizeof(T));
    }
  }
}

void read_scale_values(const StoredTensor& tensor, int64_t first, int64_t count, float* out) {
  if (tensor.dtype == "I64") {
    std::ranges::transform(read_elements<uint64_t>(tensor, first, count), out, [](uint64_t word) {
      return word >> 32 == 0 ? std::bit_cast<float>(static_cast<uint32_t>(word)) : NAN;
    });
    return;
  }
  const ScaleType type = scale_type_of(tensor);
  const int size = scale_bytes(type);
  decode_scales(type, read_elements<std::byte>(tensor, first * size, count * size).data(), count,
                out);
}

void check_fixed(const FixedTensor& fixed, const StoredMatrix& matrix) {
  using Content = FixedTensor::Content;
  const StoredTensor& tensor = fixed.tensor;
  if (fixed.content == Content::kGroupIndices) {
    const auto groups = read_elements<int32_t>(tensor, 0, tensor.bytes / 4);
    const int group = matrix.scaling.group > 0 ? matrix.scaling.group : matrix.cols;
    for (int64_t i = 0; i < std::ssize(groups); ++i) {
      if (groups[i] == i % matrix.cols / group) continue;
      refuse_tensor(tensor,
                    "does not keep each group's columns together; activation ordering by "
                    "group (desc_act, actorder) is not implemented");
    }
    return;
  }
  auto bytes = read_elements<uint8_t>(tensor, 0, tensor.bytes);
  if (const int size = scale_bytes(scale_type_of(tensor)); is_float(tensor)) {
    for (size_t i = size - 1; i < bytes.size(); i += size) bytes[i] &= 0x7F;  // -0 is zero too
  }
  const auto all = [&](int byte) { return std::ranges::count(bytes, byte) == tensor.bytes; };
  if (fixed.content == Content::kZeros) {
    if (all(0)) return;
    refuse_tensor(tensor, "is not all zero; only symmetric weights are implemented");
  }
  if (all(0x88) || (fixed.content == Content::kGptqZeros && all(0x77))) return;
  refuse_tensor(tensor, "holds a zero point other than 8; only symmetric weights are implemented");
}

class FileRows : public RowSource {
 public:
  explicit FileRows(StoredMatrix matrix)
      : matrix_(std::move(matrix)), stride_(row_bytes(matrix_.dtype, matrix_.cols)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    auto* const out = static_cast<uint8_t*>(values);
    switch (matrix_.layout) {
      case CodeLayout::kRows:
        read_plain(first_row, count, out);
        break;
      case CodeLayout::kSignedBytes:
        read_signed_bytes(first_row, count, out);
        break;
      case CodeLayout::kInputMajor:
        read_transposed<uint32_t>(matrix_.values, matrix_.rows, first_row, count, out);
        break;
      case CodeLayout::kSignedRowPairs:
        read_row_pairs(first_row, count, out);
        break;
    }
    if (matrix_.dtype == DType::kFp8) check_fp8(out, count * stride_);
    if (matrix_.scales) read_scales(*matrix_.scales, first_row, count, scales);
    if (first_row > 0) return;
    for (const FixedTensor& fixed : matrix_.fixed) check_fixed(fixed, matrix_);
  }

 private:
  void read_plain(int64_t first_row, int count, uint8_t* out) const {
    const StoredTensor& tensor = matrix_.values;
    const int64_t padded = tensor.bytes / matrix_.rows;
    if (padded == stride_) {
      return tensor.shard->read(tensor.offset + first_row * stride_, count * stride_, out);
    }
    const auto rows = read_elements<uint8_t>(tensor, first_row * padded, count * padded);
    for (int row = 0; row < count; ++row)
      std::copy_n(&rows[row * padded], stride_, out + row * stride_);
  }

  // From the two's-complement nibbles at `shift` in each byte.
  void pack_row(const uint8_t* bytes, int shift, uint8_t* out) const {
    const int cols = matrix_.cols;
    for (int i = 0; i < cols / 2; ++i)
      out[i] = ((bytes[2 * i] >> shift & 0xF) | bytes[2 * i + 1] >> shift << 4) ^ 0x88;
    if (cols % 2 != 0) out[cols / 2] = (bytes[cols - 1] >> shift & 0xF) ^ 0x88;
  }

  void read_signed_bytes(int64_t first_row, int count, uint8_t* out) const {
    const int64_t cols = matrix_.cols;
    const auto bytes = read_elements<uint8_t>(matrix_.values, first_row * cols, count * cols);
    uint8_t bits = 0;
    for (const uint8_t byte : bytes) bits |= static_cast<uint8_t>(byte + 8);
    if (bits > 0xF) refuse_tensor(matrix_.values, "holds a code that does not fit in 4 bits");
    for (int row = 0; row < count; ++row) pack_row(&bytes[row * cols], 0, out + row * stride_);
  }

  void read_row_pairs(int64_t first_row, int count, uint8_t* out) const {
    const int64_t cols = matrix_.cols;
    const int64_t first_pair = first_row / 2;
    const int64_t pairs = (first_row + count + 1) / 2 - first_pair;
    const auto bytes = read_elements<uint8_t>(matrix_.values, first_pair * cols, pairs * cols);
    for (int64_t row = first_row; row < first_row + count; ++row, out += stride_)
      pack_row(&bytes[(row / 2 - first_pair) * cols], static_cast<int>(row % 2) * 4, out);
  }

  void check_fp8(const uint8_t* codes, int64_t count) const {
    uint8_t largest = 0;
    for (int64_t i = 0; i < count; ++i) largest = std::max<uint8_t>(largest, codes[i] & 0x7F);
    if (largest == 0x7F) refuse_tensor(matrix_.values, "holds a value that is not finite");
  }

  void read_scales(const StoredScales& scales, int64_t first_row, int count, float* out) const {
    const int64_t per_row = matrix_.scaling.per_row(matrix_.cols);
    if (matrix_.layout == CodeLayout::kInputMajor) {
      const ScaleType type = scale_type_of(scales.tensor);
      std::vector<uint32_t> stored(count * per_row);
      const auto read =
          type == ScaleType::kF32 ? read_transposed<uint32_t> : read_transposed<uint16_t>;
      read(scales.tensor, matrix_.rows, first_row, count, stored.data());
      decode_scales(type, stored.data(), count * per_row, out);
    } else {
      const int64_t first = first_row / scales.rows_per_scale;
      const int64_t last = (first_row + count - 1) / scales.rows_per_scale;
      read_scale_values(scales.tensor, first * per_row, (last - first + 1) * per_row, out);
      // From the end, so that no scale is overwritten before it is copied.
      for (int64_t row = count - 1; scales.rows_per_scale > 1 && row > 0; --row) {
        const int64_t source = (first_row + row) / scales.rows_per_scale - first;
        std::memmove(out + row * per_row, out + source * per_row, per_row * sizeof(float));
      }
    }
    if (scales.divisor) {
      float divisor = 0;
      read_scale_values(*scales.divisor, 0, 1, &divisor);
      if (!std::isnormal(divisor)) refuse_tensor(*scales.divisor, "is zero or not finite");
      for (int row = 0; row < count; ++row) out[row] /= divisor;
    }
    for (int64_t i = 0; i < count * per_row; ++i) {
      if (std::isfinite(out[i])) continue;
      refuse_tensor(scales.tensor, concat("is not finite at row ", first_row + i / per_row));
    }
  }

  StoredMatrix matrix_;
  int64_t stride_;
};

}  // namespace

ScaleType scale_type_of(const StoredTensor& tensor) {
  return tensor.dtype == "BF16"  ? ScaleType::kBf16
         : tensor.dtype == "F16" ? ScaleType::kF16
         : tensor.dtype == "U8"  ? ScaleType::kE8m0
                                 : ScaleType::kF32;
}

std::shared_ptr<const RowSource> read_rows_of(StoredMatrix matrix) {
  return std::make_shared<FileRows>(std::move(matrix));
}

void refuse_tensor(const StoredTensor& tensor, const std::string& problem) {
  throw CheckpointError(concat("tensor ", tensor.name, " in ", tensor.shard->name(), ' ', problem));
}

}  // namespace sluice
