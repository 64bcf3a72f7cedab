#pragma once

#include "core/group.h"
#include "core/tensor.h"

// The journey of rows to their experts and back, which the operators that communicate share. Rank r
// holds the r-th run of `local_experts` experts. A choice is an index into ids [tokens, k].
namespace stand_in {

struct ExpertRows {
  Floats rows;   // [count, hidden], by expert, then by source rank, then by choice
  Ints sources;  // the rank that each row came from
  Ints choices;  // and its choice there
  Ints counts;   // by local expert
};

// All ranks must give the same `purpose`. An id that no rank holds is not sent.
ExpertRows dispatch_rows(Group& group, const std::string& purpose, const Tensor& x, const Ints& ids,
                         int64_t local_experts);

// Stores each token's weighted sum of the rows that come back. Returns how many came.
int64_t combine_rows(Group& group, const std::string& purpose, const ExpertRows& results,
                     const Floats& weights, const Tensor& out);

}  // namespace stand_in
