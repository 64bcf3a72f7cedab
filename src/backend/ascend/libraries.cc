#include "backend/ascend/libraries.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

constexpr const char* kInstallAdvice =
    "Install the NPU driver, the toolkit of CANN 9.1 or later and its ops package for your chip, "
    "then source "
    "the toolkit's set_env.sh";

// Releases divide the same functions among different files. It opens those that there are.
class SharedLibrary {
 public:
  // Global, since CANN's own plugins take their symbols from these libraries.
  SharedLibrary(std::initializer_list<const char*> names) {
    std::vector<std::string> errors;
    for (const char* name : names) {
      void* handle = dlopen(name, RTLD_LAZY | RTLD_GLOBAL);
      handle != nullptr ? handles_.push_back(handle) : errors.push_back(dlerror());
    }
    if (handles_.empty())
      throw DeviceError(concat("CANN cannot be loaded (", join(errors), "). ", kInstallAdvice));
  }

  // Or null.
  void* address(const std::string& symbol) const {
    for (void* handle : handles_) {
      if (void* found = dlsym(handle, symbol.c_str())) return found;
    }
    return nullptr;
  }

  template <typename Function>
  void find(const char* symbol, Function& function) const {
    function = reinterpret_cast<Function>(address(symbol));
    if (function == nullptr)
      throw DeviceError(concat("this CANN has no ", symbol, ". ", kInstallAdvice));
  }

 private:
  std::vector<void*> handles_;
};

#define SLUICE_FIND(function) library.find(#function, table.function)

acl::Runtime open_runtime() {
  const SharedLibrary library = {"libacl_rt.so", "libascendcl.so"};
  acl::Runtime table{};
  SLUICE_FIND(aclInit);
  SLUICE_FIND(aclGetRecentErrMsg);
  SLUICE_FIND(aclsysGetVersionStr);
  SLUICE_FIND(aclrtGetSocName);
  SLUICE_FIND(aclrtGetDeviceCount);
  SLUICE_FIND(aclrtGetDeviceInfo);
  SLUICE_FIND(aclrtGetMemInfo);
  SLUICE_FIND(aclrtSetDevice);
  SLUICE_FIND(aclrtResetDevice);
  SLUICE_FIND(aclrtGetCurrentContext);
  SLUICE_FIND(aclrtSetCurrentContext);
  SLUICE_FIND(aclrtCreateStream);
  SLUICE_FIND(aclrtDestroyStream);
  SLUICE_FIND(aclrtStreamAbort);
  SLUICE_FIND(aclrtSynchronizeStreamWithTimeout);
  SLUICE_FIND(aclrtMalloc);
  SLUICE_FIND(aclrtFree);
  SLUICE_FIND(aclrtMallocHost);
  SLUICE_FIND(aclrtFreeHost);
  SLUICE_FIND(aclrtMemcpy);
  SLUICE_FIND(aclrtMemcpyAsync);
  SLUICE_FIND(aclrtMemsetAsync);
  SLUICE_FIND(aclrtDeviceGetBareTgid);
  SLUICE_FIND(aclrtIpcMemGetExportKey);
  SLUICE_FIND(aclrtIpcMemSetImportPid);
  SLUICE_FIND(aclrtIpcMemImportByKey);
  SLUICE_FIND(aclrtIpcMemClose);
  SLUICE_FIND(aclmdlRICaptureBegin);
  SLUICE_FIND(aclmdlRICaptureEnd);
  SLUICE_FIND(aclmdlRIExecuteAsync);
  SLUICE_FIND(aclmdlRIDestroy);
  SLUICE_FIND(aclmdlRICaptureTaskGrpBegin);
  SLUICE_FIND(aclmdlRICaptureTaskGrpEnd);
  SLUICE_FIND(aclmdlRICaptureTaskUpdateBegin);
  SLUICE_FIND(aclmdlRICaptureTaskUpdateEnd);
  return table;
}

acl::Descriptors open_descriptors() {
  const SharedLibrary library = {"libnnopbase.so"};
  acl::Descriptors table{};
  SLUICE_FIND(aclCreateTensor);
  SLUICE_FIND(aclCreateScalar);
  SLUICE_FIND(aclCreateIntArray);
  SLUICE_FIND(aclCreateTensorList);
  SLUICE_FIND(aclDestroyTensor);
  SLUICE_FIND(aclDestroyScalar);
  SLUICE_FIND(aclDestroyIntArray);
  SLUICE_FIND(aclDestroyTensorList);
  return table;
}

hccl::Library open_collectives() {
  const SharedLibrary library = {"libhccl.so"};
  hccl::Library table{};
  SLUICE_FIND(HcclGetRootInfo);
  SLUICE_FIND(HcclCommInitRootInfo);
  SLUICE_FIND(HcclCommDestroy);
  SLUICE_FIND(HcclGetCommName);
  SLUICE_FIND(HcclAllGather);
  SLUICE_FIND(HcclAlltoAllV);
  return table;
}

#undef SLUICE_FIND

}  // namespace

const acl::Runtime& runtime() {
  static const acl::Runtime table = open_runtime();
  return table;
}

const acl::Descriptors& descriptors() {
  static const acl::Descriptors table = open_descriptors();
  return table;
}

const hccl::Library& collectives() {
  static const hccl::Library table = open_collectives();
  return table;
}

void throw_cann_error(int status, const std::string& what) {
  const char* message = runtime().aclGetRecentErrMsg();
  throw DeviceError(concat(what, " failed with status ", status, ". CANN says: ",
                           message != nullptr && *message != 0 ? message : "nothing"));
}

const kernels::Library& custom_kernels(std::string_view chip) {
  runtime();
  const std::string name = chip == "a5" ? "libsluice_ascend_a5.so" : "libsluice_ascend_a2.so";
  const std::filesystem::path installed = beside_engine(name);
  void* handle =
      dlopen(exists(installed) ? installed.c_str() : name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr && exists(installed)) throw DeviceError(dlerror());
  const auto get = reinterpret_cast<const kernels::Library* (*)()>(
      handle != nullptr ? dlsym(handle, "sluice_ascend_kernels") : nullptr);
  const kernels::Library* library = get != nullptr ? get() : nullptr;
  if (library == nullptr) throw DeviceError("it was not built, for lack of CANN's compiler");
  return *library;
}

Operators::Operators() {
  descriptors();
  static const SharedLibrary library = {"libopapi_math.so", "libopapi_nn.so",
                                        "libopapi_transformer.so", "libopapi.so"};
  const auto bind = [&](const aclnn::Symbol* symbol) {
    const std::string name = concat("aclnn", symbol->name);
    const Entry found = {library.address(name + "GetWorkspaceSize"),
                         reinterpret_cast<decltype(Entry::launch)>(library.address(name))};
    if (found.plan != nullptr && found.launch != nullptr) entries_[symbol] = found;
  };
  std::ranges::for_each(aclnn::kOptional, bind);
  std::vector<std::string> missing;
  for (const aclnn::Symbol* symbol : aclnn::kRequired) {
    bind(symbol);
    if (!has(*symbol)) missing.push_back(concat("aclnn", symbol->name));
  }
  if (!missing.empty())
    throw DeviceError(concat("this CANN has no ", join(missing), ". ", kInstallAdvice));
}

const Operators::Entry& Operators::entry(const aclnn::Symbol& symbol) const {
  const auto found = entries_.find(&symbol);
  if (found != entries_.end()) return found->second;
  throw DeviceError(concat("this CANN has no aclnn", symbol.name, ". ", kInstallAdvice));
}

}  // namespace sluice::ascend
