#include "core/expert_rows.h"

#include "core/matrix.h"

namespace stand_in {
namespace {

template <typename T>
std::vector<std::vector<T>> gather_values(Group& group, const std::string& purpose,
                                          const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const char*>(values.data());
  std::vector<std::vector<T>> by_rank;
  for (const std::string& message :
       group.gather(purpose, std::string(first, first + values.size() * sizeof(T)))) {
    std::vector<T>& received = by_rank.emplace_back(message.size() / sizeof(T));
    message.copy(reinterpret_cast<char*>(received.data()), message.size());
  }
  return by_rank;
}

}  // namespace

ExpertRows dispatch_rows(Group& group, const std::string& purpose, const Tensor& x, const Ints& ids,
                         int64_t local_experts) {
  const int64_t hidden = x[1];
  const int64_t k = std::ssize(ids) / x[0];
  const std::string terms = purpose + text(", %s rows of %ld, k %ld, %ld experts each",
                                           name_of(x.type), hidden, k, local_experts);
  const std::vector<Ints> all_ids = gather_values(group, terms, ids);
  const std::vector<Floats> all_rows = gather_values(group, terms, x.floats());
  ExpertRows arrived;
  arrived.counts.resize(local_experts);
  for (int64_t expert = 0; expert < local_experts; ++expert) {
    for (int64_t source = 0; source < group.ranks(); ++source) {
      for (int64_t choice = 0; choice < std::ssize(all_ids[source]); ++choice) {
        if (all_ids[source][choice] != group.rank() * local_experts + expert) continue;
        const float* row = &all_rows[source][choice / k * hidden];
        arrived.rows.insert(arrived.rows.end(), row, row + hidden);
        arrived.sources.push_back(source);
        arrived.choices.push_back(choice);
        ++arrived.counts[expert];
      }
    }
  }
  return arrived;
}

int64_t combine_rows(Group& group, const std::string& purpose, const ExpertRows& results,
                     const Floats& weights, const Tensor& out) {
  const int64_t hidden = out[1];
  const int64_t k = std::ssize(weights) / out[0];
  const std::vector<Ints> sources = gather_values(group, purpose, results.sources);
  const std::vector<Ints> choices = gather_values(group, purpose, results.choices);
  const std::vector<Floats> rows = gather_values(group, purpose, results.rows);
  std::vector<const float*> row_of_choice(weights.size());
  for (int rank = 0; rank < group.ranks(); ++rank) {
    for (size_t i = 0; i < sources[rank].size(); ++i) {
      if (sources[rank][i] != group.rank()) continue;
      if (static_cast<size_t>(choices[rank][i]) >= weights.size())
        fail(kKernelFault, "a row came back that this batch did not send");
      row_of_choice[choices[rank][i]] = &rows[rank][i * hidden];
    }
  }
  Floats sums(out.count());
  int64_t returned = 0;
  for (int64_t choice = 0; choice < std::ssize(weights); ++choice) {
    if (row_of_choice[choice] == nullptr) continue;
    blend(&sums[choice / k * hidden], 1, weights[choice], row_of_choice[choice], hidden);
    ++returned;
  }
  out.store(sums);
  return returned;
}

}  // namespace stand_in
