#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/rendezvous.h"
#include "comm/transport.h"

namespace sluice {

// A group on one host, which can form again after it has failed.
class HostTransport : public Transport {
 public:
  // The rank that has died, stopped or failed.
  virtual std::optional<int> lost_rank() const = 0;
  // With empty queues, and perhaps other processes. If it throws, the group stays as it was.
  virtual void rejoin(const Rendezvous& rendezvous) = 0;
};

// Joins the processes or threads of this user that give the same name, each with its own rank.
std::unique_ptr<HostTransport> join_shared_memory(const std::string& name, int rank, int size,
                                                  std::chrono::milliseconds timeout);

// A whole group for threads of this process. They share addresses too, as ThreadSanitizer needs.
std::vector<std::unique_ptr<Transport>> make_thread_group(int size);

}  // namespace sluice
