#include "backend/ascend/context.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::ascend {
namespace {

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 64 == 0; }

}  // namespace

Context::Context(Plan plan, Transport* peers)
    : plan_(std::move(plan)), stream_(plan_.device.index, peers) {
  const bool is_trial = plan_.vocab_size == 0;
  if (is_trial) stream_.limit_waits(2 * exec_timeout());
  const char* blocking = std::getenv("ASCEND_LAUNCH_BLOCKING");
  waits_for_each_launch_ = blocking != nullptr && std::string_view(blocking) == "1";
}

void Context::begin_step() {
  synchronize();
  staging_.reset();
  for (Arena* arena : {&scratch_, &tables_}) memory_generation_ += arena->reset() ? 1 : 0;
}

acl::Stream Context::queue() {
  if (captured_ != nullptr || is_replaying()) return stream_.queue();
  for (const Upload& upload : std::exchange(uploads_, {})) {
    check(runtime().aclrtMemcpyAsync(upload.to, upload.bytes, upload.from, upload.bytes,
                                     acl::CopyKind::kHostToDevice, stream_.queue()),
          "copying a step's tables");
  }
  return stream_.queue();
}

void Context::capture(Recording& recording, FunctionRef<void()> work) {
  check(runtime().aclmdlRICaptureBegin(queue(), acl::CaptureMode::kRelaxed), "capturing a graph");
  captured_ = &recording;
  made_tables_.clear();
  try {
    work();
  } catch (...) {
    captured_ = nullptr;
    runtime().aclmdlRICaptureEnd(stream_.queue(), &recording.graph);
    throw;
  }
  captured_ = nullptr;
  recording.tables = made_tables_;
  check(runtime().aclmdlRICaptureEnd(stream_.queue(), &recording.graph), "capturing a graph");
  check(runtime().aclmdlRIExecuteAsync(recording.graph, queue()), "running a graph");
}

void Context::replay(const Recording& recording, FunctionRef<void()> work) {
  replayed_ = &recording;
  patches_ = 0;
  made_tables_.clear();
  try {
    work();
  } catch (...) {
    replayed_ = nullptr;
    throw;
  }
  replayed_ = nullptr;
  if (made_tables_ != recording.tables || patches_ != recording.patches.size())
    throw DeviceError("a step does not match its graph; use --enforce-eager, and report this");
  check(runtime().aclmdlRIExecuteAsync(recording.graph, queue()), "running a graph");
}

void Context::patch(FunctionRef<void()> launch) {
  const char* const doing = "patching a graph";
  if (captured_ != nullptr) {
    check(runtime().aclmdlRICaptureTaskGrpBegin(queue()), doing);
    launch();
    check(runtime().aclmdlRICaptureTaskGrpEnd(queue(), &captured_->patches.emplace_back()), doing);
  } else if (is_replaying()) {
    check(runtime().aclmdlRICaptureTaskUpdateBegin(queue(), replayed_->patches.at(patches_++)),
          doing);
    launch();
    check(runtime().aclmdlRICaptureTaskUpdateEnd(queue()), doing);
  } else {
    launch();
  }
}

void Context::synchronize() {
  if (!uploads_.empty()) queue();
  if (status_.present() && stream_.is_busy())
    queue_copy(fetched_status_.get(), status_.data(), sizeof(int32_t),
               acl::CopyKind::kDeviceToHost);
  stream_.synchronize("work queued on the NPU (ASCEND_LAUNCH_BLOCKING=1 names the operator)");
  staging_.rewind({});
  for (const auto& action : std::exchange(when_done_, {})) action();
}

void Context::watch(const Tensor& status) {
  status_ = status;
  fetched_status_ = stream_.allocate(sizeof(int32_t), Place::kPinnedHost);
  std::memset(fetched_status_.get(), 0, sizeof(int32_t));
}

int32_t Context::watched() const {
  return *reinterpret_cast<const int32_t*>(fetched_status_.get());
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
  std::byte* const staged = staging_.take(bytes);
  if (bytes > 0) std::memcpy(staged, values, bytes);
  const size_t taken = round_up(std::max<size_t>(bytes, 1), kArenaAlignment);
  Upload* const last = uploads_.empty() ? nullptr : &uploads_.back();
  // Each arena's blocks are allocations of their own, even where they happen to be neighbours.
  if (last != nullptr && last->to + last->bytes == tensor.data() &&
      last->from + last->bytes == staged && tables_.mark().used > taken &&
      staging_.mark().used > taken) {
    last->bytes += taken;
  } else {
    uploads_.push_back({tensor.data(), staged, taken});
  }
  if (captured_ != nullptr || is_replaying()) made_tables_.push_back(tensor.data());
  return tensor;
}

void Context::clear(const Tensor& tensor) {
  if (is_replaying()) return;
  check(runtime().aclrtMemsetAsync(tensor.data(), tensor.bytes(), 0, tensor.bytes(), queue()),
        "aclrtMemsetAsync");
}

// CANN documents its copies for addresses that are multiples of 64, and its operator for any.
void Context::copy_bytes(const Tensor& from, const Tensor& to) {
  if (!is_aligned(from.data()) || !is_aligned(to.data()))
    return launch(aclnn::kCopy, to.flat().rows(0, from.size()), from.flat());
  queue_copy(to.data(), from.data(), from.bytes(), acl::CopyKind::kDeviceToDevice);
}

void Context::download(const Tensor& from, void* to) {
  const Scope scope(*this);
  const Tensor aligned = is_aligned(from.data()) ? from : scratch_like(from);
  if (aligned.data() != from.data()) copy_bytes(from, aligned);
  std::byte* staged = staging_.take(from.bytes());
  queue_copy(staged, aligned.data(), from.bytes(), acl::CopyKind::kDeviceToHost);
  synchronize();
  std::memcpy(to, staged, from.bytes());
}

void Context::queue_copy(void* to, const void* from, size_t bytes, acl::CopyKind kind) {
  if (is_replaying()) return;
  check(runtime().aclrtMemcpyAsync(to, bytes, from, bytes, kind, queue()), "aclrtMemcpyAsync");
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
      launch.entry.launch(workspace, launch.workspace_bytes, launch.executor, queue());
  if (status != acl::kSuccess) throw_cann_error(status, call());
  after_launch(call);
}

void Context::after_launch(FunctionRef<std::string()> describe_call) {
  if (waits_for_each_launch_ && captured_ == nullptr && !is_replaying())
    stream_.synchronize(describe_call().c_str());
}

const kernels::Library& Context::own_kernels() {
  if (kernels_ == nullptr) kernels_ = &custom_kernels(plan_.device.isa);
  return *kernels_;
}

void Context::launch(const kernels::MoeLaunch& launch) {
  if (is_replaying()) return;
  own_kernels().launch_moe(launch, cube_cores(), queue());
  after_launch([] { return std::string("sluice's fused MoE kernel"); });
}

void Context::launch(const kernels::DeltaLaunch& launch) {
  if (is_replaying()) return;
  own_kernels().launch_delta(launch, cube_cores(), queue());
  after_launch([&] { return concat("stage ", launch.stage, " of sluice's DeltaNet kernels"); });
}

}  // namespace sluice::ascend
