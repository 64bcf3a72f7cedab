#pragma once

#include <atomic>
#include <vector>

#include "core/stream.h"

namespace stand_in {

constexpr size_t kRootInfoBytes = 4108;

// One rank's end of an HCCL communicator. Ranks, whether threads or processes, meet in a file that
// has no name, which they open through the descriptor of the process that made it.
class Group : public Object {
 public:
  static constexpr const char* kName = "communicator";

  static void make_root_info(char* root_info);
  // The current device's end of the communicator with this name.
  static std::shared_ptr<Group> named(const char* name);

  // Returns once all ranks have joined. The window is the least that any rank asks for.
  static void* join(const char* root_info, int ranks, int rank, int64_t window_bytes);
  static void leave(const void* handle);

  Group(int file, std::string name, int ranks, int rank);
  ~Group() override;

  const std::string& name() const { return name_; }
  int ranks() const { return ranks_; }
  int rank() const { return rank_; }
  int64_t window_bytes() const { return window_bytes_; }

  // Operators that lay the window out differently cannot share it. Fails if `family` is a second.
  void reserve_for(const char* family);

  // Queues a task that calls `gather`.
  void enqueue(const std::shared_ptr<Stream>& stream, std::string name,
               std::function<void()> task) const;

  // Every rank's message, by rank. All ranks must give the same `purpose`.
  std::vector<std::string> gather(const std::string& purpose, const std::string& message);

 private:
  struct Board;

  void wait_for_peers(int64_t round, int64_t seconds);

  const int file_;
  const std::string name_;
  const int ranks_;
  const int rank_;
  const int device_;
  Board* board_;
  int64_t window_bytes_ = 0;

  std::mutex mutex_;
  std::string family_;
  std::atomic<bool> leaving_ = false;
};

}  // namespace stand_in
