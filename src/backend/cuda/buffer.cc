#include "backend/cuda/buffer.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice::cuda {

EncodedRows lay_out_encoded_rows(BumpAllocator& allocator, int64_t rows, int cols) {
  return {.values = {allocator.take<Bf16>(rows * padded_cols(cols)), cols},
          .codes = {allocator.take<int8_t>(rows * padded_cols(cols)), cols},
          .scales = allocator.take<float>(rows)};
}

CudaBuffer::CudaBuffer(const Context& context, BufferKind kind, int max_cols)
    : context_(context),
      kind_(kind),
      max_rows_(has_row_per_output(kind) ? context.limits().max_outputs
                                         : context.limits().max_batched_tokens),
      max_cols_(max_cols),
      cols_(max_cols) {
  BumpAllocator encoded_size;
  lay_out_encoded_rows(encoded_size, max_rows_, max_cols);
  const size_t value_bytes = holds_floats() ? sizeof(float) : sizeof(Bf16);
  memory_ = context.zeroed(is_encoded() ? encoded_size.used()
                                        : value_bytes * max_rows_ * padded_cols(max_cols));
}

EncodedRows CudaBuffer::encoded() const {
  BumpAllocator allocator(memory_.data());
  EncodedRows rows = lay_out_encoded_rows(allocator, max_rows_, max_cols_);
  rows.values.cols = rows.codes.cols = cols_;
  return rows;
}

void CudaBuffer::read(int first_row, std::span<float> values) const {
  const DType dtype = holds_floats() ? DType::kF32 : DType::kBf16;
  const size_t row_bytes = size_t{1} * dtype_bytes(dtype) * padded_cols(cols_);
  const size_t rows = values.size() / cols_;
  std::vector<char> bytes(rows * row_bytes);
  context_.copy(bytes.data(), memory_.data() + first_row * row_bytes, bytes.size());
  for (size_t row = 0; row < rows; ++row)
    to_floats(dtype, &bytes[row * row_bytes], cols_, &values[row * cols_]);
}

std::vector<float> CudaBuffer::padded_rows(std::span<const float> values) const {
  const size_t rows = values.size() / cols_;
  const size_t stride = padded_cols(cols_);
  std::vector<float> padded(rows * stride);
  for (size_t row = 0; row < rows; ++row)
    std::copy_n(&values[row * cols_], cols_, &padded[row * stride]);
  return padded;
}

void CudaBuffer::overwrite(int first_row, std::span<const float> values) {
  const std::vector<float> padded = padded_rows(values);
  context_.copy(floats()[first_row], padded.data(), std::span(padded).size_bytes());
}

void CudaBuffer::write(int cols, std::span<const float> values) {
  cols_ = cols;
  if (holds_floats()) return overwrite(0, values);
  const size_t rows = values.size() / cols;
  const size_t stride = padded_cols(cols);
  const auto upload = [&](auto* target, const auto& source) {
    context_.copy(target, source.data(), std::span(source).size_bytes());
  };
  std::vector<float> padded = padded_rows(values);
  std::vector<Bf16> halves(padded.size());
  std::ranges::transform(padded, halves.begin(), float_to_bf16);
  upload(bf16().data, halves);
  if (!is_encoded()) return;

  std::ranges::transform(halves, padded.begin(), bf16_to_float);
  std::vector<int8_t> codes(padded.size());
  std::vector<float> scales(rows);
  for (size_t row = 0; row < rows; ++row)
    scales[row] = quantize_int8(&padded[row * stride], cols, &codes[row * stride]);
  upload(encoded().codes.data, codes);
  upload(encoded().scales, scales);
}

}  // namespace sluice::cuda
