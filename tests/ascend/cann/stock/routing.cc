// Choosing experts, and ordering rows by expert on one device.
#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {
namespace {

Work gating_top_k_softmax(In x, Null, int64_t k, int64_t renormalise, bool wants_softmax, Out y,
                          Out ids, MaybeOut probabilities) {
  REQUIRE(is_float(x.type) && y.type == x.type && ids.type == kInt32);
  REQUIRE(y.contiguous() && ids.contiguous());
  const int64_t experts = x[-1];
  REQUIRE_TILING((x.rank() == 2 || x.rank() == 3) && x.count() > 0);
  REQUIRE_TILING(k > 0 && k <= experts && k <= 1024 && (renormalise == 0 || renormalise == 1));
  REQUIRE_TILING(y.shape == x.shape.with(-1, k) && ids.shape == y.shape);
  const bool stores_softmax = wants_softmax && renormalise == 0;
  REQUIRE_TILING(!stores_softmax || probabilities.is(kF32, x.shape));
  return [=] {
    Floats rows = x.floats();
    Floats weights;
    Ints winners;
    for (size_t start = 0; start < rows.size(); start += experts) {
      if (renormalise == 0) softmax(&rows[start], experts);
      const Ints order = sorted_positions(&rows[start], experts, true);
      for (int64_t i = 0; i < k; ++i) {
        winners.push_back(order[i]);
        weights.push_back(rows[start + order[i]]);
      }
      if (renormalise == 1) softmax(&weights[weights.size() - k], k);
    }
    y.store(weights);
    ids.store(winners);
    if (stores_softmax) probabilities.store(rows);
  };
}

Work init_routing(In x, In ids, MaybeIn scale, Null, int64_t active_rows, int64_t /*capacity*/,
                  int64_t experts, int64_t drop_mode, int64_t count_type, bool wants_counts,
                  int64_t quant_mode, IntArray range, int64_t index_type, Out expanded,
                  Out row_of_choice, Out counts, Out expanded_scale) {
  const bool quantises = quant_mode == 1;
  REQUIRE_TILING(drop_mode == 0 && wants_counts && (quantises || quant_mode == -1));
  MODELLED(count_type == 1 && index_type == 0 && !(quantises && scale));
  REQUIRE(is_float(x.type) || (x.type == kInt8 && !quantises));
  REQUIRE(ids.type == kInt32 && x.contiguous() && ids.contiguous());
  REQUIRE_TILING(x.rank() == 2 && ids.rank() == 2 && ids[0] == x[0] && ids.count() > 0);
  REQUIRE_TILING(range.size() == 2 && 0 <= range[0] && range[0] < range[1]);
  REQUIRE_TILING(range[1] <= experts && experts <= 10240);
  const int64_t choices = ids.count();
  REQUIRE_TILING(active_rows == choices && row_of_choice.is(kInt32, {choices}));
  REQUIRE_TILING(expanded.is(quantises ? kInt8 : x.type, {choices, x[1]}));
  REQUIRE_TILING(counts.is(kInt64, {range[1] - range[0]}) && expanded_scale.is(kF32, {choices}));
  REQUIRE_TILING(!scale || scale.is(kF32, {x[0]}));
  return [=] {
    const Ints chosen = ids.ints();
    for (const int64_t id : chosen) RELY_ON(id <= experts);
    Floats rows = x.floats();
    const Floats scales = quantises ? quantize_rows(rows, x[1]) : scale ? scale.floats() : Floats();
    Floats sorted_rows;
    Floats sorted_scales;
    Ints places(choices, -1);
    Ints totals(counts[0]);
    int64_t used = 0;
    for (int64_t expert = range[0]; expert < range[1]; ++expert) {
      for (int64_t choice = 0; choice < choices; ++choice) {
        if (chosen[choice] != expert) continue;
        const int64_t token = choice / ids[1];
        const float* row = &rows[token * x[1]];
        sorted_rows.insert(sorted_rows.end(), row, row + x[1]);
        if (!scales.empty()) sorted_scales.push_back(scales[token]);
        places[choice] = used++;
        ++totals[expert - range[0]];
      }
    }
    expanded.fill_with_poison();
    expanded_scale.fill_with_poison();
    expanded.slice(0, 0, used).store(sorted_rows);
    expanded_scale.slice(0, 0, std::ssize(sorted_scales)).store(sorted_scales);
    row_of_choice.store(places);
    counts.store(totals);
  };
}

Work token_unpermute(In rows, In row_of_choice, In weights, bool padded, Null, Out out) {
  REQUIRE(is_float(rows.type) && is_float(weights.type) && out.type == rows.type);
  REQUIRE(!padded && row_of_choice.type == kInt32 && out.contiguous());
  REQUIRE_TILING(rows.rank() == 2 && weights.rank() == 2 && weights[1] <= 512);
  REQUIRE_TILING(row_of_choice.shape == Shape{weights.count()} && weights.count() > 0);
  REQUIRE_TILING(out.shape == Shape{weights[0], rows[1]});
  const bool skips_zero_weights = chip() != Chip::kA5;
  return [=] {
    const Ints places = row_of_choice.ints();
    const Floats factors = weights.floats();
    Floats sums(out.count());
    for (int64_t choice = 0; choice < weights.count(); ++choice) {
      if (skips_zero_weights && factors[choice] == 0) continue;
      const Floats row = rows.select(0, places[choice]).floats();
      blend(&sums[choice / weights[1] * rows[1]], 1, factors[choice], row.data(), rows[1]);
    }
    out.store(sums);
  };
}

}  // namespace

CANN_OPERATOR(aclnnMoeGatingTopKSoftmaxV2, gating_top_k_softmax);
CANN_OPERATOR(aclnnMoeInitRoutingV3, init_routing);
CANN_OPERATOR(aclnnMoeTokenUnpermute, token_unpermute);

}  // namespace stand_in
