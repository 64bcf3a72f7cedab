#pragma once

// The part of CANN's runtime interface that the back end uses. The libraries are opened at run
// time, so no build needs them. Functions keep CANN's names.

#include <cstddef>
#include <cstdint>

namespace sluice::acl {

using Error = int;
using Context = void*;
using Stream = void*;
using Graph = void*;  // a "model running instance"
using TaskGroup = void*;

inline constexpr Error kSuccess = 0;
inline constexpr Error kAlreadyInitialized = 100002;
inline constexpr Error kStreamTimedOut = 507046;

enum class DataType : int {
  kF32 = 0,
  kF16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kInt64 = 9,
  kBool = 12,
  kBf16 = 27,
};
enum class Format : int { kNd = 2, kFractalNz = 29 };
enum class CopyKind : int { kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3 };
enum class MallocPolicy : int { kHugeFirst = 0 };
enum class MemoryKind : int { kHbm = 1 };
enum class DeviceAttribute : int { kCubeCores = 102, kVectorCores = 201 };
enum class CaptureMode : int { kRelaxed = 2 };

inline constexpr int kVersionBytes = 128;
inline constexpr int kIpcKeyBytes = 65;
inline constexpr uint64_t kImportWithPeerAccess = 1;

// libacl_rt.so, or libascendcl.so before it
struct Runtime {
  Error (*aclInit)(const char* config);
  const char* (*aclGetRecentErrMsg)();
  Error (*aclsysGetVersionStr)(char* package, char* version);
  const char* (*aclrtGetSocName)();
  Error (*aclrtGetDeviceCount)(uint32_t* count);
  Error (*aclrtGetDeviceInfo)(uint32_t device, DeviceAttribute attribute, int64_t* value);
  Error (*aclrtGetMemInfo)(MemoryKind kind, size_t* free, size_t* total);

  Error (*aclrtSetDevice)(int32_t device);
  Error (*aclrtResetDevice)(int32_t device);
  Error (*aclrtGetCurrentContext)(Context* context);
  Error (*aclrtSetCurrentContext)(Context context);
  Error (*aclrtCreateStream)(Stream* stream);
  Error (*aclrtDestroyStream)(Stream stream);
  Error (*aclrtStreamAbort)(Stream stream);
  Error (*aclrtSynchronizeStreamWithTimeout)(Stream stream, int32_t milliseconds);

  Error (*aclrtMalloc)(void** memory, size_t bytes, MallocPolicy policy);
  Error (*aclrtFree)(void* memory);
  Error (*aclrtMallocHost)(void** memory, size_t bytes);
  Error (*aclrtFreeHost)(void* memory);
  Error (*aclrtMemcpy)(void* to, size_t room, const void* from, size_t bytes, CopyKind kind);
  Error (*aclrtMemcpyAsync)(void* to, size_t room, const void* from, size_t bytes, CopyKind kind,
                            Stream stream);
  Error (*aclrtMemsetAsync)(void* to, size_t room, int32_t value, size_t bytes, Stream stream);

  Error (*aclrtDeviceGetBareTgid)(int32_t* process);
  Error (*aclrtIpcMemGetExportKey)(void* memory, size_t bytes, char* key, size_t key_bytes,
                                   uint64_t flags);
  Error (*aclrtIpcMemSetImportPid)(const char* key, int32_t* processes, size_t count);
  Error (*aclrtIpcMemImportByKey)(void** memory, const char* key, uint64_t flags);
  Error (*aclrtIpcMemClose)(const char* key);

  Error (*aclmdlRICaptureBegin)(Stream stream, CaptureMode mode);
  Error (*aclmdlRICaptureEnd)(Stream stream, Graph* graph);
  Error (*aclmdlRIExecuteAsync)(Graph graph, Stream stream);
  Error (*aclmdlRIDestroy)(Graph graph);
  Error (*aclmdlRICaptureTaskGrpBegin)(Stream stream);
  Error (*aclmdlRICaptureTaskGrpEnd)(Stream stream, TaskGroup* group);
  Error (*aclmdlRICaptureTaskUpdateBegin)(Stream stream, TaskGroup group);
  Error (*aclmdlRICaptureTaskUpdateEnd)(Stream stream);
};

struct Tensor;
struct TensorList;
struct Scalar;
struct IntArray;
struct Executor;

// libnnopbase.so
struct Descriptors {
  Tensor* (*aclCreateTensor)(const int64_t* dims, uint64_t rank, DataType type,
                             const int64_t* strides, int64_t offset, Format format,
                             const int64_t* storage_dims, uint64_t storage_rank, void* storage);
  Scalar* (*aclCreateScalar)(void* value, DataType type);
  IntArray* (*aclCreateIntArray)(const int64_t* values, uint64_t count);
  TensorList* (*aclCreateTensorList)(const Tensor* const* tensors, uint64_t count);
  Error (*aclDestroyTensor)(const Tensor* tensor);
  Error (*aclDestroyScalar)(const Scalar* scalar);
  Error (*aclDestroyIntArray)(const IntArray* array);
  Error (*aclDestroyTensorList)(const TensorList* list);  // and its tensors
};

}  // namespace sluice::acl
