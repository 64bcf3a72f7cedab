#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "base/hadamard.h"

namespace sluice::cpu {

// Where rows of activations lie once they are encoded for each kind of matrix that reads them:
// all the rows for one kind, then all the rows for the next.
class EncodedRows {
 public:
  // The rows that it is given have already been through the rotation `done`, if that is not 0.
  EncodedRows(const Kernels& kernels, int cols, int max_rows, int done = 0)
      : kernels_(&kernels), cols_(cols), max_rows_(max_rows), done_(done) {}

  static bool are_shared(const PackedMatrix& one, const PackedMatrix& other) {
    return Encoding(one) == Encoding(other);
  }

  void add_reader(const PackedMatrix& matrix) {
    if (find(matrix) != regions_.end()) return;
    const size_t stride = kernels_->encoded_bytes(matrix.format, cols_);
    regions_.push_back({Encoding(matrix), bytes_, stride});
    bytes_ += stride * max_rows_;
  }

  size_t bytes() const { return bytes_; }

  std::byte* row(std::byte* memory, const PackedMatrix& reader, int index) const {
    return find(reader)->row(memory, index);
  }

  // `floats` is room for a row.
  void encode(const float* values, float* floats, std::byte* memory, int index) const {
    for (const Region& region : regions_) {
      const bool rotates = region.rotation != done_;
      if (rotates) rotate_blocks(values, cols_, region.rotation, floats);
      kernels_->encode(region.form, rotates ? floats : values, cols_, region.row(memory, index));
    }
  }

  // INT8 rows reach the matrices that take them as they are. Every reader must be content with the
  // rotation that has been done.
  void encode_wire(WireFormat wire_format, const std::byte* wire, float* floats, std::byte* memory,
                   int index) const {
    bool decoded = false;
    for (const Region& region : regions_) {
      if (takes_int8_rows(region.form) && wire_format == WireFormat::kInt8) {
        kernels_->encode_int8_wire(region.form, wire, cols_, region.row(memory, index));
        continue;
      }
      if (!std::exchange(decoded, true)) kernels_->from_wire(wire_format, wire, cols_, floats);
      kernels_->encode(region.form, floats, cols_, region.row(memory, index));
    }
  }

 private:
  struct Encoding {
    explicit Encoding(const PackedMatrix& reader)
        : form(input_form(reader.format)), rotation(reader.rotation) {}
    bool operator==(const Encoding&) const = default;

    DType form;
    int rotation;
  };

  struct Region : Encoding {
    size_t offset;
    size_t stride;

    std::byte* row(std::byte* memory, int index) const { return memory + offset + index * stride; }
  };

  std::vector<Region>::const_iterator find(const PackedMatrix& matrix) const {
    return std::ranges::find_if(regions_,
                                [&](const Encoding& region) { return region == Encoding(matrix); });
  }

  const Kernels* kernels_;
  int cols_;
  int max_rows_;
  int done_;
  std::vector<Region> regions_;
  size_t bytes_ = 0;
};

}  // namespace sluice::cpu
