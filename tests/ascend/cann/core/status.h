#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace stand_in {

// CANN's own numbers.
enum Status : int32_t {
  kSuccess = 0,
  kHcclParameter = 1,
  kHcclNullPointer = 2,
  kHcclInternal = 4,
  kHcclTimeout = 9,
  kAclInvalidParameter = 100000,
  kAclUninitialised = 100001,
  kAclInitialisedTwice = 100002,
  kRuntimeInvalidParameter = 107000,
  kRuntimeInvalidDevice = 107001,
  kRuntimeNoContext = 107002,
  kRuntimeForeignStream = 107003,
  kRuntimeCaptured = 107027,
  kOperatorNull = 161001,
  kOperatorInvalid = 161002,
  kRuntimeUnsupported = 207000,
  kRuntimeOutOfMemory = 207001,
  kRuntimeNoDevice = 207004,
  kOperatorRuntime = 361001,
  kKernelTimeout = 507014,
  kKernelFault = 507015,
  kStreamTimeout = 507046,
  kOperatorTiling = 561002,
  kOperatorNoKernel = 561003,
};

struct Failure {
  Status status;
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void fail(Status status, const char* format, ...);

// The body of a C function. A Failure becomes its status, and this thread's recent error.
// `injected` is the status if CANN_STAND_IN_FAIL names the function.
Status entry(const char* function, Status injected, const std::function<void()>& body);

// This thread's last error, once; then null.
const char* take_recent_error();

// Appends a line to the file CANN_STAND_IN_LOG, if that is set.
void log_event(const std::string& event, int64_t amount = 1);

}  // namespace stand_in

#define CANN_API extern "C" [[gnu::visibility("default")]]

#define STAND_IN_EXPECT(status, what, ...) \
  ((__VA_ARGS__) ? void() : ::stand_in::fail(::stand_in::status, what " %s", #__VA_ARGS__))
