#pragma once

// The part of NCCL 2's interface that the back end calls, so that building needs none of it.

#include <cuda_runtime_api.h>

#include <cstddef>

namespace sluice::cuda {

struct Nccl {
  using Result = int;  // 0 is success
  using Group = struct ncclComm*;
  struct Id {
    char bytes[128];
  };
  static constexpr int kBytes = 0;  // ncclInt8

  Result (*get_unique_id)(Id* id);
  Result (*comm_init_rank)(Group* group, int ranks, Id id, int rank);
  Result (*comm_abort)(Group group);
  Result (*group_start)();
  Result (*group_end)();
  Result (*send)(const void* from, size_t count, int type, int peer, Group group, cudaStream_t on);
  Result (*recv)(void* to, size_t count, int type, int peer, Group group, cudaStream_t on);
  const char* (*get_error_string)(Result result);
};

// Opens libnccl.so.2 for good, or throws DeviceError.
const Nccl& nccl();

}  // namespace sluice::cuda
