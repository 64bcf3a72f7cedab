#pragma once

#include <span>
#include <vector>

#include "backend/cuda/context.h"

namespace sluice::cuda {

EncodedRows lay_out_encoded_rows(BumpAllocator& allocator, int64_t rows, int cols);

// Residuals and logits are FP32, projections BF16, and the inputs of matrices EncodedRows.
class CudaBuffer : public Buffer {
 public:
  CudaBuffer(const Context& context, BufferKind kind, int max_cols);

  BufferKind kind() const { return kind_; }
  int max_rows() const { return max_rows_; }
  bool holds_floats() const {
    return kind_ == BufferKind::kResidual || kind_ == BufferKind::kLogits;
  }
  bool is_encoded() const { return !holds_floats() && kind_ != BufferKind::kProjection; }
  void set_cols(int cols) { cols_ = cols; }

  void* data() const { return memory_.data(); }
  Rows<float> floats() const { return {memory_.data<float>(), cols_}; }
  Rows<Bf16> bf16() const { return {memory_.data<Bf16>(), cols_}; }
  EncodedRows encoded() const;

  void read(int first_row, std::span<float> values) const override;
  void write(int cols, std::span<const float> values) override;
  void overwrite(int first_row, std::span<const float> values) override;

 private:
  std::vector<float> padded_rows(std::span<const float> values) const;

  const Context& context_;
  BufferKind kind_;
  int max_rows_;
  int max_cols_;
  int cols_;
  DeviceMemory memory_;
};

}  // namespace sluice::cuda
