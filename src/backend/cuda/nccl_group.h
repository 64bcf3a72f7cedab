#pragma once

#include <memory>

#include "backend/cuda/nccl.h"
#include "base/function_ref.h"
#include "comm/transport.h"

namespace sluice::cuda {

// An NCCL communicator of the ranks of a transport, which all make it together.
class NcclGroup {
 public:
  NcclGroup(Transport& transport, cudaStream_t stream);

  // Queues the sends and receives that `post` makes, to start together. Empty ones are skipped.
  void exchange(FunctionRef<void()> post) const;
  void send(int peer, const void* from, size_t bytes) const;
  void receive(int peer, void* to, size_t bytes) const;

 private:
  // Its kernels may be waiting for a dead rank.
  struct Abort {
    void operator()(Nccl::Group group) const { nccl().comm_abort(group); }
  };

  cudaStream_t stream_;
  std::unique_ptr<ncclComm, Abort> group_;
};

}  // namespace sluice::cuda
