#include "comm/mpi_transport.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/progress.h"
#include "base/text.h"
#include "comm/mpi_library.h"
#include "sluice/error.h"

namespace sluice {
namespace {

int count_from_mpirun(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? 1 : std::max(1, static_cast<int>(std::strtol(value, nullptr, 10)));
}

bool mpi_says(int (*question)(int*)) {
  int answer = 0;
  question(&answer);
  return answer != 0;
}

// Each tag between two ranks has a ring of buffers in each direction. Every free incoming buffer
// has a receive posted, and a synchronous send ends only once it has met one, which bounds a queue.
//
// MPI moves data only while it is being called. A watcher thread calls it while this rank computes,
// and sends the heartbeats by which the others know that this rank is still running.
class MpiTransport : public Transport {
 public:
  MpiTransport(mpi::Communicator parent, bool ends_mpi) : ends_mpi_(ends_mpi) {
    if (const int code = mpi_.comm_dup(parent, &communicator_); code != mpi::kSuccess) {
      throw DeviceError("cannot duplicate the MPI communicator: " + mpi_.describe(code));
    }
    mpi_.comm_set_errhandler(communicator_, mpi_.errors_return);
    mpi_.comm_rank(communicator_, &rank_);
    mpi_.comm_size(communicator_, &size_);

    const size_t entries = static_cast<size_t>(size_) * kTags * 2 * kDepth;
    buffers_ = std::make_unique_for_overwrite<std::byte[]>(entries * kMessageBytes);
    requests_.assign(entries, mpi_.no_request);
    lengths_.resize(entries);
    finished_.resize(entries);
    statuses_.resize(entries);
    heads_.resize(entries / kDepth);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      peers_.push_back({.rank = peer});
      for (int i = 0; i < kTags * kDepth; ++i) post_receive(peer, i / kDepth);
    }
    watcher_ = std::thread([this] { watch(); });
  }

  // The communicator is never freed: late heartbeats would reach the next one to take its number.
  ~MpiTransport() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    wake_watcher_.notify_one();
    watcher_.join();
    if (mpi_says(mpi_.finalized)) return;

    if (fault_.empty()) notify_all(Notice::kLeaving);
    poll_for(kLastWords, [&] { return !is_sending(); });
    if (ends_mpi_) poll_for(std::chrono::hours(24), [&] { return !fault_.empty() || all_left(); });
    cancel_receives();
    if (ends_mpi_ && fault_.empty()) {
      mpi_.finalize();
    } else if (std::ranges::count(requests_, mpi_.no_request) < std::ssize(requests_)) {
      [[maybe_unused]] const std::byte* still_lent_to_mpi = buffers_.release();
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::byte* reserve(int peer, Channel channel) override {
    const std::lock_guard lock(mutex_);
    const int entry = head(ring(peer, static_cast<int>(channel), kOutgoing));
    if (is_pending(entry)) progress();
    return is_pending(entry) ? nullptr : buffer(entry);
  }

  void send(int peer, Channel channel, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    post_send(peer, static_cast<int>(channel), bytes);
    last_send_ = Clock::now();
    if (watcher_dozes_) wake_watcher_.notify_one();
  }

  std::span<const std::byte> peek(int peer, Channel channel) override {
    const std::lock_guard lock(mutex_);
    const int entry = head(ring(peer, static_cast<int>(channel), kIncoming));
    if (is_pending(entry)) progress();
    return {buffer(entry), lengths_[entry]};
  }

  void release(int peer, Channel channel) override {
    const std::lock_guard lock(mutex_);
    post_receive(peer, static_cast<int>(channel));
  }

  void wait_until(FunctionRef<bool()> done) override {
    const auto start = Clock::now();
    throw_if_broken();
    while (!done()) {
      note_progress();
      check_peers();
      throw_if_broken();
      pause_after(Clock::now() - start);
    }
  }

  void fail(std::string_view reason) noexcept override {
    const std::lock_guard lock(mutex_);
    note_fault(concat("rank ", rank_, " failed: ", reason));
    notify_all(Notice::kFault, fault_);
    poll_for(std::chrono::milliseconds(100), [&] { return !is_sending(); });
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int kDepth = 4;
  static constexpr int kNoticeTag = kChannels;
  static constexpr int kTags = kChannels + 1;
  static constexpr std::chrono::seconds kHeartbeat{1};
  static constexpr std::chrono::seconds kLastWords{2};

  enum Direction { kIncoming, kOutgoing };
  enum class Notice : char { kAlive, kLeaving, kFault };

  struct Peer {
    int rank = 0;
    Clock::time_point last_heard = Clock::now();
    bool has_left = false;
  };

  // No call wakes a rank when a message lands, so it polls, less often the longer it has waited.
  static void pause_after(Clock::duration waited) {
    if (waited < std::chrono::microseconds(300)) return std::this_thread::yield();
    std::this_thread::sleep_for(
        std::min<Clock::duration>(waited / 16, std::chrono::milliseconds(20)));
  }

  static int ring(int peer, int tag, Direction direction) {
    return (peer * kTags + tag) * 2 + direction;
  }
  static bool is_outgoing(int entry) { return entry / kDepth % 2 == kOutgoing; }

  // The next buffer to fill, or to read.
  int head(int ring) const { return ring * kDepth + heads_[ring]; }
  int newest(int ring) const { return ring * kDepth + (heads_[ring] + kDepth - 1) % kDepth; }
  int take_head(int ring) {
    const int entry = head(ring);
    heads_[ring] = (heads_[ring] + 1) % kDepth;
    return entry;
  }

  std::byte* buffer(int entry) const { return &buffers_[entry * kMessageBytes]; }
  bool is_pending(int entry) const { return requests_[entry] != mpi_.no_request; }

  bool is_sending() const {
    for (int entry = 0; entry < std::ssize(requests_); ++entry) {
      if (is_outgoing(entry) && is_pending(entry)) return true;
    }
    return false;
  }

  bool all_left() const { return std::ranges::all_of(peers_, &Peer::has_left); }

  void note_fault(const std::string& fault) {
    if (fault_.empty()) fault_ = fault;
  }

  void check(int code, int peer) {
    if (code == mpi::kSuccess) return;
    note_fault(concat("the link to rank ", peer, " failed: ", mpi_.describe(code)));
  }

  void post_send(int peer, int tag, size_t bytes) {
    const int entry = take_head(ring(peer, tag, kOutgoing));
    check(mpi_.issend(buffer(entry), static_cast<int>(bytes), mpi_.byte, peer, tag, communicator_,
                      &requests_[entry]),
          peer);
  }

  void post_receive(int peer, int tag) {
    const int entry = take_head(ring(peer, tag, kIncoming));
    lengths_[entry] = 0;
    check(mpi_.irecv(buffer(entry), kMessageBytes, mpi_.byte, peer, tag, communicator_,
                     &requests_[entry]),
          peer);
  }

  void notify_all(Notice notice, std::string_view text = "") {
    const std::string message =
        static_cast<char>(notice) + std::string(text.substr(0, kMessageBytes - 1));
    for (const Peer& peer : peers_) {
      const int notices = ring(peer.rank, kNoticeTag, kOutgoing);
      const int entry = head(notices);
      // Heartbeats go one at a time, which leaves room for the last notice.
      if (notice == Notice::kAlive && is_pending(newest(notices))) continue;
      // A rank that ends MPI waits to hear that the others are leaving too.
      if (is_pending(entry) || (peer.has_left && !ends_mpi_)) continue;
      std::memcpy(buffer(entry), message.data(), message.size());
      post_send(peer.rank, kNoticeTag, message.size());
    }
  }

  void collect_finished() {
    int count = 0;
    const int code = mpi_.testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                                   finished_.data(), statuses_.data());
    for (int i = 0; i < count; ++i) {
      const int entry = finished_[i];
      if (code != mpi::kSuccess) check(statuses_[i].error, entry / (kTags * 2 * kDepth));
      if (code != mpi::kSuccess || is_outgoing(entry)) continue;
      int bytes = 0;
      mpi_.get_count(&statuses_[i], mpi_.byte, &bytes);
      lengths_[entry] = bytes;
    }
    if (code != mpi::kSuccess) note_fault("MPI failed: " + mpi_.describe(code));
  }

  void read_notices(Peer& peer, Clock::time_point now) {
    const int notices = ring(peer.rank, kNoticeTag, kIncoming);
    while (const size_t length = lengths_[head(notices)]) {
      const auto* message = reinterpret_cast<const char*>(buffer(head(notices)));
      const auto notice = static_cast<Notice>(message[0]);
      if (notice == Notice::kFault) note_fault(std::string(message + 1, length - 1));
      if (!peer.has_left) peer.last_heard = now;
      peer.has_left |= notice == Notice::kLeaving;
      post_receive(peer.rank, kNoticeTag);
    }
  }

  void progress() {
    collect_finished();
    const auto now = Clock::now();
    // The others' silence says nothing if this process was suspended, perhaps along with them.
    const bool was_suspended = now - last_progress_ > kRankDeadline / 2;
    last_progress_ = now;
    for (Peer& peer : peers_) {
      read_notices(peer, now);
      if (was_suspended) peer.last_heard = now;
      if (fault_.empty() && !peer.has_left && now - peer.last_heard > kRankDeadline) {
        note_fault(concat("rank ", peer.rank, " has not answered for ", kRankDeadline.count(),
                          " s: it is stopped, dead or cut off"));
      }
    }
    if (fault_.empty() && now - last_heartbeat_ > kHeartbeat && !(closing_ && all_left())) {
      last_heartbeat_ = now;
      notify_all(Notice::kAlive);
    }
  }

  // A rank that has left may have sent all that this wait needs, so it too gets the deadline.
  void check_peers() {
    const std::lock_guard lock(mutex_);
    progress();
    for (const Peer& peer : peers_) {
      if (peer.has_left && last_progress_ - peer.last_heard > kRankDeadline) {
        note_fault(concat("rank ", peer.rank, " has left the group"));
      }
    }
  }

  void throw_if_broken() {
    const std::lock_guard lock(mutex_);
    if (!fault_.empty()) throw DeviceError(fault_);
  }

  void poll_for(Clock::duration limit, FunctionRef<bool()> done) {
    const auto start = Clock::now();
    for (progress(); !done() && Clock::now() - start < limit; progress()) {
      pause_after(Clock::now() - start);
    }
  }

  void watch() {
    constexpr Clock::duration kShortestNap = std::chrono::microseconds(500);
    constexpr Clock::duration kLongestNap = std::chrono::milliseconds(200);
    std::unique_lock lock(mutex_);
    while (!closing_ && !mpi_says(mpi_.finalized)) {
      progress();
      const auto nap = is_sending()
                           ? std::clamp((Clock::now() - last_send_) / 8, kShortestNap, kLongestNap)
                           : kLongestNap;
      watcher_dozes_ = nap > kShortestNap;
      wake_watcher_.wait_for(lock, nap);
    }
  }

  void cancel_receives() {
    for (int entry = 0; entry < std::ssize(requests_); ++entry) {
      if (!is_outgoing(entry) && is_pending(entry)) mpi_.cancel(&requests_[entry]);
    }
    collect_finished();
  }

  const mpi::Library& mpi_ = mpi::Library::open();
  const bool ends_mpi_;
  mpi::Communicator communicator_ = nullptr;
  int rank_ = 0;
  int size_ = 0;

  // Guards all below, and every call of MPI.
  std::mutex mutex_;
  std::unique_ptr<std::byte[]> buffers_;
  std::vector<mpi::Request> requests_;
  std::vector<size_t> lengths_;  // of the messages that have landed, or 0
  std::vector<int> finished_;
  std::vector<mpi::Status> statuses_;
  std::vector<int> heads_;
  std::vector<Peer> peers_;
  std::string fault_;  // the first
  Clock::time_point last_progress_ = Clock::now();
  Clock::time_point last_heartbeat_;
  Clock::time_point last_send_;
  bool watcher_dozes_ = false;
  bool closing_ = false;
  std::condition_variable wake_watcher_;
  std::thread watcher_;
};

// The caller may be in MPI whenever the watcher is.
void require_callers_mpi(const mpi::Library& library) {
  if (!mpi_says(library.initialized) || mpi_says(library.finalized)) {
    throw DeviceError("Open MPI is not running in this process; it can be started only once");
  }
  int level = 0;
  library.query_thread(&level);
  if (level < mpi::kThreadMultiple) {
    throw DeviceError("to share MPI with sluice, start it with MPI_THREAD_MULTIPLE");
  }
}

}  // namespace

int mpi_world_size() { return count_from_mpirun("OMPI_COMM_WORLD_SIZE"); }
int mpi_ranks_on_this_host() { return count_from_mpirun("OMPI_COMM_WORLD_LOCAL_SIZE"); }

std::unique_ptr<Transport> join_mpi_world() {
  const mpi::Library& library = mpi::Library::open();
  if (mpi_says(library.initialized)) {
    require_callers_mpi(library);
    return std::make_unique<MpiTransport>(library.world, false);
  }
  int level = 0;
  const int code = library.init_thread(nullptr, nullptr, mpi::kThreadSerialized, &level);
  if (code != mpi::kSuccess) throw DeviceError("cannot start MPI: " + library.describe(code));
  if (level < mpi::kThreadSerialized) throw DeviceError("this Open MPI does not allow threads");
  return std::make_unique<MpiTransport>(library.world, true);
}

std::unique_ptr<Transport> join_mpi_communicator(int fortran_handle) {
  const mpi::Library& library = mpi::Library::open();
  require_callers_mpi(library);
  const mpi::Communicator parent = library.comm_f2c(fortran_handle);
  if (parent == nullptr || parent == library.no_communicator) {
    throw DeviceError(concat(fortran_handle, " is not the handle of an MPI communicator"));
  }
  return std::make_unique<MpiTransport>(parent, false);
}

}  // namespace sluice
