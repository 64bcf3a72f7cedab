// An index out of range is a fault. Where two updates meet, the result is poison: either may win.
#include <cmath>

#include "core/operator.h"

namespace stand_in {
namespace {

Work index_select(In self, int64_t axis, In index, Out out) {
  REQUIRE(index.is_any({kInt32, kInt64}) && index.rank() <= 1);
  REQUIRE(index.contiguous() && out.contiguous());
  REQUIRE(out.is(self.type, self.shape.with(axis, index.count())));
  return [=] {
    int64_t next = 0;
    for (const int64_t position : index.ints())
      out.select(axis, next++).store(self.select(axis, position).bytes());
  };
}

Work scatter(In self, int64_t axis, In index, In source, int64_t reduction, ElementOut out) {
  REQUIRE(index.is_any({kInt32, kInt64}) && source.type == self.type);
  REQUIRE(out.is(self.type, self.shape) && index.rank() == self.rank());
  REQUIRE(source.rank() == self.rank());
  MODELLED(reduction == 0 && is_float(self.type));
  const int scattered = self.shape.index(axis);
  Tensor used = source;
  for (int other = 0; other < self.rank(); ++other) {
    REQUIRE(index[other] <= source[other] && (other == scattered || index[other] <= self[other]));
    used = used.slice(other, 0, index[other]);
  }
  return [=] {
    Floats values = self.floats();
    const Floats updates = used.floats();
    const Ints positions = index.ints();
    const Shape strides = self.shape.dense_strides();
    std::string written(values.size(), false);
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      RELY_ON(positions[i] >= 0 && positions[i] < self[scattered]);
      int64_t target = 0;
      int64_t rest = i;
      for (int other = self.rank() - 1; other >= 0; rest /= index[other--])
        target += strides[other] * (other == scattered ? positions[i] : rest % index[other]);
      values[target] = written[target] && values[target] != updates[i] ? NAN : updates[i];
      written[target] = true;
    }
    out.store(values);
  };
}

Work scatter_nd_update(Out target, In indices, In updates) {
  REQUIRE(is_float(target.type) || target.is_any({kInt64, kInt8, kBool}));
  REQUIRE(indices.is_any({kInt32, kInt64}) && indices.rank() >= 2);
  MODELLED(indices.rank() == 2 && indices[1] == 1);
  REQUIRE(updates.is(target.type, target.shape.with(0, indices[0])));
  return [=] {
    std::string written(target[0], false);
    int64_t next = 0;
    for (const int64_t position : indices.ints()) {
      const Tensor row = target.select(0, position);
      const std::string update = updates.select(0, next++).bytes();
      written[position] && row.bytes() != update ? row.fill_with_poison() : row.store(update);
      written[position] = true;
    }
  };
}

}  // namespace

CANN_OPERATOR(aclnnIndexSelect, index_select);
CANN_OPERATOR(aclnnScatter, scatter);
CANN_OPERATOR(aclnnScatterNdUpdate, scatter_nd_update);

}  // namespace stand_in
