#pragma once

// Operators that many layers use. Those that return a tensor put it in scratch memory.

#include "backend/ascend/context.h"

namespace sluice::ascend {

// A matrix's input: 16-bit values, or INT8 codes and a scale for each row.
struct Rows {
  Tensor values;
  Tensor scales;

  int64_t count() const { return values.dims[0]; }
};

// The tensor itself if it has that type.
Tensor converted(Context& context, const Tensor& tensor, Type type);
// With zeros added to the last axis; the tensor itself if it is that wide, and contiguous.
Tensor widened(Context& context, const Tensor& tensor, int64_t width);
// Over the last axis.
Tensor rms_norm(Context& context, const Tensor& x, const Tensor& gamma, float eps);
Tensor layer_norm(Context& context, const Tensor& x, const Tensor& gamma, const Tensor& beta,
                  float eps);
Tensor select_rows(Context& context, const Tensor& table, const Tensor& indices);
// Of [gate | up].
Tensor swiglu_rows(Context& context, const Tensor& projected);
Rows quantized(Context& context, const Tensor& x);

// sum += scale * x.
inline void accumulate(Context& context, const Tensor& x, float scale, const Tensor& sum) {
  context.launch(aclnn::kAdd, sum, x, {scale}, sum);
}
// x *= factors.
inline void multiply(Context& context, const Tensor& x, const Tensor& factors) {
  context.launch(aclnn::kMul, x, factors, x);
}

}  // namespace sluice::ascend
