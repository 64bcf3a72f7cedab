#include "backend/ascend/linear.h"

#include <algorithm>

namespace sluice::ascend {

AscendLinear::AscendLinear(Context& context, Packer& packer, std::span<const Weight> parts)
    : context_(context), inputs_(parts.front().cols) {
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last = std::find_if(
        first, parts.end(), [&](const Weight& part) { return part.format != first->format; });
    add_matrix(packer, {first, last});
    first = last;
  }
  if (std::ranges::none_of(parts, [](const Weight& part) { return part.bias != nullptr; })) return;
  std::vector<float> bias;
  for (const Weight& part : parts) {
    const auto own = part.bias ? part.bias->read_floats() : std::vector<float>(part.rows);
    bias.insert(bias.end(), own.begin(), own.end());
  }
  bias_ = float_constant(context, Type::kF32, {1, outputs_}, bias);
}

void AscendLinear::add_matrix(Packer& packer, std::span<const Weight> parts) {
  std::vector<Packer::Part> placed;
  int outputs = 0;
  for (const Weight& part : parts) {
    placed.push_back({&part, outputs});
    outputs += part.rows;
  }
  // Tokens are looked up by row, and NZ cannot hold an axis of 1.
  const bool by_rows = parts.front().role == Role::kEmbedding || outputs == 1 || inputs_ == 1;
  const Packer::Packed packed = by_rows ? packer.pack_rows({outputs, inputs_}, placed)
                                        : packer.pack_nz({inputs_, outputs}, placed);
  Matrix& matrix = matrices_.emplace_back(Matrix{packed.values, {}, outputs_, outputs});
  if (matrix.is_int8())
    matrix.scales = float_constant(context_, Type::kF32, {outputs}, packed.scales);
  outputs_ += outputs;
}

Type AscendLinear::widest_type() const {
  return std::ranges::all_of(matrices_, &Matrix::is_int8) ? context_.half() : Type::kF32;
}

void AscendLinear::run(const Matrix& matrix, const Rows& x, const Tensor& out) const {
  constexpr int8_t kKeepDtype = 0;
  const Tensor& weight = matrix.values;
  if (matrix.is_int8()) {
    context_.launch(weight.nz ? aclnn::kQuantMatmulNz : aclnn::kQuantMatmul, x.values, weight,
                    x.scales, matrix.scales, {}, {}, {}, {}, {}, false, !weight.nz, 0, out);
  } else if (weight.nz) {
    context_.launch(aclnn::kMatmulNz, x.values, weight, out, kKeepDtype);
  } else {
    context_.launch(aclnn::kMatmul, x.values, weight.transposed(), out, kKeepDtype);
  }
}

void AscendLinear::apply(const Tensor& x, float scale, const Tensor& out) const {
  const Context::Scope scope(context_);
  const Rows halves = {x, {}};
  const Rows codes =
      std::ranges::any_of(matrices_, &Matrix::is_int8) ? quantized(context_, x) : Rows();
  const bool adjusts = scale != 1 || bias_.present();
  for (const Matrix& matrix : matrices_) {
    const Tensor target = out.cols(matrix.first_output, matrix.outputs);
    const Type float_type = adjusts ? Type::kF32 : out.type;
    const Type type = matrix.is_int8() ? context_.half() : float_type;
    const bool in_place = !adjusts && type == out.type && target.contiguous();
    Tensor result = in_place ? target : context_.scratch(type, target.dims);
    run(matrix, matrix.is_int8() ? codes : halves, result);
    if (adjusts) result = converted(context_, result, Type::kF32);
    if (bias_.present())
      accumulate(context_, bias_.cols(matrix.first_output, matrix.outputs), 1, result);
    if (scale != 1) context_.launch(aclnn::kScale, result, {scale}, result);
    if (!in_place) context_.launch(aclnn::kCopy, target, result);
  }
}

Tensor AscendLinear::product(const Tensor& x, Type type) const {
  Tensor out = context_.scratch(type, {x.dims[0], outputs_});
  apply(x, 1, out);
  return out;
}

void AscendLinear::embed(const std::vector<Token>& ids, Range held, float scale,
                         const Tensor& out) const {
  if (held.size == 0) return context_.clear(out);
  std::vector<int32_t> rows;
  std::vector<float> kept;
  for (const Token id : ids) {
    rows.push_back(held.contains(id) ? id - held.first : 0);
    kept.push_back(held.contains(id) ? 1 : 0);
  }
  const Tensor tokens = context_.table(rows);
  const Matrix& table = matrices_.front();
  context_.launch(aclnn::kCopy, out, select_rows(context_, table.values, tokens));
  if (table.is_int8())
    multiply(context_, out, select_rows(context_, table.scales, tokens).split(0, tokens.size()));
  if (context_.plan().tp_size > 1)
    multiply(context_, out, context_.table(kept).split(0, tokens.size()));
  if (scale != 1) context_.launch(aclnn::kScale, out, {scale}, out);
}

}  // namespace sluice::ascend
