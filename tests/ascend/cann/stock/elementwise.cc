#include <algorithm>
#include <cmath>

#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {
namespace {

bool is_number(Type type) {
  return is_float(type) || type == kInt8 || type == kUint8 || type == kInt32 || type == kInt64 ||
         type == kBool;
}

// The type that two operands are computed in.
Type promote(Type a, Type b) {
  MODELLED(is_number(a) && is_number(b));
  if (a == b) return a;
  if (is_float(a) && is_float(b)) return kF32;
  if (is_float(a) || b == kBool) return a;
  if (is_float(b) || a == kBool) return b;
  MODELLED(size_of(a) != size_of(b));
  return size_of(a) > size_of(b) ? a : b;
}

bool converts_to(Type from, Type to) {
  return is_number(to) && (is_float(to) || (!is_float(from) && (to != kBool || from == kBool)));
}

// `out` must have exactly the shape that the inputs broadcast to.
void check_broadcast(std::initializer_list<Tensor> inputs, const Tensor& out) {
  int rank = 0;
  for (const Tensor& input : inputs) {
    input.broadcast_to(out.shape);
    rank = std::max(rank, input.rank());
  }
  REQUIRE(out.rank() == rank);
  for (int axis = -rank; axis < 0; ++axis) {
    bool an_input_fills_the_axis = false;
    for (const Tensor& input : inputs)
      an_input_fills_the_axis |= axis >= -input.rank() && input[axis] == out[axis];
    REQUIRE(an_input_fills_the_axis);
  }
}

Floats spread(const Tensor& input, const Tensor& out, Type type) {
  Floats values = input.broadcast_to(out.shape).floats();
  round_to(type, values);
  return values;
}

template <typename Function>
Work unary(const Tensor& self, const Tensor& out, Function function) {
  MODELLED(is_float(self.type));
  REQUIRE(is_float(out.type) && out.shape == self.shape);
  return [=] {
    Floats values = self.floats();
    for (float& value : values) value = function(value);
    round_to(self.type, values);
    out.store(values);
  };
}

template <typename Function>
Work binary(const Tensor& self, const Tensor& other, const Tensor& out, Function function) {
  const Type type = promote(self.type, other.type);
  check_broadcast({self, other}, out);
  return [=] {
    if (is_float(type)) {
      Floats values = spread(self, out, type);
      const Floats others = spread(other, out, type);
      std::transform(values.begin(), values.end(), others.begin(), values.begin(), function);
      round_to(type, values);
      out.store(values);
    } else {
      Ints values = self.broadcast_to(out.shape).ints();
      const Ints others = other.broadcast_to(out.shape).ints();
      std::transform(values.begin(), values.end(), others.begin(), values.begin(), function);
      out.store(values);
    }
  };
}

Work copy(ElementOut self, In source) {
  const Tensor wide = source.broadcast_to(self.shape);
  return [=] {
    if (self.type == source.type) return self.store(wide.bytes());
    if (!is_float(source.type) && self.type != kBool) return self.store(wide.ints());
    Floats values = wide.floats();
    if (!is_float(self.type) && self.type != kBool)
      for (float& value : values) value = std::trunc(value);
    self.store(values);
  };
}

Work add(In self, In other, Scalar alpha, ElementOut out) {
  REQUIRE_GIVEN(alpha.present);
  const Type type = promote(self.type, other.type);
  REQUIRE(converts_to(type, out.type));
  const bool alpha_is_an_integer = alpha.type == kInt32 || alpha.type == kInt64;
  REQUIRE(is_float(type) || alpha_is_an_integer);
  return binary(self, other, out, [factor = alpha.value](auto a, auto b) {
    return a + static_cast<decltype(a)>(factor) * b;
  });
}

Work mul(In self, In other, ElementOut out) {
  REQUIRE(converts_to(promote(self.type, other.type), out.type));
  return binary(self, other, out, std::multiplies());
}

Work greater(In self, In other, ElementOut out) { return binary(self, other, out, std::greater()); }

Work mul_scalar(In self, Scalar other, ElementOut out) {
  REQUIRE_GIVEN(other.present);
  return unary(self, out,
               [factor = static_cast<float>(other.value)](float x) { return x * factor; });
}

Work clamp(In self, Scalar low, Scalar high, ElementOut out) {
  REQUIRE_GIVEN(low.present || high.present);
  const double least = low.present ? low.value : -INFINITY;
  const double most = high.present ? high.value : INFINITY;
  if (is_float(self.type))
    return unary(self, out,
                 [=](float x) { return std::min<float>(std::max<float>(x, least), most); });
  MODELLED(self.is_any({kInt32, kInt64}) && out.type == self.type);
  const auto is_integer = [](Scalar bound) {
    return !bound.present || bound.type == kInt32 || bound.type == kInt64;
  };
  // On A5 a float bound makes the result a float, which an integer output cannot take.
  REQUIRE(out.shape == self.shape &&
          (chip() != Chip::kA5 || (is_integer(low) && is_integer(high))));
  return [=] {
    Ints values = self.ints();
    for (int64_t& x : values) x = std::min(std::max<double>(x, least), most);
    out.store(values);
  };
}

Work nan_to_num(In self, float nan, float highest, float lowest, ElementOut out) {
  REQUIRE(out.type == self.type);
  return unary(self, out, [=](float x) {
    if (std::isinf(x)) return x > 0 ? highest : lowest;
    return std::isnan(x) ? nan : x;
  });
}

Work exponential(In self, ElementOut out) {
  return unary(self, out, [](float x) { return std::exp(x); });
}

Work sigmoid(In self, ElementOut out) {
  return unary(self, out, [](float x) { return 1 / (1 + std::exp(-x)); });
}

Work swish(In self, ElementOut out) {
  REQUIRE(out.type == self.type);
  return unary(self, out, silu);
}

Work gelu(In self, int64_t approximate, ElementOut out) {
  REQUIRE(out.type == self.type && (approximate == 0 || approximate == 1));
  return unary(self, out, [=](float x) {
    const double inner = std::sqrt(M_2_PI) * (x + 0.044715 * x * x * x);
    return x * (1 + (approximate == 1 ? std::tanh(inner) : std::erf(x * M_SQRT1_2))) / 2;
  });
}

Work softplus(In self, Scalar beta, Scalar threshold, ElementOut out) {
  REQUIRE_GIVEN(beta.present && threshold.present);
  return unary(self, out, [slope = beta.value, linear_from = threshold.value](float x) {
    return slope * x > linear_from ? x : std::log1p(std::exp(slope * x)) / slope;
  });
}

}  // namespace

CANN_OPERATOR(aclnnInplaceCopy, copy);
CANN_OPERATOR(aclnnAdd, add);
CANN_OPERATOR(aclnnMul, mul);
CANN_OPERATOR(aclnnGtTensor, greater);
CANN_OPERATOR(aclnnMuls, mul_scalar);
CANN_OPERATOR(aclnnClamp, clamp);
CANN_OPERATOR(aclnnNanToNum, nan_to_num);
CANN_OPERATOR(aclnnExp, exponential);
CANN_OPERATOR(aclnnSigmoid, sigmoid);
CANN_OPERATOR(aclnnSilu, swish);
CANN_OPERATOR(aclnnGeluV2, gelu);
CANN_OPERATOR(aclnnSoftplus, softplus);

}  // namespace stand_in
