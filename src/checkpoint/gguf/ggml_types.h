#pragma once

#include <cstdint>
#include <string_view>

#include "base/scaling.h"

namespace sluice::gguf {

// One of ggml's tensor types, and the form that holds the same values here.
struct GgmlType {
  uint32_t id;
  std::string_view name;
  int block_cols;
  int block_bytes;
  DType dtype;
  Scaling scaling = {};  // a block is a group
  // Gives a block's codes, as `pack_codes` takes them, and its scales. Null where rows are stored
  // just as `dtype` has them.
  void (*decode)(const uint8_t* block, uint8_t* codes, float* scales) = nullptr;
};

// Null for a type that is not implemented.
const GgmlType* find_ggml_type(uint32_t id);
const GgmlType& ggml_type_named(std::string_view name);

}  // namespace sluice::gguf
