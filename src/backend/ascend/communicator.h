#pragma once

#include <array>
#include <vector>

#include "backend/ascend/context.h"

namespace sluice::ascend {

// An HCCL group of all ranks, which make it together. Its calls are queued on the stream.
class Communicator {
 public:
  Communicator(Context& context, Transport& transport);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // How operators refer to it.
  const char* name() const { return name_.data(); }

  // Every rank's rows, in order of rank, in scratch memory.
  Tensor all_gather(const Tensor& rows);
  // Sends each rank the next `sent[rank]` rows. Returns what arrives, in order of rank, in scratch
  // memory with room for at least one row.
  Tensor all_to_all(const Tensor& rows, const std::vector<uint64_t>& sent,
                    const std::vector<uint64_t>& received);

 private:
  Context& context_;
  int ranks_;
  hccl::Communicator handle_ = nullptr;
  std::array<char, hccl::kNameBytes> name_{};
};

}  // namespace sluice::ascend
