#include "backend/ascend/row_ops.h"

namespace sluice::ascend {

Tensor converted(Context& context, const Tensor& tensor, Type type) {
  if (tensor.type == type) return tensor;
  Tensor out = context.scratch(type, tensor.dims);
  context.launch(aclnn::kCopy, out, tensor);
  return out;
}

Tensor widened(Context& context, const Tensor& tensor, int64_t width) {
  const int64_t own_width = tensor.dims.back();
  if (own_width == width && tensor.contiguous()) return tensor;
  Dims dims = tensor.dims;
  dims.back() = width;
  Tensor out = context.scratch(tensor.type, dims);
  if (out.size() == 0) return out;
  if (own_width < width) context.clear(out);
  context.launch(aclnn::kCopy, out.slice(static_cast<int>(dims.size()) - 1, 0, own_width), tensor);
  return out;
}

Tensor rms_norm(Context& context, const Tensor& x, const Tensor& gamma, float eps) {
  Tensor out = context.scratch_like(x);
  Dims reduced = x.dims;
  reduced.back() = 1;
  context.launch(aclnn::kRmsNorm, x, gamma, eps, out, context.scratch(Type::kF32, reduced));
  return out;
}

Tensor layer_norm(Context& context, const Tensor& x, const Tensor& gamma, const Tensor& beta,
                  float eps) {
  const Tensor sums = context.scratch(Type::kF32, {x.dims[0], 1});
  const Tensor centred = context.scratch_like(x);
  context.launch(aclnn::kSum, x, {1}, true, Type::kF32, sums);
  context.launch(aclnn::kAdd, x, sums, {-1 / static_cast<float>(x.dims[1])}, centred);
  Tensor out = rms_norm(context, centred, gamma, eps);
  accumulate(context, beta, 1, out);
  return out;
}

Tensor select_rows(Context& context, const Tensor& table, const Tensor& indices) {
  Dims dims = table.dims;
  dims[0] = indices.size();
  Tensor out = context.scratch(table.type, dims);
  context.launch(aclnn::kIndexSelect, table, 0, indices, out);
  return out;
}

Tensor swiglu_rows(Context& context, const Tensor& projected) {
  Tensor out = context.scratch(projected.type, {projected.dims[0], projected.dims[1] / 2});
  context.launch(aclnn::kSwiGlu, projected, -1, out);
  return out;
}

Rows quantized(Context& context, const Tensor& x) {
  Rows rows = {context.scratch(Type::kInt8, x.dims), context.scratch(Type::kF32, {x.dims[0]})};
  context.launch(aclnn::kDynamicQuant, x, {}, rows.values, rows.scales);
  return rows;
}

}  // namespace sluice::ascend
