#include "backend/ascend/libraries.h"

#include <dlfcn.h>

#include <utility>

#include "backend/ascend/packages.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

constexpr const char* kInstallAdvice =
    "Install the NPU driver, the CANN 9.1 toolkit and its ops package for your chip, then source "
    "the toolkit's set_env.sh";

class SharedLibrary {
 public:
  // Global, since CANN's own plugins take their symbols from these libraries.
  explicit SharedLibrary(const char* name)
      : name_(name), handle_(dlopen(name, RTLD_LAZY | RTLD_GLOBAL)) {
    if (handle_ == nullptr)
      throw DeviceError(concat("CANN cannot be loaded (", dlerror(), "). ", kInstallAdvice));
  }

  void* handle() const { return handle_; }

  template <typename Function>
  void find(const char* symbol, Function& function) const {
    function = reinterpret_cast<Function>(address(symbol));
  }

 private:
  void* address(const char* symbol) const {
    if (void* found = dlsym(handle_, symbol)) return found;
    throw DeviceError(concat("this CANN's ", name_, " has no ", symbol, ". ", kInstallAdvice));
  }

  const char* name_;
  void* handle_;
};

#define SLUICE_FIND(function) library.find(#function, table.function)

acl::Runtime open_runtime() {
  const SharedLibrary library("libascendcl.so");
  acl::Runtime table{};
  SLUICE_FIND(aclInit);
  SLUICE_FIND(aclGetRecentErrMsg);
  SLUICE_FIND(aclrtGetVersion);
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
  SLUICE_FIND(aclrtSynchronizeStreamWithTimeout);
  SLUICE_FIND(aclrtMalloc);
  SLUICE_FIND(aclrtFree);
  SLUICE_FIND(aclrtMallocHost);
  SLUICE_FIND(aclrtFreeHost);
  SLUICE_FIND(aclrtMemcpy);
  SLUICE_FIND(aclrtMemcpyAsync);
  SLUICE_FIND(aclrtMemsetAsync);
  return table;
}

acl::Descriptors open_descriptors() {
  const SharedLibrary library("libnnopbase.so");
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
  const SharedLibrary library("libhccl.so");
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

void* open_package(const std::string& package) {
  return dlopen(package_library(package).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

// In its own library, rather than in one that it links.
bool exports(const std::string& package, const char* symbol) {
  void* library = open_package(package);
  const void* address = library != nullptr ? dlsym(library, symbol) : nullptr;
  Dl_info origin{};
  return address != nullptr && dladdr(address, &origin) != 0 &&
         std::string_view(origin.dli_fname).ends_with("libcust_opapi.so");
}

template <typename... Params>
std::string parameter_codes(const aclnn::Operator<Params...>&) {
  return {parameter_code<Params>()...};
}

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

Operators::Operators() {
  descriptors();
  const SharedLibrary stock("libopapi.so");
  description_ = "CANN's";
  bool has_vendor = false;
  for (const std::string& package : installed_packages()) {
    if (!is_vllm_ascend(package) || std::exchange(has_vendor, true)) {
      description_ += concat("; nothing from ", package);
    } else {
      description_ +=
          concat("; from vllm-ascend's package ", package, ": ", bind_vllm_ascend(package));
    }
    // CANN would run that package's kernel behind its own entry point, with other lengths.
    if (!has(aclnn::kVendorRecurrentDelta) && exports(package, "aclnnRecurrentGatedDeltaRule")) {
      throw DeviceError(concat(
          "the operator package ", package,
          " replaces CANN's RecurrentGatedDeltaRule, and is not a build of vllm-ascend whose "
          "headers "
          "show how to call it; take it out of ASCEND_CUSTOM_OPP_PATH or ASCEND_OPP_PATH/vendors"));
    }
  }
  if (!has_vendor) description_ += "; ASCEND_CUSTOM_OPP_PATH names no package of vllm-ascend";

  bind(stock.handle(), aclnn::kAttentionV5);
  bind(stock.handle(), aclnn::kChunkDelta);
  bind(stock.handle(), aclnn::kDispatch);
  bind(stock.handle(), aclnn::kCombine);
  std::vector<std::string> missing;
  for (const aclnn::Symbol* symbol : aclnn::kRequired) {
    const bool replaced = symbol == &aclnn::kRecurrentDelta && has(aclnn::kVendorRecurrentDelta);
    if (!replaced && !bind(stock.handle(), *symbol))
      missing.push_back(concat("aclnn", symbol->name));
  }
  if (!missing.empty())
    throw DeviceError(
        concat("this CANN's libopapi.so has no ", join(missing), ". ", kInstallAdvice));
}

const Operators::Entry& Operators::entry(const aclnn::Symbol& symbol) const {
  const auto found = entries_.find(&symbol);
  if (found != entries_.end()) return found->second;
  throw DeviceError(concat("this CANN has no aclnn", symbol.name, ". ", kInstallAdvice));
}

bool Operators::bind(void* library, const aclnn::Symbol& symbol) {
  const std::string name = concat("aclnn", symbol.name);
  const Entry found = {dlsym(library, (name + "GetWorkspaceSize").c_str()),
                       reinterpret_cast<decltype(Entry::launch)>(dlsym(library, name.c_str()))};
  if (found.plan == nullptr || found.launch == nullptr) return false;
  entries_[&symbol] = found;
  return true;
}

// Releases differ in these operators' parameters, which a symbol does not show and a header does.
std::string Operators::bind_vllm_ascend(const std::string& package) {
  void* library = open_package(package);
  if (library == nullptr) return concat("nothing, as it cannot be loaded (", dlerror(), ')');
  const std::string headers = package_headers(package);
  std::vector<std::string> found;
  const auto take = [&](const auto& op) {
    const std::string declared = declared_parameter_codes(headers, op.name);
    if (declared.empty()) return;
    if (declared != parameter_codes(op)) {
      found.push_back(concat("not ", op.name, " (its header declares other parameters)"));
    } else if (bind(library, op)) {
      found.emplace_back(op.name);
    }
  };
  take(aclnn::kVendorConv);
  take(aclnn::kVendorRecurrentDelta);
  take(aclnn::kFusedInt8);
  take(aclnn::kFusedHalf);
  return found.empty() ? "nothing, as op_api/include declares none of its operators" : join(found);
}

}  // namespace sluice::ascend
