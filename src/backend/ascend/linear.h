#pragma once

#include "backend/ascend/packing.h"
#include "backend/ascend/row_ops.h"
#include "backend/backend.h"

namespace sluice::ascend {

// Neighbouring parts of one format become one matrix.
class AscendLinear : public Linear {
 public:
  AscendLinear(Context& context, Packer& packer, std::span<const Weight> parts);

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }

  // out = scale * (W x + bias), for `out` of any float type.
  void apply(const Tensor& x, float scale, const Tensor& out) const;
  // W x + bias in scratch memory, in `type`.
  Tensor product(const Tensor& x, Type type) const;
  // The widest type that its matrices give without a conversion.
  Type widest_type() const;
  // out = scale * the given rows of an embedding table, in FP32.
  void embed(const std::vector<Token>& ids, Range held, float scale, const Tensor& out) const;

 private:
  struct Matrix {
    Tensor values;  // NZ [inputs, outputs], or else [outputs, inputs]
    Tensor scales;
    int first_output = 0;
    int outputs = 0;

    bool is_int8() const { return values.type == Type::kInt8; }
  };

  void add_matrix(Packer& packer, std::span<const Weight> parts);
  void run(const Matrix& matrix, const Rows& x, const Tensor& out) const;

  Context& context_;
  int inputs_;
  int outputs_ = 0;
  std::vector<Matrix> matrices_;
  Tensor bias_;
};

}  // namespace sluice::ascend
