// Compiles only if the back end declares CANN's runtime as Huawei's headers do. See check.sh.
#include <type_traits>

#include "backend/ascend/cann/acl.h"
#include "backend/ascend/cann/hccl.h"
#include "third_party/acl/inc/acl/acl.h"
#include "third_party/hccl/inc/hccl/hccl.h"

#include "descriptor_types.h"

namespace acl = sluice::acl;
namespace hccl = sluice::hccl;

// One of our types, respelled in Huawei's.
template <typename T>
struct Respell {
  using Type = T;
};

template <typename T>
using Theirs = typename Respell<T>::Type;

template <typename T>
struct Respell<const T> {
  using Type = const Theirs<T>;
};

template <typename T>
struct Respell<T*> {
  using Type = Theirs<T>*;
};

template <typename Result, typename... Parameters>
struct Respell<Result(Parameters...)> {
  using Type = Theirs<Result>(Theirs<Parameters>...);
};

#define SAME_OPAQUE_TYPE(ours, theirs) \
  template <>                          \
  struct Respell<ours> {               \
    using Type = theirs;               \
  }

#define SAME_TYPE(ours, theirs)                                                      \
  static_assert(sizeof(ours) == sizeof(theirs) && alignof(ours) == alignof(theirs)); \
  SAME_OPAQUE_TYPE(ours, theirs)

SAME_TYPE(acl::DataType, aclDataType);
SAME_TYPE(acl::Format, aclFormat);
SAME_TYPE(acl::CopyKind, aclrtMemcpyKind);
SAME_TYPE(acl::MallocPolicy, aclrtMemMallocPolicy);
SAME_TYPE(acl::MemoryKind, aclrtMemAttr);
SAME_TYPE(acl::DeviceAttribute, aclrtDevAttr);
SAME_TYPE(acl::CaptureMode, aclmdlRICaptureMode);
SAME_TYPE(hccl::Result, HcclResult);
SAME_TYPE(hccl::DataType, HcclDataType);
SAME_TYPE(hccl::RootInfo, HcclRootInfo);
SAME_OPAQUE_TYPE(acl::Tensor, aclTensor);
SAME_OPAQUE_TYPE(acl::TensorList, aclTensorList);
SAME_OPAQUE_TYPE(acl::Scalar, aclScalar);
SAME_OPAQUE_TYPE(acl::IntArray, aclIntArray);

static_assert(acl::kSuccess == ACL_SUCCESS);
static_assert(acl::kAlreadyInitialized == ACL_ERROR_REPEAT_INITIALIZE);
static_assert(acl::kStreamTimedOut == ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
static_assert(acl::kVersionBytes == ACL_PKG_VERSION_MAX_SIZE);
static_assert(acl::kImportWithPeerAccess == ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS);
static_assert(hccl::kNameBytes == COMM_NAME_MAX_LENGTH);

// Each enumerator is a case, so -Werror=switch finds one that is not compared.
#define SAME_VALUE(ours, theirs)                                        \
  case decltype(value)::ours:                                           \
    static_assert(static_cast<int>(decltype(value)::ours) == (theirs)); \
    break

void compare(acl::DataType value) {
  switch (value) {
    SAME_VALUE(kF32, ACL_FLOAT);
    SAME_VALUE(kF16, ACL_FLOAT16);
    SAME_VALUE(kInt8, ACL_INT8);
    SAME_VALUE(kInt32, ACL_INT32);
    SAME_VALUE(kInt64, ACL_INT64);
    SAME_VALUE(kBool, ACL_BOOL);
    SAME_VALUE(kBf16, ACL_BF16);
  }
}

void compare(acl::Format value) {
  switch (value) {
    SAME_VALUE(kNd, ACL_FORMAT_ND);
    SAME_VALUE(kFractalNz, ACL_FORMAT_FRACTAL_NZ);
  }
}

void compare(acl::CopyKind value) {
  switch (value) {
    SAME_VALUE(kHostToDevice, ACL_MEMCPY_HOST_TO_DEVICE);
    SAME_VALUE(kDeviceToHost, ACL_MEMCPY_DEVICE_TO_HOST);
    SAME_VALUE(kDeviceToDevice, ACL_MEMCPY_DEVICE_TO_DEVICE);
  }
}

void compare(acl::MallocPolicy value) {
  switch (value) { SAME_VALUE(kHugeFirst, ACL_MEM_MALLOC_HUGE_FIRST); }
}

void compare(acl::MemoryKind value) {
  switch (value) { SAME_VALUE(kHbm, ACL_HBM_MEM); }
}

void compare(acl::DeviceAttribute value) {
  switch (value) {
    SAME_VALUE(kCubeCores, ACL_DEV_ATTR_CUBE_CORE_NUM);
    SAME_VALUE(kVectorCores, ACL_DEV_ATTR_VECTOR_CORE_NUM);
  }
}

void compare(acl::CaptureMode value) {
  switch (value) { SAME_VALUE(kRelaxed, ACL_MODEL_RI_CAPTURE_MODE_RELAXED); }
}

void compare(hccl::Result value) {
  switch (value) { SAME_VALUE(kSuccess, HCCL_SUCCESS); }
}

void compare(hccl::DataType value) {
  switch (value) {
    SAME_VALUE(kInt8, HCCL_DATA_TYPE_INT8);
    SAME_VALUE(kInt32, HCCL_DATA_TYPE_INT32);
    SAME_VALUE(kF16, HCCL_DATA_TYPE_FP16);
    SAME_VALUE(kF32, HCCL_DATA_TYPE_FP32);
    SAME_VALUE(kInt64, HCCL_DATA_TYPE_INT64);
    SAME_VALUE(kBf16, HCCL_DATA_TYPE_BFP16);
  }
}

// Each function initialises its member, so -Werror=missing-field-initializers finds one that is not
// compared.
template <typename Ours, typename Real>
constexpr Ours if_same() {
  static_assert(std::is_same_v<Theirs<Ours>, Real>, "a function's type differs");
  return nullptr;
}

#define SAME_FUNCTION(table, name) if_same<decltype(table::name), decltype(&::name)>()
#define RUNTIME(name) SAME_FUNCTION(acl::Runtime, name)
#define COLLECTIVE(name) SAME_FUNCTION(hccl::Library, name)
// The wheel declares these only as the pointer types through which torch-npu calls them.
#define DESCRIPTOR(name) if_same<decltype(acl::Descriptors::name), _##name>()

constexpr acl::Runtime kRuntime = {
    RUNTIME(aclInit),
    RUNTIME(aclGetRecentErrMsg),
    RUNTIME(aclsysGetVersionStr),
    RUNTIME(aclrtGetSocName),
    RUNTIME(aclrtGetDeviceCount),
    RUNTIME(aclrtGetDeviceInfo),
    RUNTIME(aclrtGetMemInfo),
    RUNTIME(aclrtSetDevice),
    RUNTIME(aclrtResetDevice),
    RUNTIME(aclrtGetCurrentContext),
    RUNTIME(aclrtSetCurrentContext),
    RUNTIME(aclrtCreateStream),
    RUNTIME(aclrtDestroyStream),
    RUNTIME(aclrtStreamAbort),
    RUNTIME(aclrtSynchronizeStreamWithTimeout),
    RUNTIME(aclrtMalloc),
    RUNTIME(aclrtFree),
    RUNTIME(aclrtMallocHost),
    RUNTIME(aclrtFreeHost),
    RUNTIME(aclrtMemcpy),
    RUNTIME(aclrtMemcpyAsync),
    RUNTIME(aclrtMemsetAsync),
    RUNTIME(aclrtDeviceGetBareTgid),
    RUNTIME(aclrtIpcMemGetExportKey),
    RUNTIME(aclrtIpcMemSetImportPid),
    RUNTIME(aclrtIpcMemImportByKey),
    RUNTIME(aclrtIpcMemClose),
    RUNTIME(aclmdlRICaptureBegin),
    RUNTIME(aclmdlRICaptureEnd),
    RUNTIME(aclmdlRIExecuteAsync),
    RUNTIME(aclmdlRIDestroy),
    RUNTIME(aclmdlRICaptureTaskGrpBegin),
    RUNTIME(aclmdlRICaptureTaskGrpEnd),
    RUNTIME(aclmdlRICaptureTaskUpdateBegin),
    RUNTIME(aclmdlRICaptureTaskUpdateEnd),
};

constexpr acl::Descriptors kDescriptors = {
    DESCRIPTOR(aclCreateTensor),    DESCRIPTOR(aclCreateScalar),
    DESCRIPTOR(aclCreateIntArray),  DESCRIPTOR(aclCreateTensorList),
    DESCRIPTOR(aclDestroyTensor),   DESCRIPTOR(aclDestroyScalar),
    DESCRIPTOR(aclDestroyIntArray), DESCRIPTOR(aclDestroyTensorList),
};

constexpr hccl::Library kCollectives = {
    COLLECTIVE(HcclGetRootInfo), COLLECTIVE(HcclCommInitRootInfo), COLLECTIVE(HcclCommDestroy),
    COLLECTIVE(HcclGetCommName), COLLECTIVE(HcclAllGather),        COLLECTIVE(HcclAlltoAllV),
};
