#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/transport.h"

namespace sluice {

// Joins the processes or threads of this user that give the same name, each with its own rank.
std::unique_ptr<Transport> join_shared_memory(const std::string& name, int rank, int size,
                                              std::chrono::milliseconds timeout);

// A whole group for threads of this process. They share addresses too, as ThreadSanitizer needs.
std::vector<std::unique_ptr<Transport>> make_thread_group(int size);

}  // namespace sluice
