#include "checkpoint/stored_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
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
  const bool is_nibbles = is_4_bit(matrix.dtype);
  if (all(is_nibbles ? 0x88 : 0x80)) return;
  if (fixed.content == Content::kGptqZeros && all(is_nibbles ? 0x77 : 0x7F)) return;
  refuse_tensor(tensor, concat("holds a zero point other than ", code_offset(matrix.dtype),
                               ", but the config says that the weights are symmetric"));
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
      case CodeLayout::kOutputPacked:
        read_output_packed(first_row, count, out);
        break;
      case CodeLayout::kSignedRowPairs:
        read_row_pairs(first_row, count, out);
        break;
    }
    if (matrix_.dtype == DType::kFp8) check_fp8(matrix_.values, out, count * stride_);
    if (matrix_.dtype == DType::kGroupedInt8) {  // which is packed unsigned
      for (uint8_t& code : std::span(out, count * stride_)) code ^= 0x80;
    }
    if (matrix_.scales && matrix_.scales->global) {
      read_nvfp4_scales(*matrix_.scales, *matrix_.scales->global, first_row, count, scales);
    } else if (matrix_.scales) {
      read_scales(*matrix_.scales, first_row, count, scales);
    }
    if (matrix_.zero_points) insert_zero_points(*matrix_.zero_points, first_row, count, scales);
    if (first_row > 0) return;
    for (const FixedTensor& fixed : matrix_.fixed) check_fixed(fixed, matrix_);
  }

  void prefetch(int64_t first_row, int count) const override {
    matrix_.values.prefetch(first_row, count, matrix_.rows);
    if (matrix_.scales) matrix_.scales->tensor.prefetch(first_row, count, matrix_.rows);
    if (matrix_.zero_points) matrix_.zero_points->tensor.prefetch(first_row, count, matrix_.rows);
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

  // The words that hold some rows of a tensor that is packed along its rows, as [words, length].
  std::vector<uint32_t> read_words(const StoredTensor& tensor, int64_t first_row, int count,
                                   int64_t length) const {
    const int per_word = 32 / dtype_bits(matrix_.dtype);
    const int64_t first = first_row / per_word;
    const auto words = static_cast<int>((first_row + count - 1) / per_word + 1 - first);
    if (!matrix_.is_transposed())
      return read_elements<uint32_t>(tensor, first * length, words * length);
    std::vector<uint32_t> transposed(words * length);
    read_transposed<uint32_t>(tensor, tensor.shape.back(), first, words, transposed.data());
    return transposed;
  }

  // Which of those words holds a row, and at which bit.
  std::pair<int64_t, int> place_of(int64_t row, int64_t first_row) const {
    const int bits = dtype_bits(matrix_.dtype);
    const auto index = static_cast<int>(row % (32 / bits));
    const int slot =
        matrix_.layout == CodeLayout::kOutputPacked ? index / 2 + index % 2 * 4 : index;
    return {row / (32 / bits) - first_row / (32 / bits), slot * bits};
  }

  void read_output_packed(int64_t first_row, int count, uint8_t* out) const {
    const int64_t cols = matrix_.cols;
    const std::vector<uint32_t> words = read_words(matrix_.values, first_row, count, cols);
    for (int64_t row = first_row; row < first_row + count; ++row, out += stride_) {
      const auto [word, shift] = place_of(row, first_row);
      const uint32_t* own = &words[word * cols];
      for (int64_t i = 0; i < cols / 2; ++i)
        out[i] = (own[2 * i] >> shift & 0xF) | own[2 * i + 1] >> shift << 4;
    }
  }

  int64_t groups() const {
    return matrix_.scaling.per_row(matrix_.cols) / matrix_.scaling.per_group();
  }

  // From the end, so that no scale is overwritten before it has moved.
  void insert_zero_points(const StoredZeroPoints& stored, int64_t first_row, int count,
                          float* scales) const {
    const std::vector<uint32_t> words = read_words(stored.tensor, first_row, count, groups());
    const int offset = code_offset(matrix_.dtype);
    // It was taken from whole words, so a zero point of 0 has borrowed from its neighbour.
    const uint32_t shortfall =
        stored.shortfall * (is_4_bit(matrix_.dtype) ? 0x11111111 : 0x01010101);
    for (int64_t row = count - 1; row >= 0; --row) {
      const auto [word, shift] = place_of(first_row + row, first_row);
      for (int64_t group = groups() - 1; group >= 0; --group) {
        const uint32_t code = (words[word * groups() + group] + shortfall) >> shift;
        const int64_t index = row * groups() + group;
        scales[2 * index] = scales[index];
        scales[2 * index + 1] = static_cast<float>(static_cast<int>(code % (2 * offset)) - offset);
      }
    }
  }

  void read_nvfp4_scales(const StoredScales& scales, const StoredTensor& global, int64_t first_row,
                         int count, float* out) const {
    float scale = 0;
    read_scale_values(global, 0, 1, &scale);
    if (scales.global_is_inverse) scale = 1 / scale;
    if (!std::isfinite(scale)) refuse_tensor(global, "gives a scale that is not finite");
    const int64_t stored_per_row = scales.tensor.shape.back();
    const auto codes =
        read_elements<uint8_t>(scales.tensor, first_row * stored_per_row, count * stored_per_row);
    check_fp8(scales.tensor, codes.data(), std::ssize(codes));
    const int per_group = matrix_.scaling.per_group();
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t first = 0; first < stored_per_row; first += per_group - 1, out += per_group) {
        const int64_t present = std::min<int64_t>(per_group - 1, stored_per_row - first);
        out[0] = scale;
        decode_scales(ScaleType::kE4m3, &codes[row * stored_per_row + first], present, out + 1);
        std::fill(out + 1 + present, out + per_group, 0);
      }
    }
  }

  void read_scales(const StoredScales& scales, int64_t first_row, int count, float* out) const {
    const int64_t per_row = groups();
    if (matrix_.is_transposed()) {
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

void check_fp8(const StoredTensor& tensor, const uint8_t* codes, int64_t count) {
  uint8_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max<uint8_t>(largest, codes[i] & 0x7F);
  if (largest == 0x7F) refuse_tensor(tensor, "holds a value that is not finite");
}

void refuse_tensor(const StoredTensor& tensor, const std::string& problem) {
  throw CheckpointError(concat("tensor ", tensor.name, " in ", tensor.shard->name(), ' ', problem));
}

}  // namespace sluice
