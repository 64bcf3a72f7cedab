#include "backend/ascend/stream.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "backend/ascend/libraries.h"
#include "base/numbers.h"
#include "base/text.h"

namespace sluice::ascend {
namespace {

// How long the stream is waited for before looking whether the other ranks still live.
constexpr int kPatienceMilliseconds = 5000;
constexpr size_t kSmallestBlock = 1 << 20;

}  // namespace

int visible_devices() {
  // Never finalised: the program may use CANN too.
  static const acl::Error started = runtime().aclInit(nullptr);
  if (started != acl::kAlreadyInitialized) check(started, "starting CANN");
  uint32_t count = 0;
  check(runtime().aclrtGetDeviceCount(&count), "counting the NPUs");
  return static_cast<int>(count);
}

// The variable is HCCL's, which also takes fractions, and 0 for no limit.
std::chrono::seconds exec_timeout() {
  constexpr double kDay = 24 * 3600;
  const char* text = std::getenv("HCCL_EXEC_TIMEOUT");
  const double seconds = text != nullptr && *text != 0 ? std::atof(text) : 60;
  return std::chrono::seconds(std::lround(seconds > 0 ? std::clamp(seconds, 1.0, kDay) : kDay));
}

NpuStream::NpuStream(int device, Transport* peers) : device_(device), peers_(peers) {
  check(runtime().aclrtSetDevice(device), concat("opening NPU ", device).c_str());
  try {
    check(runtime().aclrtGetCurrentContext(&context_), "aclrtGetCurrentContext");
    check(runtime().aclrtCreateStream(&stream_), "aclrtCreateStream");
  } catch (...) {
    runtime().aclrtResetDevice(device);
    throw;
  }
  int64_t cores = 0;
  if (runtime().aclrtGetDeviceInfo(device, acl::DeviceAttribute::kCubeCores, &cores) ==
      acl::kSuccess)
    cube_cores_ = static_cast<int>(cores);
}

NpuStream::~NpuStream() {
  if (!finish()) return;
  runtime().aclrtDestroyStream(stream_);
  runtime().aclrtResetDevice(device_);
}

void NpuStream::make_current() const {
  check(runtime().aclrtSetCurrentContext(context_), "aclrtSetCurrentContext");
}

acl::Stream NpuStream::queue() {
  busy_ = true;
  return stream_;
}

void NpuStream::synchronize(const char* work) {
  const auto start = std::chrono::steady_clock::now();
  while (busy_) {
    const acl::Error status =
        runtime().aclrtSynchronizeStreamWithTimeout(stream_, kPatienceMilliseconds);
    busy_ = status == acl::kStreamTimedOut;
    if (!busy_) {
      check(status, work);
    } else if (wait_limit_ && std::chrono::steady_clock::now() - start > *wait_limit_) {
      stuck_ = true;
      throw StuckError(concat("a trial on the NPU did not end in ", wait_limit_->count(),
                              " s; use --no-custom-kernels, and report this"));
    } else if (peers_ != nullptr) {
      try {
        peers_->check();
      } catch (...) {
        abort();
        throw;
      }
    }
  }
}

bool NpuStream::finish() noexcept {
  if (stuck_) return false;
  runtime().aclrtSetCurrentContext(context_);
  if (busy_ && !ends_within(6 * kPatienceMilliseconds)) abort();
  busy_ = false;
  return !stuck_;
}

bool NpuStream::ends_within(int milliseconds) const {
  return runtime().aclrtSynchronizeStreamWithTimeout(stream_, milliseconds) != acl::kStreamTimedOut;
}

void NpuStream::abort() {
  stuck_ =
      runtime().aclrtStreamAbort(stream_) != acl::kSuccess || !ends_within(kPatienceMilliseconds);
  busy_ = false;
}

std::shared_ptr<std::byte> NpuStream::allocate(size_t bytes, Place place) {
  void* memory = nullptr;
  const bool on_device = place == Place::kDevice;
  const acl::Error status =
      on_device ? runtime().aclrtMalloc(&memory, bytes, acl::MallocPolicy::kHugeFirst)
                : runtime().aclrtMallocHost(&memory, bytes);
  if (status != acl::kSuccess) {
    throw_cann_error(status, concat("taking ", format_bytes(static_cast<int64_t>(bytes)), " of ",
                                    on_device ? "NPU" : "pinned host", " memory"));
  }
  const auto release = on_device ? runtime().aclrtFree : runtime().aclrtFreeHost;
  return {static_cast<std::byte*>(memory), [this, release](std::byte* unused) {
            if (finish()) release(unused);
          }};
}

std::byte* Arena::take(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), kArenaAlignment);
  while (top_.block < blocks_.size() && top_.used + bytes > blocks_[top_.block].bytes) {
    ++top_.block;
    top_.used = 0;
  }
  if (top_.block == blocks_.size()) add_block(bytes);
  std::byte* memory = blocks_[top_.block].memory.get() + top_.used;
  top_.used += bytes;
  top_.taken += bytes;
  max_taken_ = std::max(max_taken_, top_.taken);
  return memory;
}

bool Arena::reset() {
  top_ = {};
  if (blocks_.size() <= 1) return false;
  blocks_.clear();
  // With room to spare, as a prompt's needs grow with every step.
  add_block(max_taken_ + max_taken_ / 4);
  return true;
}

void Arena::add_block(size_t bytes) {
  bytes = std::max(bytes, kSmallestBlock);
  blocks_.push_back({stream_.allocate(bytes, place_), bytes});
}

}  // namespace sluice::ascend
