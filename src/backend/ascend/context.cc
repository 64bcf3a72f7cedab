#include "backend/ascend/context.h"

#include <cstdlib>
#include <cstring>

#include "base/text.h"

namespace sluice::ascend {

Context::Context(Plan plan, Transport* peers)
    : plan_(std::move(plan)), stream_(plan_.device.index, peers) {
  const char* blocking = std::getenv("ASCEND_LAUNCH_BLOCKING");
  waits_for_each_launch_ = blocking != nullptr && std::string_view(blocking) == "1";
}

void Context::begin_step() {
  synchronize();
  for (Arena* arena : {&scratch_, &tables_, &staging_}) arena->reset();
}

void Context::synchronize() {
  stream_.synchronize("work queued on the NPU (ASCEND_LAUNCH_BLOCKING=1 names the operator)");
  staging_.rewind({});
}

Tensor Context::allocate(Type type, const Dims& dims) {
  const size_t bytes = std::max<int64_t>(element_count(dims), 1) * type_bytes(type);
  std::shared_ptr<std::byte> memory = stream_.allocate(bytes, Place::kDevice);
  Tensor tensor = Tensor::over(memory.get(), type, dims);
  tensor.owner = std::move(memory);
  return tensor;
}

Tensor Context::zeros(Type type, const Dims& dims) {
  Tensor tensor = allocate(type, dims);
  clear(tensor);
  return tensor;
}

Tensor Context::constant(Type type, const Dims& dims, const void* values) {
  Tensor tensor = allocate(type, dims);
  check(runtime().aclrtMemcpy(tensor.data(), tensor.bytes(), values, tensor.bytes(),
                              acl::CopyKind::kHostToDevice),
        "copying weights to the NPU");
  return tensor;
}

Tensor Context::scratch(Type type, const Dims& dims) {
  return Tensor::over(scratch_.take(element_count(dims) * type_bytes(type)), type, dims);
}

Tensor Context::table(Type type, const Dims& dims, const void* values) {
  const size_t bytes = element_count(dims) * type_bytes(type);
  Tensor tensor = Tensor::over(tables_.take(bytes), type, dims);
  if (bytes > 0) {
    queue_copy(tensor.data(), std::memcpy(staging_.take(bytes), values, bytes), bytes,
               acl::CopyKind::kHostToDevice);
  }
  return tensor;
}

void Context::clear(const Tensor& tensor) {
  check(
      runtime().aclrtMemsetAsync(tensor.data(), tensor.bytes(), 0, tensor.bytes(), stream_.queue()),
      "aclrtMemsetAsync");
}

void Context::copy_bytes(const Tensor& from, const Tensor& to) {
  queue_copy(to.data(), from.data(), from.bytes(), acl::CopyKind::kDeviceToDevice);
}

void Context::copy_to_pinned(const Tensor& from, std::byte* to) {
  queue_copy(to, from.data(), from.bytes(), acl::CopyKind::kDeviceToHost);
}

void Context::download(const Tensor& from, void* to) {
  std::byte* staged = staging_.take(from.bytes());
  copy_to_pinned(from, staged);
  synchronize();
  std::memcpy(to, staged, from.bytes());
}

void Context::queue_copy(void* to, const void* from, size_t bytes, acl::CopyKind kind) {
  check(runtime().aclrtMemcpyAsync(to, bytes, from, bytes, kind, stream_.queue()),
        "aclrtMemcpyAsync");
}

void Context::enqueue(const Launch& launch,
                      FunctionRef<std::vector<std::string>()> describe_arguments) {
  const auto call = [&] {
    return concat("aclnn", launch.op.name, '(', join(describe_arguments()), ')');
  };
  if (launch.status != acl::kSuccess) throw_cann_error(launch.status, call());
  const Scope scope(*this);
  void* workspace = launch.workspace_bytes > 0 ? scratch_.take(launch.workspace_bytes) : nullptr;
  const acl::Error status =
      launch.entry.launch(workspace, launch.workspace_bytes, launch.executor, stream_.queue());
  if (status != acl::kSuccess) throw_cann_error(status, call());
  if (waits_for_each_launch_) stream_.synchronize(call().c_str());
}

}  // namespace sluice::ascend
