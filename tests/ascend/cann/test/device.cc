#include "test/device.h"

#include <dlfcn.h>

#include <bit>
#include <stdexcept>

namespace cann_test {
namespace {

int64_t count_of(const Dims& dims) {
  int64_t count = 1;
  for (const int64_t size : dims) count *= size;
  return count;
}

void* find_in(const std::string& library, const std::string& name) {
  void* opened = dlopen((STAND_IN_ROOT + library).c_str(), RTLD_NOW);
  if (opened == nullptr) throw std::runtime_error(dlerror());
  return dlsym(opened, name.c_str());
}

}  // namespace

void* find_function(const std::string& name) {
  for (const std::string library : {"acl_rt", "nnopbase", "opapi", "hccl"})
    if (void* function = find_in("/toolkit/lib64/lib" + library + ".so", name)) return function;
  throw std::runtime_error("no library has " + name);
}

std::string recent_error() {
  const char* message = call<const char*>("aclGetRecentErrMsg");
  return message != nullptr ? message : "";
}

Device::Device(int id) : id_(id) {
  call("aclInit", nullptr);
  if (call("aclrtSetDevice", id) != 0) throw std::runtime_error(recent_error());
  call("aclrtCreateStream", &stream);
}

Device::~Device() {
  call("aclrtDestroyStream", stream);
  for (const Made& made : tensors_) call("aclDestroyTensor", made.tensor);
  for (Handle list : lists_) call("aclDestroyTensorList", list);
  for (void* memory : memory_) call("aclrtFree", memory);
  call("aclrtResetDevice", id_);
}

char* Device::allocate(size_t bytes) {
  call("aclrtMalloc", &memory_.emplace_back(), bytes, 0);
  return static_cast<char*>(memory_.back());
}

Handle Device::view(void* memory, Type type, const Dims& dims, const Dims& tiles) {
  const Dims& storage = tiles.empty() ? dims : tiles;
  Handle tensor =
      call<Handle>("aclCreateTensor", dims.data(), dims.size(), type, nullptr, int64_t{0},
                   tiles.empty() ? 2 : 29, storage.data(), storage.size(), memory);
  tensors_.push_back({tensor, memory, type, count_of(dims)});
  return tensor;
}

Handle Device::tensor(Type type, const Dims& dims, const std::vector<float>& values,
                      const Dims& tiles) {
  const int64_t count = count_of(dims);
  char* memory = allocate(8 * count + 1);
  std::string bytes;
  for (int64_t i = 0; i < count && !values.empty(); ++i) {
    const float value = values[i % values.size()];
    const int32_t word =
        type == kInt32 ? static_cast<int32_t>(value) : std::bit_cast<int32_t>(value);
    const int skipped = type == kBf16 ? 2 : 0;
    bytes.append(reinterpret_cast<const char*>(&word) + skipped, 4 - skipped);
  }
  call("aclrtMemcpy", memory, bytes.size(), bytes.data(), bytes.size(), kToDevice);
  return view(memory, type, dims, tiles);
}

Handle Device::list(Handle tensor) {
  std::erase_if(tensors_, [&](const Made& made) { return made.tensor == tensor; });
  return lists_.emplace_back(call<Handle>("aclCreateTensorList", &tensor, uint64_t{1}));
}

std::vector<float> Device::read(Handle tensor) {
  std::vector<float> values;
  for (const Made& made : tensors_) {
    if (made.tensor != tensor) continue;
    const size_t size = made.type == kBf16 ? 2 : 4;
    std::string bytes(made.count * size, 0);
    call("aclrtMemcpy", bytes.data(), bytes.size(), made.memory, bytes.size(), kToHost);
    values.resize(made.count);
    for (int64_t i = 0; i < made.count; ++i)
      bytes.copy(reinterpret_cast<char*>(&values[i]) + 4 - size, size, i * size);
  }
  return values;
}

int Device::synchronize(int milliseconds) {
  return call("aclrtSynchronizeStreamWithTimeout", stream, milliseconds);
}

}  // namespace cann_test
