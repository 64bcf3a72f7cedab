#pragma once

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "backend/ascend/arguments.h"
#include "backend/ascend/libraries.h"
#include "backend/ascend/stream.h"
#include "base/function_ref.h"
#include "plan/plan.h"

namespace sluice::ascend {

// A graph, and what must be given anew each time that it runs.
struct Recording {
  acl::Graph graph = nullptr;
  std::vector<acl::TaskGroup> patches;
  std::vector<std::byte*> tables;
};

// What all parts of the back end share: the plan, the stream, the operators and working memory.
// Nothing waits for the device unless it says so.
class Context {
 public:
  Context(Plan plan, Transport* peers);

  const Plan& plan() const { return plan_; }
  // Of activations and float weights.
  Type half() const { return type_of(plan_.device.profile.half_dtype()); }
  NpuStream& stream() { return stream_; }
  const Operators& operators() const { return operators_; }
  // See features.h.
  bool has(const std::string& feature) const { return plan_.device.features.contains(feature); }
  int cube_cores() const { return stream_.cube_cores(); }
  // To queue work on, after the tables made so far.
  acl::Stream queue();

  // Waits for the last step, and takes back its tables.
  void begin_step();
  // Waits for all queued work.
  void synchronize();
  // Calls it once the work queued so far has been waited for.
  void when_done(std::function<void()> action) { when_done_.push_back(std::move(action)); }
  // From now on each wait also fetches this int32, so that looking at it costs no wait of its own.
  void watch(const Tensor& status);
  int32_t watched() const;

  // Both queue what `work` launches: the first by recording it, and the second from the record. In
  // a replay, `work` need do no more than make the same tables and `launch_patched`.
  void capture(Recording& recording, FunctionRef<void()> work);
  void replay(const Recording& recording, FunctionRef<void()> work);
  bool is_replaying() const { return replayed_ != nullptr; }
  // When this changes, scratch memory and tables have moved, and recordings are of no use.
  int memory_generation() const { return memory_generation_; }

  // Memory that lasts as long as the tensor and its views.
  Tensor allocate(Type type, const Dims& dims);
  Tensor zeros(Type type, const Dims& dims);
  Tensor constant(Type type, const Dims& dims, const void* values);

  // Memory that lasts until the innermost Scope ends. The stream's order makes reuse safe.
  Tensor scratch(Type type, const Dims& dims);
  Tensor scratch_like(const Tensor& tensor) { return scratch(tensor.type, tensor.dims); }
  class Scope {
   public:
    explicit Scope(Context& context) : arena_(context.scratch_), mark_(arena_.mark()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { arena_.rewind(mark_); }

   private:
    Arena& arena_;
    Arena::Mark mark_;
  };

  // A copy of host values that lasts until the next step.
  Tensor table(Type type, const Dims& dims, const void* values);
  Tensor table(const std::vector<int32_t>& values) {
    return table(Type::kInt32, {std::ssize(values)}, values.data());
  }
  Tensor table(const std::vector<float>& values) {
    return table(Type::kF32, {std::ssize(values)}, values.data());
  }

  // Of contiguous tensors. `download` waits.
  void clear(const Tensor& tensor);
  void copy_bytes(const Tensor& from, const Tensor& to);
  void download(const Tensor& from, void* to);
  void queue_copy(void* to, const void* from, size_t bytes, acl::CopyKind kind);

  template <typename... Params>
  void launch(const aclnn::Operator<Params...>& op, const std::type_identity_t<Params>&... values) {
    if (!is_replaying()) launch_now(op, values...);
  }

  // For an operator with arguments on the host, which a graph must be given before each run.
  template <typename... Params>
  void launch_patched(const aclnn::Operator<Params...>& op,
                      const std::type_identity_t<Params>&... values) {
    patch([&] { launch_now(op, values...); });
  }

  void launch(const kernels::MoeLaunch& launch);
  void launch(const kernels::DeltaLaunch& launch);

 private:
  template <typename... Params>
  void launch_now(const aclnn::Operator<Params...>& op,
                  const std::type_identity_t<Params>&... values) {
    Arguments arguments;
    using Planner =
        acl::Error (*)(decltype(arguments.convert(values))..., uint64_t*, acl::Executor**);
    Launch launch = {.op = op, .entry = operators_.entry(op)};
    launch.status = reinterpret_cast<Planner>(launch.entry.plan)(
        arguments.convert(values)..., &launch.workspace_bytes, &launch.executor);
    enqueue(launch, [&] { return std::vector<std::string>{describe(values)...}; });
  }

  // Tables that lie side by side on the host and on the device.
  struct Upload {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };

  struct Launch {
    const aclnn::Symbol& op;
    const Operators::Entry& entry;
    acl::Error status = acl::kSuccess;
    uint64_t workspace_bytes = 0;
    acl::Executor* executor = nullptr;
  };

  void enqueue(const Launch& launch, FunctionRef<std::vector<std::string>()> describe_arguments);
  void patch(FunctionRef<void()> launch);
  void after_launch(FunctionRef<std::string()> describe_call);
  const kernels::Library& own_kernels();

  Plan plan_;
  Operators operators_;
  NpuStream stream_;
  Arena scratch_{stream_, Place::kDevice};
  Arena tables_{stream_, Place::kDevice};
  Arena staging_{stream_, Place::kPinnedHost};
  bool waits_for_each_launch_;
  const kernels::Library* kernels_ = nullptr;
  std::vector<Upload> uploads_;  // not yet queued
  std::vector<std::function<void()>> when_done_;
  Tensor status_;
  std::shared_ptr<std::byte> fetched_status_;
  int memory_generation_ = 0;
  Recording* captured_ = nullptr;
  const Recording* replayed_ = nullptr;
  size_t patches_ = 0;                   // so far in this replay
  std::vector<std::byte*> made_tables_;  // so far in this capture or replay
};

}  // namespace sluice::ascend
