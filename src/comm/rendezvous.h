#pragma once

// How processes of one user on one host come to share memory that has no name in any file system,
// and so cannot outlive them. Each function throws DeviceError, naming the ranks that are missing.

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "base/file_descriptor.h"

namespace sluice {

struct Rendezvous {
  std::string name;
  int size = 0;
  std::chrono::milliseconds timeout{};
  // Rank 0 calls it ten times a second with the ranks that it still waits for. It may throw.
  std::function<void(const std::vector<int>& missing)> poll = {};
};

// Rank 0 hands the file to every other rank, once all have come.
void offer_file(const Rendezvous& rendezvous, const FileDescriptor& file);
FileDescriptor fetch_file(const Rendezvous& rendezvous, int rank);

}  // namespace sluice
