#pragma once

#include <cstdint>
#include <vector>

namespace sluice {

// A (token, expert) pair that waits for an expert on this rank.
struct Pair {
  int32_t input = 0;
  int32_t source = 0;  // the token's rank
  int32_t number = 0;  // token x active_experts + k, there
};

// A queue of pairs for each expert, in one pool.
class ExpertQueues {
 public:
  ExpertQueues(int experts, size_t max_pairs, int own_rank)
      : queues_(experts), own_rank_(own_rank) {
    nodes_.reserve(max_pairs);
  }

  int size(int expert) const { return queues_[expert].size; }
  bool has_remote_rows(int expert) const { return queues_[expert].remote_rows > 0; }
  bool empty() const { return waiting_ == 0; }

  void push(int expert, const Pair& pair) {
    Queue& queue = queues_[expert];
    const auto index = static_cast<int32_t>(nodes_.size());
    nodes_.push_back({pair, 0});
    (queue.size++ == 0 ? queue.first : nodes_[queue.last].next) = index;
    queue.last = index;
    queue.remote_rows += pair.source != own_rank_ ? 1 : 0;
    ++waiting_;
  }

  Pair pop(int expert) {
    Queue& queue = queues_[expert];
    const Node node = nodes_[queue.first];
    queue.first = node.next;
    --queue.size;
    queue.remote_rows -= node.pair.source != own_rank_ ? 1 : 0;
    if (--waiting_ == 0) nodes_.clear();
    return node.pair;
  }

 private:
  struct Node {
    Pair pair;
    int32_t next;
  };
  struct Queue {
    int32_t first = 0;
    int32_t last = 0;
    int32_t size = 0;
    int32_t remote_rows = 0;  // pairs from other ranks
  };

  std::vector<Node> nodes_;
  std::vector<Queue> queues_;
  int own_rank_;
  int waiting_ = 0;
};

}  // namespace sluice
