#pragma once

// Readers for each way in which checkpoints lay out a matrix's codes and scales.

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"

namespace sluice {

enum class CodeLayout {
  kRows,          // [rows, cols], as RowSource gives them; rows may be padded
  kSignedBytes,   // 4-bit codes, each in an I8 of its own
  kInputMajor,    // GPTQ: I32 [words of a row, rows], with the scales transposed too
  kOutputPacked,  // AWQ: I32 [cols, rows / 8], the even rows of each eight first; scales as GPTQ's
  kSignedRowPairs,  // ModelSlim: I8 [rows / 2, cols], a byte holding a code of each of two rows
};

struct StoredScales {
  StoredTensor tensor;
  int64_t rows_per_scale = 1;
  // A static scheme stores each scale times this one value. An I64 holds an F32 in its low half.
  std::optional<StoredTensor> divisor = {};
  // NVFP4's one scale, for which those of `tensor` are the multipliers.
  std::optional<StoredTensor> global = {};
  bool global_is_inverse = false;
};

// Unsigned, and packed along the rows into I32: [words, groups] or, with transposed scales,
// [groups, words].
struct StoredZeroPoints {
  StoredTensor tensor;
  int shortfall = 0;  // the first version of GPTQ stores each one less one
};

// A tensor that must hold only what a symmetric matrix in plain order would.
struct FixedTensor {
  enum class Content {
    kZeros,
    kMidpoints,     // packed codes that stand for zero
    kGptqZeros,     // the same, or each less one
    kGroupIndices,  // I32: each column's group
  };
  StoredTensor tensor;
  Content content = Content::kZeros;
};

struct StoredMatrix {
  bool is_transposed() const {
    return layout == CodeLayout::kInputMajor || layout == CodeLayout::kOutputPacked;
  }

  StoredTensor values;
  DType dtype = DType::kBf16;
  int64_t rows = 0;
  int cols = 0;
  CodeLayout layout = CodeLayout::kRows;
  Scaling scaling;
  std::optional<StoredScales> scales;
  std::optional<StoredZeroPoints> zero_points;
  std::vector<FixedTensor> fixed;
  std::string_view remark;
};

inline bool is_float(const StoredTensor& tensor) {
  return tensor.dtype == "BF16" || tensor.dtype == "F16" || tensor.dtype == "F32";
}

// The type of a tensor of scales. U8 is E8M0.
ScaleType scale_type_of(const StoredTensor& tensor);

// It refuses damaged values as it meets them, by the tensor's name.
std::shared_ptr<const RowSource> read_rows_of(StoredMatrix matrix);

// Refuses E4M3's NaNs.
void check_fp8(const StoredTensor& tensor, const uint8_t* codes, int64_t count);

// Throws CheckpointError: "tensor NAME in FILE `problem`".
[[noreturn]] void refuse_tensor(const StoredTensor& tensor, const std::string& problem);

}  // namespace sluice
