#pragma once

#include "moe/token_dispatcher.h"

namespace sluice {

// Takes a rank's tokens to their experts, wherever those live, and brings the results home. One
// serves all layers. Every rank makes every call, even with no tokens. Nothing is allocated.
class Exchange {
 public:
  // `transport` is null for a rank on its own. Unfused, each stage ends before the next begins.
  Exchange(const ExchangeShape& shape, Transport* transport, bool fused, ExchangeLog& log);

  const ExchangeShape& shape() const { return shape_; }
  int rank() const { return transport_ != nullptr ? transport_->rank() : 0; }

  // Fills `call.results`. Those of skipped pairs are zero.
  void run(const ExchangeCall& call);
  // After a call that threw: forgets the rows that were on their way.
  void reset();

 private:
  void run_fused_round(const ExchangeCall& call);
  void run_unfused_round(const ExchangeCall& call);
  void choose_batches(const ExchangeCall& call, size_t limit);
  void add_batches(const ExchangeCall& call, int expert, size_t limit);
  void compute_batches(const ExchangeCall& call);
  void wait_until(FunctionRef<bool()> done);

  ExchangeShape shape_;
  Transport* transport_;
  bool fused_;
  ExchangeLog& log_;
  ExpertQueues queues_;
  TokenDispatcher dispatcher_;
  std::vector<ExpertRow> rows_;
  std::vector<ExpertBatch> batches_;
};

// A rank's memory for its message queues and for the tokens of other ranks.
int64_t exchange_buffer_bytes(const ModelSpec& spec, const MoePlan& moe, int ranks, int max_rows);

}  // namespace sluice
