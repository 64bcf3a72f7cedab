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
  kRows,            // [rows, cols], as RowSource gives them; rows may be padded
  kSignedBytes,     // 4-bit codes, each in an I8 of its own
  kInputMajor,      // GPTQ: I32 [cols / 8, rows], with the scales transposed too
  kSignedRowPairs,  // ModelSlim: I8 [rows / 2, cols], a byte holding a code of each of two rows
};

struct StoredScales {
  StoredTensor tensor;
  int64_t rows_per_scale = 1;
  // A static scheme stores each scale times this one value. An I64 holds an F32 in its low half.
  std::optional<StoredTensor> divisor;
};

// A tensor that must hold only what a symmetric matrix in plain order would.
struct FixedTensor {
  enum class Content {
    kZeros,
    kMidpoints,     // nibbles of 8
    kGptqZeros,     // nibbles of 8, or of 7 where the writer subtracted one
    kGroupIndices,  // I32: each column's group
  };
  StoredTensor tensor;
  Content content = Content::kZeros;
};

struct StoredMatrix {
  StoredTensor values;
  DType dtype = DType::kBf16;
  int64_t rows = 0;
  int cols = 0;
  CodeLayout layout = CodeLayout::kRows;
  Scaling scaling;
  std::optional<StoredScales> scales;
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

// Throws CheckpointError: "tensor NAME in FILE `problem`".
[[noreturn]] void refuse_tensor(const StoredTensor& tensor, const std::string& problem);

}  // namespace sluice
