#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The stand-in as a caller sees it: C functions found by name, and CANN's numbers.
namespace cann_test {

using Dims = std::vector<int64_t>;
using Handle = void*;

enum Type : int { kF32 = 0, kInt8 = 2, kInt32 = 3, kInt64 = 9, kBf16 = 27, kFp8 = 36 };
constexpr int kToDevice = 1;
constexpr int kToHost = 2;
constexpr int kInvalid = 161002;
constexpr int kFault = 507015;
constexpr int kTiling = 561002;

void* find_function(const std::string& name);

// The arguments must have exactly the function's types.
template <typename Result = int, typename... Arguments>
Result call(const std::string& name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(find_function(name))(arguments...);
}

std::string recent_error();

// A device with a stream, set on this thread. It frees what it made.
class Device {
 public:
  explicit Device(int id = 0);
  ~Device();

  char* allocate(size_t bytes);
  Handle view(void* memory, Type type, const Dims& dims, const Dims& tiles = {});
  // F32, BF16 or INT32 values, repeated to fill the shape. Other types, or no values, are not set.
  Handle tensor(Type type, const Dims& dims, const std::vector<float>& values = {},
                const Dims& tiles = {});
  // Takes the tensor over.
  Handle list(Handle tensor);
  // Does not wait for the stream.
  std::vector<float> read(Handle tensor);
  int synchronize(int milliseconds = -1);

  // Both phases of an operator.
  template <typename... Arguments>
  int run(const std::string& name, Arguments... arguments) {
    uint64_t bytes = 0;
    Handle executor = nullptr;
    const int status = call(name + "GetWorkspaceSize", arguments..., &bytes, &executor);
    return status != 0 ? status : call(name, allocate(bytes + 1), bytes, executor, stream);
  }

  Handle stream = nullptr;

 private:
  struct Made {
    Handle tensor;
    void* memory;
    Type type;
    int64_t count;
  };

  int id_;
  std::vector<void*> memory_;
  std::vector<Made> tensors_;
  std::vector<Handle> lists_;
};

}  // namespace cann_test
