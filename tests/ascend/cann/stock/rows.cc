// Operators that work along one axis.
#include <cmath>

#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {
namespace {

// The other axes keep their order.
Tensor with_axis_last(Tensor tensor, int64_t axis) {
  for (int from = tensor.shape.index(axis); from + 1 < tensor.rank(); ++from)
    tensor = tensor.swap_axes(from, from + 1);
  return tensor;
}

using Reduction = float (*)(const float* row, int64_t length);

Work reduce(const Tensor& self, const Ints& axes, bool keep_axis, const Tensor& out,
            Reduction reduction) {
  MODELLED(axes.size() == 1 && is_float(self.type) && self.count() > 0);
  const int64_t axis = axes[0];
  REQUIRE(out.shape == (keep_axis ? self.shape.with(axis, 1) : self.shape.without(axis)));
  return [=] {
    Floats rows = with_axis_last(self, axis).floats();
    round_to(out.type, rows);
    Floats results(out.count());
    for (int64_t i = 0; i < out.count(); ++i)
      results[i] = reduction(&rows[i * self[axis]], self[axis]);
    out.store(results);
  };
}

int64_t position_of_largest(const float* row, int64_t length) {
  int64_t best = 0;
  for (int64_t i = 1; i < length; ++i)
    if (exceeds(row[i], row[best])) best = i;
  return best;
}

Work reduce_sum(In self, IntArray axes, bool keep_axes, Type type, Out out) {
  REQUIRE(out.type == type);
  return reduce(self, axes, keep_axes, out, [](const float* row, int64_t length) {
    double sum = 0;
    for (int64_t i = 0; i < length; ++i) sum += row[i];
    return static_cast<float>(sum);
  });
}

Work amax(In self, IntArray axes, bool keep_axes, Out out) {
  REQUIRE(out.type == self.type);
  return reduce(self, axes, keep_axes, out, [](const float* row, int64_t length) {
    return row[position_of_largest(row, length)];
  });
}

Work arg_max(In self, int64_t axis, bool keep_axis, Out out) {
  REQUIRE(out.is_any({kInt32, kInt64}));
  MODELLED(self[axis] <= 1 << 24);  // a position passes through a float
  return reduce(self, {axis}, keep_axis, out, [](const float* row, int64_t length) {
    return static_cast<float>(position_of_largest(row, length));
  });
}

Work cumsum(In self, int64_t axis, Type type, ElementOut out) {
  REQUIRE(out.is(type, self.shape));
  MODELLED(is_float(type) || !is_float(self.type));
  const int64_t length = self[axis];
  return [=] {
    const auto accumulate = [&](auto values) {
      for (int64_t i = 0; i < std::ssize(values); ++i)
        if (i % length != 0) values[i] += values[i - 1];
      with_axis_last(out, axis).store(values);
    };
    const Tensor rows = with_axis_last(self, axis);
    is_float(type) ? accumulate(rows.floats()) : accumulate(rows.ints());
  };
}

Work sort(In self, bool stable, int64_t axis, bool descending, Out values, Out indices) {
  MODELLED(is_float(self.type) && stable);
  REQUIRE(values.shape == self.shape && indices.is(kInt64, self.shape));
  const int64_t length = self[axis];
  return [=] {
    const Floats rows = with_axis_last(self, axis).floats();
    Floats sorted;
    Ints positions;
    for (size_t start = 0; start < rows.size(); start += length) {
      for (const int64_t position : sorted_positions(&rows[start], length, descending)) {
        sorted.push_back(rows[start + position]);
        positions.push_back(position);
      }
    }
    with_axis_last(values, axis).store(sorted);
    with_axis_last(indices, axis).store(positions);
  };
}

Work rms_norm(In x, In gamma, double epsilon, Out y, Out inverse_rms) {
  REQUIRE(is_float(x.type) && gamma.is_any({x.type, kF32}));
  REQUIRE(y.type == x.type && inverse_rms.type == kF32);
  MODELLED(gamma.rank() == 1);
  const int64_t width = x[-1];
  REQUIRE_TILING(gamma[0] == width && width > 0 && y.shape == x.shape && epsilon >= 0);
  REQUIRE_TILING(inverse_rms.shape == x.shape.with(-1, 1));
  return [=] {
    Floats rows = x.floats();
    const Floats weights = gamma.floats();
    Floats factors(inverse_rms.count());
    for (size_t m = 0; m < factors.size(); ++m) {
      float* row = &rows[m * width];
      factors[m] = 1 / std::sqrt(dot(row, row, width) / width + static_cast<float>(epsilon));
    }
    scale_rows_and_columns(rows, factors, weights);
    y.store(rows);
    inverse_rms.store(factors);
  };
}

Work swi_glu(In x, int64_t axis, Out out) {
  REQUIRE(is_float(x.type) && x.contiguous() && out.contiguous() && x[axis] % 2 == 0);
  REQUIRE(out.is(x.type, x.shape.with(axis, x[axis] / 2)));
  return
      [=] { with_axis_last(out, axis).store(swiglu(with_axis_last(x, axis).floats(), x[axis])); };
}

Work dynamic_quant(In x, Null, Out y, Out scale) {
  REQUIRE(is_half(x.type) && x.rank() >= 2 && y.shape == x.shape);
  REQUIRE(y.type == kInt8 || (chip() == Chip::kA5 && y.is_any({kFp8E4M3, kFp8E5M2})));
  REQUIRE(scale.is(kF32, x.shape.without(-1)));
  MODELLED(x[-1] > 0);
  return [=] {
    Floats rows = x.floats();
    scale.store(quantize_rows(rows, x[-1]));
    y.store(rows);
  };
}

}  // namespace

CANN_OPERATOR(aclnnReduceSum, reduce_sum);
CANN_OPERATOR(aclnnAmax, amax);
CANN_OPERATOR(aclnnArgMax, arg_max);
CANN_OPERATOR(aclnnCumsum, cumsum);
CANN_OPERATOR(aclnnSort, sort);
CANN_OPERATOR(aclnnRmsNorm, rms_norm);
CANN_OPERATOR(aclnnSwiGlu, swi_glu);
CANN_OPERATOR(aclnnDynamicQuant, dynamic_quant);

}  // namespace stand_in
