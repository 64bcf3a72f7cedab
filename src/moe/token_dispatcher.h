#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"
#include "moe/exchange_log.h"
#include "moe/expert_queues.h"
#include "moe/expert_worker.h"
#include "spec/dispatch.h"
#include "spec/model_spec.h"

namespace sluice {

// What is the same for every layer and call, and on every rank.
struct ExchangeShape {
  // A round's remote tokens are bounded, so larger batches take several rounds.
  int round_tokens() const;
  int max_remote_tokens() const { return (ranks - 1) * round_tokens(); }
  int max_inputs() const { return max_tokens + max_remote_tokens(); }
  size_t max_pairs() const { return size_t{1} * ranks * round_tokens() * moe.active_experts(); }
  bool operator==(const ExchangeShape&) const = default;

  MoeSpec moe;
  int hidden_size = 0;
  int max_tokens = 0;
  int ranks = 1;
  WireFormat wire = WireFormat::kBf16;
};

// One rank's side of one call.
struct ExchangeCall {
  const ExpertWorker& worker;   // it has taken the rank's own tokens already
  std::span<const int> owners;  // of each expert; the shared one is always this rank's
  DispatchMode mode;
  int tokens;
  int max_rank_tokens;            // the same on every rank
  const int32_t* experts;         // [tokens, active_experts]; -1 is skipped
  const std::byte* rows;          // [tokens] in the wire format
  uint16_t* results;              // [tokens, active_experts, hidden size]
  bool has_shared_expert = true;  // if not, its pairs are skipped
};

// The messages of a round: tokens out and in, and results back. No method blocks.
class TokenDispatcher {
 public:
  // `transport` is null for a rank on its own.
  TokenDispatcher(const ExchangeShape& shape, Transport* transport, ExpertQueues& queues,
                  ExchangeLog& log);

  void reset();
  void begin_round(const ExchangeCall& call, int first_token, int end_token);
  // Each moves what the queues have room for. Rows that arrive join the experts' queues.
  void move_rows();
  void move_results();

  // Where a remote token's result must be put, for the next `move_results` to send it home.
  uint16_t* result_for(const Pair& remote);

  bool has_all_rows_for(int expert) const { return uncounted_peers_ == 0 && awaited_[expert] == 0; }
  bool rows_are_done() const;
  bool results_are_done() const;

 private:
  struct OutgoingToken {
    int32_t first_expert;  // on the peer
    int32_t token;
  };
  struct OutgoingResult {
    int32_t pair;
    int32_t place;  // in the outbox
  };
  struct Peer {
    int rank = 0;
    std::vector<OutgoingToken> tokens;
    size_t tokens_sent = 0;
    std::vector<int32_t> counts;  // of pairs, per expert
    bool counts_pending = false;
    bool sent_last = false;
    bool got_counts = false;
    bool got_last = false;
    std::vector<OutgoingResult> results;
    size_t results_sent = 0;
  };

  Peer& peer_of(int rank) { return peers_[rank < own_rank_ ? rank : rank - 1]; }
  void send_rows(Peer& peer, std::byte* message);
  void receive_rows(Peer& peer, const std::byte* message);
  void send_results(Peer& peer, std::byte* message);
  void receive_results(const std::byte* message);

  ExchangeShape shape_;
  Transport* transport_;
  int own_rank_;
  ExpertQueues& queues_;
  ExchangeLog& log_;
  size_t wire_bytes_;
  size_t label_bytes_;  // a row's token and experts, which precede it
  size_t result_bytes_;
  std::vector<Peer> peers_;
  std::unique_ptr<uint16_t[]> send_buffer_;
  std::vector<int32_t> free_places_;

  const ExchangeCall* call_ = nullptr;
  int next_input_ = 0;
  int uncounted_peers_ = 0;
  std::vector<int32_t> awaited_;  // pairs that have been announced and are not here yet, per expert
  int awaited_results_ = 0;
};

}  // namespace sluice
