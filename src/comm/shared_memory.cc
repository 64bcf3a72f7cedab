#include "comm/shared_memory.h"

#include <sys/mman.h>

#include "base/numbers.h"
#include "comm/status_board.h"

namespace sluice {
namespace {

constexpr uint32_t kQueueDepth = 8;

// One writer and one reader. Only the pages that messages reach take memory.
struct alignas(4096) Queue {
  alignas(64) std::atomic<uint32_t> sent;
  std::array<uint32_t, kQueueDepth> sizes;
  alignas(64) std::atomic<uint32_t> released;
  alignas(4096) std::array<std::array<std::byte, kMessageBytes>, kQueueDepth> messages;
};

// The board, and then the queues: [from, to, channel].
class GroupMemory {
 public:
  static size_t bytes_for(int ranks) {
    return kBoardBytes + sizeof(Queue) * ranks * ranks * kChannels;
  }

  GroupMemory(const FileDescriptor& file, int ranks)
      : ranks_(ranks),
        start_(
            mmap(nullptr, bytes_for(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0)) {
    checked_call(start_ == MAP_FAILED ? -1 : 0, "map the ranks' shared memory");
  }
  GroupMemory(const GroupMemory&) = delete;
  GroupMemory& operator=(const GroupMemory&) = delete;
  ~GroupMemory() { munmap(start_, bytes_for(ranks_)); }

  int ranks() const { return ranks_; }
  StatusBoard& board() const { return *static_cast<StatusBoard*>(start_); }
  Queue& queue(int from, int to, Channel channel) const {
    auto* queues = reinterpret_cast<Queue*>(static_cast<std::byte*>(start_) + kBoardBytes);
    return queues[(from * ranks_ + to) * kChannels + static_cast<int>(channel)];
  }

 private:
  static constexpr size_t kBoardBytes = (sizeof(StatusBoard) / alignof(Queue) + 1) * alignof(Queue);

  int ranks_;
  void* start_;
};

FileDescriptor make_group_file(int size) {
  FileDescriptor file(checked_call(memfd_create("sluice", MFD_CLOEXEC), "make shared memory"));
  checked_call(ftruncate(file.number(), static_cast<off_t>(GroupMemory::bytes_for(size))),
               "size the shared memory");
  GroupMemory(file, size).board().initialise(size);
  return file;
}

std::shared_ptr<GroupMemory> meet(const Rendezvous& rendezvous, int rank) {
  const int size = rendezvous.size;
  const FileDescriptor file = rank == 0 ? make_group_file(size) : fetch_file(rendezvous, rank);
  if (rank == 0) offer_file(rendezvous, file);
  return std::make_shared<GroupMemory>(file, size);
}

class SharedMemoryTransport : public HostTransport {
 public:
  SharedMemoryTransport(std::shared_ptr<GroupMemory> memory, int rank)
      : memory_(std::move(memory)), rank_(rank), watchdog_(std::in_place, memory_->board(), rank) {}

  int rank() const override { return rank_; }
  int size() const override { return memory_->ranks(); }

  std::byte* reserve(int peer, Channel channel) override {
    Queue& queue = memory_->queue(rank_, peer, channel);
    const uint32_t sent = queue.sent;
    return sent - queue.released < kQueueDepth ? queue.messages[sent % kQueueDepth].data()
                                               : nullptr;
  }

  void send(int peer, Channel channel, size_t bytes) override {
    Queue& queue = memory_->queue(rank_, peer, channel);
    queue.sizes[queue.sent % kQueueDepth] = static_cast<uint32_t>(bytes);
    ++queue.sent;
    memory_->board().ring(peer);
  }

  std::span<const std::byte> peek(int peer, Channel channel) override {
    Queue& queue = memory_->queue(peer, rank_, channel);
    const uint32_t released = queue.released;
    if (queue.sent == released) return {};
    return {queue.messages[released % kQueueDepth].data(), queue.sizes[released % kQueueDepth]};
  }

  void release(int peer, Channel channel) override {
    Queue& queue = memory_->queue(peer, rank_, channel);
    const uint32_t released = queue.released++;
    if (queue.sent - released >= kQueueDepth) memory_->board().ring(peer);
  }

  void wait_until(FunctionRef<bool()> done) override { memory_->board().wait_until(rank_, done); }

  void fail(std::string_view reason) noexcept override {
    memory_->board().fail(rank_, concat("failed: ", reason));
  }

  std::optional<int> lost_rank() const override { return memory_->board().lost_rank(); }

  void rejoin(const Rendezvous& rendezvous) override {
    std::shared_ptr<GroupMemory> memory = meet(rendezvous, rank_);
    watchdog_.reset();
    memory_ = std::move(memory);
    watchdog_.emplace(memory_->board(), rank_);
  }

 private:
  std::shared_ptr<GroupMemory> memory_;
  int rank_;
  std::optional<Watchdog> watchdog_;
};

void check_place(int rank, int size) {
  if (size < 1 || size > kMaxHostRanks)
    throw PlanError(concat("size is ", size, "; it must be from 1 to ", kMaxHostRanks));
  if (rank < 0 || rank >= size)
    throw PlanError(concat("rank is ", rank, "; it must be from 0 to ", size - 1));
}

}  // namespace

std::unique_ptr<HostTransport> join_shared_memory(const std::string& name, int rank, int size,
                                                  std::chrono::milliseconds timeout) {
  check_place(rank, size);
  return std::make_unique<SharedMemoryTransport>(meet({name, size, timeout}, rank), rank);
}

std::vector<std::unique_ptr<Transport>> make_thread_group(int size) {
  check_place(0, size);
  const auto memory = std::make_shared<GroupMemory>(make_group_file(size), size);
  std::vector<std::unique_ptr<Transport>> group(size);
  for (int rank = 0; rank < size; ++rank)
    group[rank] = std::make_unique<SharedMemoryTransport>(memory, rank);
  return group;
}

}  // namespace sluice
