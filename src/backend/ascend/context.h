#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "backend/ascend/arguments.h"
#include "backend/ascend/libraries.h"
#include "backend/ascend/stream.h"
#include "base/function_ref.h"
#include "plan/plan.h"

namespace sluice::ascend {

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

  // Waits for the last step, and takes back its tables.
  void begin_step();
  // Waits for all queued work.
  void synchronize();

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
  void copy_to_pinned(const Tensor& from, std::byte* to);
  void download(const Tensor& from, void* to);
  void queue_copy(void* to, const void* from, size_t bytes, acl::CopyKind kind);

  template <typename... Params>
  void launch(const aclnn::Operator<Params...>& op, const std::type_identity_t<Params>&... values) {
    Arguments arguments;
    using Planner =
        acl::Error (*)(decltype(arguments.convert(values))..., uint64_t*, acl::Executor**);
    Launch launch = {.op = op, .entry = operators_.entry(op)};
    launch.status = reinterpret_cast<Planner>(launch.entry.plan)(
        arguments.convert(values)..., &launch.workspace_bytes, &launch.executor);
    enqueue(launch, [&] { return std::vector<std::string>{describe(values)...}; });
  }

 private:
  struct Launch {
    const aclnn::Symbol& op;
    const Operators::Entry& entry;
    acl::Error status = acl::kSuccess;
    uint64_t workspace_bytes = 0;
    acl::Executor* executor = nullptr;
  };

  void enqueue(const Launch& launch, FunctionRef<std::vector<std::string>()> describe_arguments);

  Plan plan_;
  Operators operators_;
  NpuStream stream_;
  Arena scratch_{stream_, Place::kDevice};
  Arena tables_{stream_, Place::kDevice};
  Arena staging_{stream_, Place::kPinnedHost};
  bool waits_for_each_launch_;
};

}  // namespace sluice::ascend
