#include "backend/cuda/nccl.h"

#include <dlfcn.h>

#include <type_traits>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice::cuda {
namespace {

Nccl open_nccl() {
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  const auto bind = [&](auto& function, const char* name) {
    void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
    if (symbol == nullptr) {
      throw DeviceError(
          concat("tp_size and the unfused path between GPUs need NCCL 2.9 or later on the "
                 "library path: ",
                 dlerror()));
    }
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(symbol);
  };
  Nccl functions = {};
  bind(functions.get_unique_id, "ncclGetUniqueId");
  bind(functions.comm_init_rank, "ncclCommInitRank");
  bind(functions.comm_abort, "ncclCommAbort");
  bind(functions.group_start, "ncclGroupStart");
  bind(functions.group_end, "ncclGroupEnd");
  bind(functions.send, "ncclSend");
  bind(functions.recv, "ncclRecv");
  bind(functions.get_error_string, "ncclGetErrorString");
  return functions;
}

}  // namespace

const Nccl& nccl() {
  static const Nccl functions = open_nccl();
  return functions;
}

}  // namespace sluice::cuda
