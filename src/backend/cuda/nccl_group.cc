#include "backend/cuda/nccl_group.h"

#include "base/text.h"
#include "comm/messages.h"
#include "sluice/error.h"

namespace sluice::cuda {
namespace {

void check_nccl(Nccl::Result result, const char* doing) {
  if (result == 0) return;
  throw DeviceError(concat("NCCL failed while ", doing, ": ", nccl().get_error_string(result),
                           "; NCCL_DEBUG=WARN tells more"));
}

}  // namespace

NcclGroup::NcclGroup(Transport& transport, cudaStream_t stream) : stream_(stream) {
  // Hearing from every rank first also keeps NCCL from waiting for one that has failed.
  Nccl::Id id = {};
  const Nccl& library = nccl();
  if (transport.rank() == 0) check_nccl(library.get_unique_id(&id), "opening a group");
  id = gather_from_all(transport, id).front();
  Nccl::Group group = nullptr;
  check_nccl(library.comm_init_rank(&group, transport.size(), id, transport.rank()),
             "joining the group");
  group_.reset(group);
}

void NcclGroup::exchange(FunctionRef<void()> post) const {
  check_nccl(nccl().group_start(), "starting an exchange");
  post();
  check_nccl(nccl().group_end(), "exchanging rows");
}

void NcclGroup::send(int peer, const void* from, size_t bytes) const {
  if (bytes > 0)
    check_nccl(nccl().send(from, bytes, Nccl::kBytes, peer, group_.get(), stream_), "sending");
}

void NcclGroup::receive(int peer, void* to, size_t bytes) const {
  if (bytes > 0)
    check_nccl(nccl().recv(to, bytes, Nccl::kBytes, peer, group_.get(), stream_), "receiving");
}

}  // namespace sluice::cuda
