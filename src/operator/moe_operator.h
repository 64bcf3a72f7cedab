#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/cpu/router.h"
#include "comm/messages.h"
#include "comm/transport.h"
#include "moe/rounds.h"
#include "plan/precision.h"
#include "sluice/moe.h"

namespace sluice {

// What a MoeGroup does, over any transport. Before each call the ranks tell each other what they
// are about to do, so that all go ahead or all throw.
class MoeOperator {
 public:
  // `transport` is null for one rank. `sharing_ranks` of the group share this host's CPUs.
  MoeOperator(std::unique_ptr<Transport> transport, int sharing_ranks, const MoeOptions& options);

  int rank() const { return transport_ ? transport_->rank() : 0; }
  int size() const { return transport_ ? transport_->size() : 1; }
  ExpertRange local_experts(int experts) const;

  int pack(const MoeLayerView& view);
  void dispatch_ffn_combine(int number, const MoeTokens& tokens, std::span<float> out);
  void refuse(const std::string& reason);

  const Plan& plan() const { return plan_; }
  ExchangeLog& exchange_log() { return *backend_.exchange_log; }

 private:
  struct Intent {
    std::string action;  // the same on every rank
    int64_t tokens = 0;
    std::string problem{};
  };

  // Runs `prepare` on every rank, and returns the largest token count that any gave.
  template <typename Failure>
  int64_t agree(FunctionRef<Intent()> prepare);
  std::vector<Intent> gather(const Intent& own);
  // Whatever `work` throws ends the group, on every rank.
  void or_break_group(FunctionRef<void()> work);

  void run_round(const Experts& layer, const MoeTokens& tokens, const Round& round,
                 std::span<float> out);

  std::mutex mutex_;
  std::unique_ptr<Transport> transport_;
  std::string fault_;
  Message message_;
  Quantize quantize_ = Quantize::kNone;
  Plan plan_;
  Backend backend_;

  // The first layer sets the shape of all.
  std::string shape_;
  MoeSpec spec_;
  int hidden_size_ = 0;
  std::vector<Owned<Experts>> layers_;

  Owned<Routing> routing_;
  Owned<Buffer> in_;
  Owned<Buffer> sums_;
};

}  // namespace sluice
