#pragma once

#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/reference/math.h"

namespace sluice::reference {

struct Choice {
  int expert = 0;  // the shared expert comes after the routed ones
  float weight = 0;
};

class ReferenceRouter : public Router {
 public:
  ReferenceRouter(const MoeSpec& spec, const MoeWeights& weights);

  // Empty if the row is not finite.
  std::vector<Choice> route(Values x);
  std::vector<int64_t> expert_load() const override { return load_; }

 private:
  MoeSpec spec_;
  Matrix router_;
  std::optional<Matrix> shared_gate_;
  std::vector<int64_t> load_;
};

class ReferenceExperts : public Experts {
 public:
  explicit ReferenceExperts(const MoeWeights& weights);

  Row weighted_sum(Values x, const std::vector<Choice>& choices) const;

 private:
  struct Ffn {
    explicit Ffn(const FfnWeights& weights)
        : gate(weights.gate), up(weights.up), down(weights.down) {}
    Matrix gate, up, down;
  };
  std::vector<Ffn> experts_;
  int64_t routed_;
};

}  // namespace sluice::reference
