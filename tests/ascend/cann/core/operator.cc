#include "core/operator.h"

#include <cinttypes>
#include <cstring>

#include "core/group.h"

namespace stand_in {
namespace {

using Use = Arguments::Use;

// What CANN's own kernels, other than the element-wise ones, ask for before anything else.
constexpr int64_t kSystemWorkspaceBytes = 16 * kMebibyte;

struct Executor : Object {
  static constexpr const char* kName = "executor";

  Executor(const char* label, Arguments all, Work planned)
      : name(label), arguments(std::move(all)), work(std::move(planned)) {}

  const char* name;
  Arguments arguments;
  Work work;
  int64_t workspace_bytes = 0;
};

std::string describe(const Arguments& arguments) {
  constexpr int kMostParameters = 64;
  std::string words;
  for (int position = 1; position <= kMostParameters; ++position) {
    for (const Use& use : arguments.uses) {
      if (use.position != position) continue;
      words += text("; argument %d: %s", position, use.tensor.describe().c_str());
      break;  // the first of a list stands for it
    }
  }
  return words;
}

void check_layout(const Tensor& tensor, unsigned role) {
  MODELLED(size_of(tensor.type) > 0);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    REQUIRE(tensor[axis] >= 0 && tensor.strides[axis] >= 0);
    const bool writes_twice = (role & kWritten) && tensor[axis] > 1 && tensor.strides[axis] == 0;
    REQUIRE(!writes_twice || tensor.count() == 0);
  }
  if (tensor.format == kNz) {
    const bool takes_nz = role & kMayBeNz;
    REQUIRE(takes_nz);
    MODELLED(tensor.offset == 0);
    return;
  }
  const Format format = tensor.format;
  REQUIRE(format == kNd || format == kNcl || format == kNchw || format == kNcdhw);
  const int64_t view_end = tensor.offset + tensor.span_bytes() / size_of(tensor.type);
  REQUIRE(tensor.count() == 0 || (tensor.offset >= 0 && view_end <= tensor.storage.count()));
}

bool ranges_meet(Address one, int64_t one_bytes, const Tensor& other) {
  return one_bytes > 0 && other.count() > 0 && one < other.address + other.span_bytes() &&
         other.address < one + one_bytes;
}

// Cores work through a tensor in pieces and in any order. Strided views may interleave, and are
// known to collide only if they start together.
void check_no_overlap(const Use& written, const Use& other) {
  const Tensor& a = written.tensor;
  const Tensor& b = other.tensor;
  if (!ranges_meet(a.address, a.span_bytes(), b)) return;
  if (a.address != b.address && !(a.contiguous() && b.contiguous())) return;
  const bool same_view = a.address == b.address && a.shape == b.shape &&
                         size_of(a.type) == size_of(b.type) && a.span_bytes() == b.span_bytes();
  if (same_view && (written.role & kMayBeAnInput)) return;
  fail(kKernelFault, "argument %d overlaps argument %d", written.position, other.position);
}

int64_t workspace_for(const Executor& executor) {
  int64_t system = kSystemWorkspaceBytes;
  int64_t dense_copies = 0;
  for (const auto& [position, role, tensor] : executor.arguments.uses) {
    if (role & kMayBeAnInput) system = 0;
    if (!tensor.contiguous() && !(role & kMayBeNz))
      dense_copies += round_up(tensor.count() * size_of(tensor.type), 512);
  }
  return system + dense_copies + executor.work.scratch_bytes;
}

void execute(const Executor& executor, Address workspace) try {
  for (const Use& use : executor.arguments.uses) {
    const Tensor& tensor = use.tensor;
    check_device_range(tensor.address, tensor.span_bytes());
    RELY_ON(tensor.address % size_of(tensor.type) == 0);
    if (ranges_meet(workspace, executor.workspace_bytes, tensor))
      fail(kKernelFault, "the workspace overlaps argument %d", use.position);
    for (const Use& other : executor.arguments.uses)
      if ((use.role & kWritten) && &other != &use) check_no_overlap(use, other);
  }
  poison(workspace, executor.workspace_bytes);
  executor.work.run();
} catch (Failure& failure) {
  failure.message += describe(executor.arguments);
  throw;
}

}  // namespace

Tensor Arguments::tensor(int position, unsigned role, const void* handle) {
  if (handle == nullptr && (role & kOptional)) return {};
  if (handle == nullptr) fail(kOperatorNull, "argument %d is null", position);
  const Tensor found = look_up<TensorDescriptor>(handle, kOperatorInvalid)->tensor;
  handles.push_back(handle);
  uses.push_back({position, role, found});
  return found;
}

std::vector<Tensor> Arguments::list(int position, unsigned role, const void* handle) {
  if (handle == nullptr && (role & kOptional)) return {};
  if (handle == nullptr) fail(kOperatorNull, "argument %d is null", position);
  const auto descriptor = look_up<ListDescriptor>(handle, kOperatorInvalid);
  if (descriptor->tensors.empty() && !(role & kOptional))
    fail(kOperatorInvalid, "argument %d is an empty list", position);
  handles.push_back(handle);
  std::vector<Tensor> tensors;
  for (const void* member : descriptor->tensors)
    tensors.push_back(tensor(position, role & ~kOptional, member));
  return tensors;
}

Ints Arguments::array(const void* handle) {
  if (handle == nullptr) return {};
  handles.push_back(handle);
  return look_up<ArrayDescriptor>(handle, kOperatorInvalid)->values;
}

ScalarDescriptor Arguments::scalar(const void* handle) {
  if (handle == nullptr) return {};
  handles.push_back(handle);
  return *look_up<ScalarDescriptor>(handle, kOperatorInvalid);
}

Null Arguments::null(int position, const void* handle) {
  if (handle != nullptr) fail(kOperatorNoKernel, "argument %d is not modelled", position);
  return {};
}

Status plan_operator(const char* name, const std::function<Work(Arguments&)>& plan,
                     uint64_t* workspace_bytes, void** executor) {
  return entry(name, kOperatorNoKernel, [&] {
    REQUIRE_GIVEN(workspace_bytes != nullptr && executor != nullptr);
    current_device();
    Arguments arguments;
    try {
      Work work = plan(arguments);
      for (const Use& use : arguments.uses) check_layout(use.tensor, use.role);
      const auto planned = std::make_shared<Executor>(name, arguments, std::move(work));
      *workspace_bytes = planned->workspace_bytes = workspace_for(*planned);
      *executor = issue(Executor::kName, planned);
    } catch (Failure& failure) {
      failure.message += describe(arguments);
      throw;
    }
  });
}

Status launch_operator(const char* name, void* workspace, uint64_t workspace_bytes, void* executor,
                       void* stream) {
  return entry(text("%s:launch", name).c_str(), kOperatorNoKernel, [&] {
    const auto planned = look_up<Executor>(executor, kOperatorInvalid);
    retire(executor);
    if (std::strcmp(planned->name, name) != 0)
      fail(kOperatorInvalid, "the executor was made by %s", planned->name);
    for (const void* handle : planned->arguments.handles)
      if (!find_object(handle)) fail(kOperatorInvalid, "a descriptor was destroyed between phases");
    const int64_t needed = planned->workspace_bytes;
    if (needed > 0 && (workspace == nullptr || workspace_bytes < static_cast<uint64_t>(needed)))
      fail(kOperatorInvalid, "the workspace must have %" PRId64 " bytes", needed);

    const auto task = [planned, workspace] { execute(*planned, address_of(workspace)); };
    if (planned->work.group) {
      planned->work.group->enqueue(Stream::current(stream), name, task);
    } else {
      Stream::current(stream)->enqueue({name, task});
    }
  });
}

}  // namespace stand_in
