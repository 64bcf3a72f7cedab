#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "backend/cpu/kernels/kernels.h"

namespace sluice::cpu {

// Where rows of activations lie once they are encoded for each weight format that reads them:
// all the rows for one format, then all the rows for the next.
class EncodedRows {
 public:
  EncodedRows(const Kernels& kernels, int cols, int max_rows)
      : kernels_(&kernels), cols_(cols), max_rows_(max_rows) {}

  void add_format(DType format) {
    Region& region = regions_[static_cast<int>(format)];
    if (region.stride > 0) return;
    region = {.offset = bytes_, .stride = kernels_->encoded_bytes(format, cols_)};
    bytes_ += region.stride * max_rows_;
  }

  size_t bytes() const { return bytes_; }

  std::byte* row(std::byte* memory, DType format, int index) const {
    const Region& region = regions_[static_cast<int>(format)];
    return memory + region.offset + index * region.stride;
  }

  void encode(const float* values, std::byte* memory, int index) const {
    for (int i = 0; i < kDTypeCount; ++i) {
      const auto format = static_cast<DType>(i);
      if (regions_[i].stride > 0)
        kernels_->encode(format, values, cols_, row(memory, format, index));
    }
  }

  // INT8 rows reach INT8 weights as they are. `floats` is room for a row.
  void encode_wire(WireFormat wire_format, const std::byte* wire, float* floats, std::byte* memory,
                   int index) const {
    bool decoded = false;
    for (int i = 0; i < kDTypeCount; ++i) {
      const auto format = static_cast<DType>(i);
      if (regions_[i].stride == 0) continue;
      if (format == DType::kInt8 && wire_format == WireFormat::kInt8) {
        kernels_->encode_int8_wire(wire, cols_, row(memory, format, index));
        continue;
      }
      if (!std::exchange(decoded, true)) kernels_->from_wire(wire_format, wire, cols_, floats);
      kernels_->encode(format, floats, cols_, row(memory, format, index));
    }
  }

 private:
  struct Region {
    size_t offset = 0;
    size_t stride = 0;
  };

  const Kernels* kernels_;
  int cols_;
  int max_rows_;
  std::array<Region, kDTypeCount> regions_{};
  size_t bytes_ = 0;
};

}  // namespace sluice::cpu
