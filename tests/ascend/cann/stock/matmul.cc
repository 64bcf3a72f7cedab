#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {
namespace {

void check_product(const Tensor& left, const Tensor& weight, const Tensor& out) {
  MODELLED(left.rank() == 2 && weight.rank() == 2);
  REQUIRE(left[1] == weight[0] && out.shape == Shape{left[0], weight[1]} && out.contiguous());
  REQUIRE(weight.format != kNz || (weight[0] > 1 && weight[1] > 1));
  check_weight(weight);
}

Work float_product(const Tensor& left, const Tensor& weight, const Tensor& out, int8_t math_type) {
  REQUIRE(is_float(left.type) && is_float(weight.type) && is_float(out.type));
  REQUIRE(left.type == weight.type || chip() == Chip::kA5 ||
          (left.type != kBf16 && weight.type != kBf16));
  MODELLED(left.type == weight.type && out.is_any({left.type, kF32}));
  MODELLED(math_type == 0);
  check_product(left, weight, out);
  return [=] { out.store(multiply(left.floats(), weight)); };
}

Work matmul(In self, In weight, Out out, int8_t math_type) {
  return float_product(self, weight, out, math_type);
}

Work matmul_weight_nz(In self, Weight weight, Out out, int8_t math_type) {
  REQUIRE(weight.format == kNz);
  return float_product(self, weight, out, math_type);
}

Work quant_matmul(In x1, Weight x2, MaybeIn x1_scale, In x2_scale, Null, Null, Null, Null, Null,
                  bool transpose_x1, bool transpose_x2, int64_t group_size, Out out) {
  REQUIRE(x1.type == kInt8 && x2.type == kInt8 && group_size == 0);
  MODELLED(!transpose_x1 && x1_scale && is_half(out.type));
  REQUIRE(x2_scale.type == kF32 || (x2_scale.type == kBf16 && out.type == kBf16));
  const Tensor weight = transpose_x2 ? x2.swap_axes(-1, -2) : Tensor(x2);
  check_product(x1, weight, out);
  REQUIRE(x1.count() > 0 && x1.contiguous() && x1_scale.contiguous() && x2_scale.contiguous());
  REQUIRE(x1_scale.is(kF32, {x1[0]}) && x2_scale.rank() == 1);
  const Tensor channel_scales = x2_scale.broadcast_to({weight[1]});
  return [=] {
    Floats sums = multiply(x1.floats(), weight);
    scale_rows_and_columns(sums, x1_scale.floats(), channel_scales.floats());
    out.store(sums);
  };
}

Work quant_matmul_v5(In x1, Weight x2, MaybeIn x1_scale, In x2_scale, Null, Null, Null, Null, Null,
                     bool transpose_x1, bool transpose_x2, int64_t group_size, Out out) {
  REQUIRE(x2.format != kNz || chip() != Chip::kA5);
  return quant_matmul(x1, x2, x1_scale, x2_scale, {}, {}, {}, {}, {}, transpose_x1, transpose_x2,
                      group_size, out);
}

Work quant_matmul_weight_nz(In x1, Weight x2, MaybeIn x1_scale, In x2_scale, Null, Null, Null, Null,
                            Null, bool transpose_x1, bool transpose_x2, int64_t group_size,
                            Out out) {
  REQUIRE(x2.format == kNz && (x2.contiguous() || chip() == Chip::kA5));
  return quant_matmul(x1, x2, x1_scale, x2_scale, {}, {}, {}, {}, {}, transpose_x1, transpose_x2,
                      group_size, out);
}

void check_grouped_types(const Tensor& x, const Tensor& weight, const Tensor& scale,
                         const Tensor& token_scale, const Tensor& out) {
  REQUIRE(x.type == weight.type);
  if (weight.type != kInt8) {
    REQUIRE(is_half(x.type) && out.type == x.type && !scale && !token_scale);
    return;
  }
  MODELLED(is_half(out.type) && scale && token_scale);
  if (chip() == Chip::kA5) {
    REQUIRE(scale.type == kF32 || (scale.type == kBf16 && out.type == kBf16));
  } else {
    REQUIRE(scale.type == (out.type == kBf16 ? kBf16 : kF32));
  }
  REQUIRE(scale.shape == Shape{weight[0], weight[2]} && token_scale.is(kF32, {x[0]}));
}

Work grouped_matmul_weight_nz(InList xs, WeightList weights, Null, MaybeInList scales, Null, Null,
                              Null, MaybeInList token_scales, In groups, Null, Null, Null,
                              int64_t split_item, int64_t group_type, int64_t group_list_type,
                              int64_t activation, Null, int64_t quant_group_size, OutList outs,
                              Null, Null) {
  MODELLED(xs.size() == 1 && weights.size() == 1 && outs.size() == 1);
  MODELLED(group_type == 0 && activation == 0 && quant_group_size == 0);
  MODELLED(group_list_type == 0 || group_list_type == 1);
  REQUIRE((split_item == 2 || split_item == 3) && scales.size() <= 1 && token_scales.size() <= 1);
  const Tensor& x = xs[0];
  const Tensor& weight = weights[0];
  const Tensor& out = outs[0];
  const Tensor scale = scales.empty() ? Tensor() : scales[0];
  const Tensor token_scale = token_scales.empty() ? Tensor() : token_scales[0];
  REQUIRE(x.rank() == 2 && weight.rank() == 3 && weight.format == kNz);
  check_grouped_types(x, weight, scale, token_scale, out);
  check_weight(weight);
  const bool tiles_are_full = weight.storage.count() == weight.count();
  REQUIRE(tiles_are_full && x[1] == weight[1] && out.shape == Shape{x[0], weight[2]});
  REQUIRE(x.contiguous() && out.contiguous() && groups.is(kInt64, {weight[0]}) &&
          weight[0] <= 1024);
  const bool counts = group_list_type == 1;
  REQUIRE(!counts || weight[0] > 1 || chip() == Chip::kA5);
  return [=] {
    out.fill_with_poison();
    int64_t first = 0;
    int64_t expert = 0;
    for (const int64_t entry : groups.ints()) {
      const int64_t rows = counts ? entry : entry - first;
      RELY_ON(rows >= 0 && first + rows <= x[0]);
      if (rows > 0) {
        Floats sums = multiply(x.slice(0, first, rows).floats(), weight.select(0, expert));
        if (scale) {
          scale_rows_and_columns(sums, token_scale.slice(0, first, rows).floats(),
                                 scale.select(0, expert).floats());
        }
        out.slice(0, first, rows).store(sums);
      }
      first += rows;
      ++expert;
    }
  };
}

}  // namespace

CANN_OPERATOR(aclnnMatmul, matmul);
CANN_OPERATOR(aclnnMatmulWeightNz, matmul_weight_nz);
CANN_OPERATOR(aclnnQuantMatmulV5, quant_matmul_v5);
CANN_OPERATOR(aclnnQuantMatmulWeightNz, quant_matmul_weight_nz);
CANN_OPERATOR(aclnnGroupedMatmulWeightNz, grouped_matmul_weight_nz);

}  // namespace stand_in
