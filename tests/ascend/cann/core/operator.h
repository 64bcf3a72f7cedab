#pragma once

#include <utility>

#include "core/machine.h"
#include "core/tensor.h"

// An operator is one function. Its parameters are those of aclnnXGetWorkspaceSize, in order, with
// types that say what each descriptor is for. It checks what CANN checks on the host, and returns
// the work to queue. CANN_OPERATOR exports both phases.
namespace stand_in {

class Group;

enum Role : unsigned {
  kRead = 0,
  kWritten = 1,
  kOptional = 2,
  kMayBeNz = 4,
  kMayBeAnInput = 8,  // element by element, so it may be the very same view as an input
};

template <unsigned kRole>
struct Operand : Tensor {};
using In = const Operand<kRead>&;
using MaybeIn = const Operand<kOptional>&;
using Weight = const Operand<kMayBeNz>&;
using Out = const Operand<kWritten>&;  // also what is updated in place
using MaybeOut = const Operand<kWritten | kOptional>&;
using ElementOut = const Operand<kWritten | kMayBeAnInput>&;

template <unsigned kRole>
struct Operands : std::vector<Tensor> {};
using InList = const Operands<kRead>&;
using MaybeInList = const Operands<kOptional>&;  // empty if null
using WeightList = const Operands<kMayBeNz>&;
using OutList = const Operands<kWritten>&;

using IntArray = const Ints&;            // empty if null
using Scalar = const ScalarDescriptor&;  // not `present` if null
// An optional descriptor whose feature is not modelled, and which must be null.
struct Null {};

struct Work {
  template <typename Run>
  Work(Run task, int64_t scratch = 0) : run(std::move(task)), scratch_bytes(scratch) {}

  template <typename Run>
  Work(std::shared_ptr<Group> among, Run task, int64_t scratch = 0)
      : run(std::move(task)), scratch_bytes(scratch), group(std::move(among)) {}

  std::function<void()> run;
  int64_t scratch_bytes;         // beyond what every operator asks for
  std::shared_ptr<Group> group;  // if it exchanges with other ranks
};

// The descriptors of one call, which must stay live until its second phase.
class Arguments {
 public:
  struct Use {
    int position;
    unsigned role;
    Tensor tensor;
  };

  Tensor tensor(int position, unsigned role, const void* handle);
  std::vector<Tensor> list(int position, unsigned role, const void* handle);
  Ints array(const void* handle);
  ScalarDescriptor scalar(const void* handle);
  Null null(int position, const void* handle);

  std::vector<const void*> handles;
  std::vector<Use> uses;
};

Status plan_operator(const char* name, const std::function<Work(Arguments&)>& plan,
                     uint64_t* workspace_bytes, void** executor);
Status launch_operator(const char* name, void* workspace, uint64_t workspace_bytes, void* executor,
                       void* stream);

// How a parameter of type T arrives through the C interface.
template <typename T>
struct Abi {
  using Type = T;
  static T read(Arguments&, int, T value) { return value; }
};

struct ByHandle {
  using Type = const void*;
};

template <unsigned kRole>
struct Abi<const Operand<kRole>&> : ByHandle {
  static Operand<kRole> read(Arguments& all, int position, Type handle) {
    return {all.tensor(position, kRole, handle)};
  }
};

template <unsigned kRole>
struct Abi<const Operands<kRole>&> : ByHandle {
  static Operands<kRole> read(Arguments& all, int position, Type handle) {
    return {all.list(position, kRole, handle)};
  }
};

template <>
struct Abi<IntArray> : ByHandle {
  static Ints read(Arguments& all, int, Type handle) { return all.array(handle); }
};

template <>
struct Abi<Scalar> : ByHandle {
  static auto read(Arguments& all, int, Type handle) { return all.scalar(handle); }
};

template <>
struct Abi<Null> : ByHandle {
  static Null read(Arguments& all, int position, Type handle) { return all.null(position, handle); }
};

using AnyFunction = void (*)();

template <const char* kName, auto kFunction>
struct FirstPhase;

template <const char* kName, typename... Parameters, Work (*kFunction)(Parameters...)>
struct FirstPhase<kName, kFunction> {
  static Status call(typename Abi<Parameters>::Type... values, uint64_t* workspace_bytes,
                     void** executor) {
    const auto plan = [&](Arguments& all) {
      return apply(all, std::make_integer_sequence<int, sizeof...(Parameters)>(), values...);
    };
    return plan_operator(kName, plan, workspace_bytes, executor);
  }

  template <int... kIndex>
  static Work apply(Arguments& all, std::integer_sequence<int, kIndex...>,
                    typename Abi<Parameters>::Type... values) {
    return kFunction(Abi<Parameters>::read(all, kIndex + 1, values)...);
  }
};

}  // namespace stand_in

// An indirect function gives the instance of FirstPhase a C name without repeating its parameters.
#define CANN_OPERATOR(name, function)                                                   \
  constexpr char name##Label[] = #name;                                                 \
  extern "C" AnyFunction name##Resolver() {                                             \
    return reinterpret_cast<AnyFunction>(&FirstPhase<name##Label, function>::call);     \
  }                                                                                     \
  CANN_API [[gnu::ifunc(#name "Resolver")]] void name##GetWorkspaceSize();              \
  CANN_API Status name(void* workspace, uint64_t bytes, void* executor, void* stream) { \
    return launch_operator(name##Label, workspace, bytes, executor, stream);            \
  }                                                                                     \
  static_assert(true)

// What CANN refuses as null, what it refuses in its other parameter checks, what it refuses while
// tiling, and what it does not check but documents or relies on, which here faults when the work
// runs.
#define REQUIRE_GIVEN(...) STAND_IN_EXPECT(kOperatorNull, "expected", __VA_ARGS__)
#define REQUIRE(...) STAND_IN_EXPECT(kOperatorInvalid, "expected", __VA_ARGS__)
#define REQUIRE_TILING(...) STAND_IN_EXPECT(kOperatorTiling, "expected", __VA_ARGS__)
#define RELY_ON(...) STAND_IN_EXPECT(kKernelFault, "the kernel relies on", __VA_ARGS__)
// CANN allows more than this, but the stand-in cannot compute it.
#define MODELLED(...) STAND_IN_EXPECT(kOperatorNoKernel, "not modelled unless", __VA_ARGS__)
