// Device memory that other devices write to. It lies in a file that has no name, which they open
// through the descriptor of the process that made it.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>

#include "core/machine.h"
#include "core/memory.h"

#define IPC_RULE(...) STAND_IN_EXPECT(kAclInvalidParameter, "shared memory needs", __VA_ARGS__)

namespace stand_in {
namespace {

constexpr size_t kKeyBytes = 65;
constexpr int kMostImporters = 64;

// It follows the memory in the file.
struct Importers {
  int32_t processes[kMostImporters] = {};
};

struct Share {
  int file;
  int64_t bytes;
  void* imported;  // null for the exporter
};

std::mutex shares_mutex;
auto& shares = *new std::map<std::pair<int, std::string>, Share>;  // by device and key

// Under a container it is not the number that getpid() gives.
int32_t bare_process_id() { return -getpid(); }

}  // namespace

CANN_API Status aclrtDeviceGetBareTgid(int32_t* process) {
  return entry(__func__, kRuntimeUnsupported, [&] { *process = bare_process_id(); });
}

CANN_API Status aclrtIpcMemGetExportKey(void* memory, size_t bytes, char* key, size_t key_bytes,
                                        uint64_t flags) {
  return entry(__func__, kRuntimeUnsupported, [&] {
    IPC_RULE(key_bytes == kKeyBytes && flags == 0 && bytes % (2 * kMebibyte) == 0);
    const int file = move_to_file(address_of(memory), bytes);
    std::snprintf(key, key_bytes, "/proc/%d/fd/%d:%zu", getpid(), file, bytes);
    const std::lock_guard lock(shares_mutex);
    shares[{current_device(), key}] = {file, static_cast<int64_t>(bytes), nullptr};
  });
}

CANN_API Status aclrtIpcMemSetImportPid(const char* key, int32_t* processes, size_t count) {
  return entry(__func__, kRuntimeUnsupported, [&] {
    const std::lock_guard lock(shares_mutex);
    const auto found = shares.find({current_device(), key});
    IPC_RULE(found != shares.end() && count <= kMostImporters);
    Importers importers;
    std::copy_n(processes, count, importers.processes);
    IPC_RULE(pwrite(found->second.file, &importers, sizeof importers, found->second.bytes) > 0);
  });
}

CANN_API Status aclrtIpcMemImportByKey(void** memory, const char* key, uint64_t flags) {
  return entry(__func__, kRuntimeUnsupported, [&] {
    const bool enables_peer_access = flags == 1;
    const std::string words = key;
    const size_t colon = words.find(':');
    IPC_RULE(enables_peer_access && colon != std::string::npos);
    const int64_t bytes = std::stoll(words.substr(colon + 1));
    const int file = open(words.substr(0, colon).c_str(), O_RDWR | O_CLOEXEC);
    Importers importers;
    const bool is_invited = pread(file, &importers, sizeof importers, bytes) > 0 &&
                            std::ranges::count(importers.processes, bare_process_id()) > 0;
    if (!is_invited) close(file);
    IPC_RULE(is_invited);
    *memory = map_file(file, bytes);
    const std::lock_guard lock(shares_mutex);
    shares[{current_device(), key}] = {file, bytes, *memory};
  });
}

CANN_API Status aclrtIpcMemClose(const char* key) {
  return entry(__func__, kRuntimeInvalidParameter, [&] {
    const std::lock_guard lock(shares_mutex);
    const auto share = shares.extract({current_device(), key});
    IPC_RULE(!share.empty());
    if (share.mapped().imported != nullptr) free_device(share.mapped().imported);
    close(share.mapped().file);
  });
}

}  // namespace stand_in
