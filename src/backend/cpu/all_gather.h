#pragma once

#include <vector>

#include "backend/cpu/context.h"
#include "comm/subgroup.h"

namespace sluice::cpu {

// `Collectives::all_gather` as messages. Nothing is allocated.
class AllGather {
 public:
  AllGather(Transport& transport, int tp_size)
      : group_(transport, tp_size), sent_(tp_size), received_(tp_size) {}

  int rank() const { return group_.rank(); }
  void run(const Gather& gather, const CpuBuffer& own, CpuBuffer& whole);

 private:
  // Each moves what the queues allow, and returns whether it has finished with this peer.
  bool send(int peer, std::span<const float> values);
  bool receive(int peer, const Piece& piece, const CpuBuffer& whole);

  Subgroup group_;
  std::vector<size_t> sent_;  // values, by peer
  std::vector<size_t> received_;
};

}  // namespace sluice::cpu
