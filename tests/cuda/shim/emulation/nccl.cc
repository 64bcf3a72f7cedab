// NCCL, between ranks that are threads of one process.

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "backend/cuda/nccl.h"
#include "emulation/memory.h"

namespace sluice::cuda {

struct ncclComm {
  int rank;
};

namespace {

constexpr Nccl::Result kInvalidUsage = 5;

struct Receipt {
  std::pair<int, int> link;  // from, to
  void* to;
  size_t bytes;
};

std::mutex mutex;
std::condition_variable posted;
std::map<std::pair<int, int>, std::deque<std::vector<char>>> in_flight;
thread_local std::vector<Receipt> receipts;

bool is_on_device(const void* memory, size_t bytes) {
  return emulation::space_of(memory, bytes) == emulation::Space::kDevice;
}

Nccl::Result send(const void* from, size_t bytes, int, int peer, Nccl::Group group, cudaStream_t) {
  if (!is_on_device(from, bytes)) return kInvalidUsage;
  const auto* first = static_cast<const char*>(from);
  const std::lock_guard lock(mutex);
  in_flight[{group->rank, peer}].emplace_back(first, first + bytes);
  posted.notify_all();
  return 0;
}

Nccl::Result receive(void* to, size_t bytes, int, int peer, Nccl::Group group, cudaStream_t) {
  receipts.push_back({{peer, group->rank}, to, bytes});
  return is_on_device(to, bytes) ? 0 : kInvalidUsage;
}

// Each receive must meet a send of its own size.
Nccl::Result end_group() {
  std::unique_lock lock(mutex);
  for (const Receipt& receipt : std::exchange(receipts, {})) {
    auto& queue = in_flight[receipt.link];
    posted.wait(lock, [&] { return !queue.empty(); });
    if (queue.front().size() != receipt.bytes) return kInvalidUsage;
    std::memcpy(receipt.to, queue.front().data(), receipt.bytes);
    queue.pop_front();
  }
  return 0;
}

}  // namespace

const Nccl& nccl() {
  static const Nccl functions = {.get_unique_id =
                                     [](Nccl::Id* id) {
                                       id->bytes[0] = 1;
                                       return 0;
                                     },
                                 .comm_init_rank =
                                     [](Nccl::Group* group, int, Nccl::Id id, int rank) {
                                       *group = new ncclComm{rank};
                                       return id.bytes[0] == 1 ? 0 : kInvalidUsage;
                                     },
                                 .comm_abort =
                                     [](Nccl::Group group) {
                                       delete group;
                                       return 0;
                                     },
                                 .group_start = [] { return 0; },
                                 .group_end = end_group,
                                 .send = send,
                                 .recv = receive,
                                 .get_error_string = [](Nccl::Result) { return "invalid usage"; }};
  return functions;
}

}  // namespace sluice::cuda
