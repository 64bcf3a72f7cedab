#pragma once

// The part of HCCL's interface that the back end uses.

#include <array>
#include <cstdint>

#include "backend/ascend/cann/acl.h"

namespace sluice::hccl {

using Communicator = void*;

enum class Result : int { kSuccess = 0 };
// Not numbered as ACL's.
enum class DataType : int { kInt8 = 0, kInt32 = 2, kF16 = 3, kF32 = 4, kInt64 = 5, kBf16 = 11 };

struct RootInfo {
  std::array<char, 4108> bytes;
};

inline constexpr int kNameBytes = 128;

// libhccl.so
struct Library {
  Result (*HcclGetRootInfo)(RootInfo* root);
  Result (*HcclCommInitRootInfo)(uint32_t ranks, const RootInfo* root, uint32_t rank,
                                 Communicator* communicator);
  Result (*HcclCommDestroy)(Communicator communicator);
  Result (*HcclGetCommName)(Communicator communicator, char* name);
  Result (*HcclAllGather)(void* sent, void* received, uint64_t count, DataType type,
                          Communicator communicator, acl::Stream stream);
  // Counts and offsets are uint64_t arrays on the host, in elements.
  Result (*HcclAlltoAllV)(const void* sent, const void* sent_counts, const void* sent_offsets,
                          DataType sent_type, const void* received, const void* received_counts,
                          const void* received_offsets, DataType received_type,
                          Communicator communicator, acl::Stream stream);
};

}  // namespace sluice::hccl
