#include "core/group.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "core/machine.h"

namespace stand_in {
namespace {

constexpr int kMostRanks = 64;
// Each rank writes two slots of the file in turn, as it can be one round ahead of a reader.
constexpr int64_t kSlotBytes = int64_t{1} << 31;
constexpr int64_t kDefaultTimeoutSeconds = 60;

struct RootInfo {
  char name[64];
  int process;
  int file;
};

struct Directory {
  std::mutex mutex;
  int made = 0;
  std::map<std::string, int> root_files;    // until the ranks have joined
  std::map<std::string, const void*> ends;  // by `end_key`
};

Directory& directory = *new Directory;

std::string end_key(const char* name, int device) { return text("%s on %d", name, device); }

int64_t slot_offset(int rank, int64_t round) { return (1 + 2 * rank + round % 2) * kSlotBytes; }

}  // namespace

struct Group::Board {
  struct Seat {
    std::atomic<int64_t> round;
    std::atomic<bool> left;
    int64_t bytes[2];
    char purpose[2][256];
  };
  Seat seats[kMostRanks];
};

void Group::make_root_info(char* root_info) {
  const std::lock_guard lock(directory.mutex);
  RootInfo info{.name = {}, .process = getpid(), .file = memfd_create("hccl", MFD_CLOEXEC)};
  if (ftruncate(info.file, sizeof(Board)) != 0) fail(kHcclInternal, "%s", std::strerror(errno));
  std::snprintf(info.name, sizeof info.name, "group_%d_%d", info.process, ++directory.made);
  directory.root_files[info.name] = info.file;
  std::memset(root_info, 0, kRootInfoBytes);
  // At the end, so that a caller who passes on too few bytes is found out.
  std::memcpy(root_info + kRootInfoBytes - sizeof info, &info, sizeof info);
}

std::shared_ptr<Group> Group::named(const char* name) {
  if (name == nullptr) fail(kOperatorNull, "the group has no name");
  const std::lock_guard lock(directory.mutex);
  const auto found = directory.ends.find(end_key(name, current_device()));
  if (found == directory.ends.end()) fail(kOperatorTiling, "this device is in no group '%s'", name);
  return look_up<Group>(found->second, kOperatorTiling);
}

void* Group::join(const char* root_info, int ranks, int rank, int64_t window_bytes) {
  STAND_IN_EXPECT(kHcclParameter, "expected", 0 <= rank && rank < ranks && ranks <= kMostRanks);
  const int device = current_device();
  RootInfo info;
  std::memcpy(&info, root_info + kRootInfoBytes - sizeof info, sizeof info);
  const std::string path = text("/proc/%d/fd/%d", info.process, info.file);
  char target[64] = {};
  const bool is_board = readlink(path.c_str(), target, sizeof target - 1) > 0 &&
                        std::string_view(target).starts_with("/memfd:hccl");
  const int file = is_board ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (file < 0) fail(kHcclParameter, "the root info is damaged or used up, or its maker is gone");

  const auto group = std::make_shared<Group>(file, info.name, ranks, rank);
  const auto offers =
      group->gather(text("joining %d ranks", ranks), text("%d %ld", device, window_bytes));
  group->window_bytes_ = window_bytes;
  for (int peer = 0; peer < ranks; ++peer) {
    char* rest = nullptr;
    if (std::strtol(offers[peer].c_str(), &rest, 10) == device && peer != rank)
      fail(kHcclParameter, "ranks %d and %d are both on device %d", rank, peer, device);
    group->window_bytes_ = std::min(group->window_bytes_, std::strtol(rest, nullptr, 10));
  }

  void* handle = issue(kName, group);
  const std::lock_guard lock(directory.mutex);
  if (const auto root = directory.root_files.extract(info.name)) close(root.mapped());
  directory.ends[end_key(info.name, device)] = handle;
  return handle;
}

void Group::leave(const void* handle) {
  const auto group = look_up<Group>(handle, kHcclParameter);
  group->leaving_ = true;
  group->board_->seats[group->rank_].left = true;
  retire(handle);
  const std::lock_guard lock(directory.mutex);
  directory.ends.erase(end_key(group->name_.c_str(), group->device_));
}

Group::Group(int file, std::string name, int ranks, int rank)
    : file_(file),
      name_(std::move(name)),
      ranks_(ranks),
      rank_(rank),
      device_(thread_device()),
      board_(static_cast<Board*>(
          mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0))) {
  if (board_ == MAP_FAILED) fail(kHcclInternal, "%s", std::strerror(errno));
}

Group::~Group() {
  munmap(board_, sizeof(Board));
  close(file_);
}

void Group::reserve_for(const char* family) {
  const std::lock_guard lock(mutex_);
  if (!family_.empty() && family_ != family)
    fail(kOperatorTiling, "%s cannot share a communicator with %s", family, family_.c_str());
  family_ = family;
}

void Group::enqueue(const std::shared_ptr<Stream>& stream, std::string name,
                    std::function<void()> task) const {
  if (device_ != current_device())
    fail(kHcclParameter, "the communicator is on device %d", device_);
  stream->enqueue({std::move(name), std::move(task), true});
}

std::vector<std::string> Group::gather(const std::string& purpose, const std::string& message) {
  if (leaving_) fail(kKernelFault, "the communicator was destroyed before its work ran");
  Board::Seat& own = board_->seats[rank_];
  const int64_t round = own.round + 1;
  const int turn = round % 2;
  own.bytes[turn] = std::ssize(message);
  std::snprintf(own.purpose[turn], sizeof own.purpose[turn], "%s", purpose.c_str());
  if (pwrite(file_, message.data(), message.size(), slot_offset(rank_, round)) != own.bytes[turn])
    fail(kKernelFault, "cannot post %zu bytes", message.size());
  own.round = round;
  wait_for_peers(round, setting(round == 1 ? "HCCL_CONNECT_TIMEOUT" : "HCCL_EXEC_TIMEOUT",
                                kDefaultTimeoutSeconds));

  std::vector<std::string> messages(ranks_);
  for (int peer = 0; peer < ranks_; ++peer) {
    const Board::Seat& seat = board_->seats[peer];
    if (std::strcmp(seat.purpose[turn], own.purpose[turn]) != 0) {
      fail(round == 1 ? kHcclParameter : kKernelFault, "rank %d is at '%s', but rank %d at '%s'",
           rank_, own.purpose[turn], peer, seat.purpose[turn]);
    }
    std::string& received = messages[peer];
    received.resize(seat.bytes[turn]);
    if (pread(file_, received.data(), received.size(), slot_offset(peer, round)) !=
        seat.bytes[turn])
      fail(kKernelFault, "cannot read %zu bytes", received.size());
  }
  return messages;
}

void Group::wait_for_peers(int64_t round, int64_t seconds) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(seconds);
  for (int peer = 0; peer < ranks_; ++peer) {
    const Board::Seat& seat = board_->seats[peer];
    while (true) {
      const bool hopeless =
          seat.left || leaving_ || Stream::is_aborted() || Clock::now() > deadline;
      if (seat.round >= round) break;
      if (hopeless) fail(round == 1 ? kHcclTimeout : kKernelTimeout, "rank %d never came", peer);
      usleep(200);
    }
  }
}

}  // namespace stand_in
