// NCCL, between ranks that are threads of one process.

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "backend/cuda/nccl.h"
#include "emulation/memory.h"
#include "emulation/stream.h"

namespace sluice::cuda {

struct ncclComm {
  char id;
  int rank;
};

namespace {

constexpr Nccl::Result kInvalidUsage = 5;

struct Transfer {
  std::tuple<char, int, int> link;  // group, from, to
  const void* from;                 // null for a receive
  void* to;
  size_t bytes;
};

std::mutex mutex;
std::condition_variable posted;
std::map<std::tuple<char, int, int>, std::deque<std::vector<char>>> in_flight;
std::atomic<uint8_t> groups_made;
thread_local std::vector<Transfer> open_call;
thread_local cudaStream_t stream_of_call;

Nccl::Result post(const Transfer& transfer, cudaStream_t stream) {
  open_call.push_back(transfer);
  stream_of_call = stream;
  const void* memory = transfer.from != nullptr ? transfer.from : transfer.to;
  return emulation::space_of(memory, transfer.bytes) == emulation::Space::kDevice ? 0
                                                                                  : kInvalidUsage;
}

Nccl::Result send(const void* from, size_t bytes, int, int peer, Nccl::Group group,
                  cudaStream_t on) {
  return post({{group->id, group->rank, peer}, from, nullptr, bytes}, on);
}

Nccl::Result receive(void* to, size_t bytes, int, int peer, Nccl::Group group, cudaStream_t on) {
  return post({{group->id, peer, group->rank}, nullptr, to, bytes}, on);
}

// Each receive must meet a send of its own size.
cudaError_t run(const std::vector<Transfer>& transfers) {
  std::unique_lock lock(mutex);
  for (const Transfer& transfer : transfers) {
    const auto* first = static_cast<const char*>(transfer.from);
    if (first != nullptr) in_flight[transfer.link].emplace_back(first, first + transfer.bytes);
  }
  posted.notify_all();
  for (const Transfer& transfer : transfers) {
    if (transfer.from != nullptr) continue;
    auto& queue = in_flight[transfer.link];
    posted.wait(lock, [&] { return !queue.empty(); });
    if (queue.front().size() != transfer.bytes) return cudaErrorInvalidValue;
    std::memcpy(transfer.to, queue.front().data(), transfer.bytes);
    queue.pop_front();
  }
  return cudaSuccess;
}

// As work on the stream, so that a graph can record it.
Nccl::Result end_group() {
  if (open_call.empty()) return 0;
  const auto work = [transfers = std::exchange(open_call, {})](emulation::Stream&) {
    return run(transfers);
  };
  return emulation::stream_of(stream_of_call).submit(work) == cudaSuccess ? 0 : kInvalidUsage;
}

}  // namespace

const Nccl& nccl() {
  static const Nccl functions = {.get_unique_id =
                                     [](Nccl::Id* id) {
                                       id->bytes[0] = 1;
                                       id->bytes[1] = static_cast<char>(++groups_made);
                                       return 0;
                                     },
                                 .comm_init_rank =
                                     [](Nccl::Group* group, int, Nccl::Id id, int rank) {
                                       *group = new ncclComm{id.bytes[1], rank};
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
