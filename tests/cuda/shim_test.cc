// The emulation must compute what a device would, and catch the faults that it is there to catch.

#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <memory>
#include <numeric>
#include <span>
#include <thread>

#include "backend/cuda/kernels/wgmma.cuh"
#include "base/numbers.h"
#include "emulation/device.h"
#include "emulation/overlap.h"

namespace sluice::cuda {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr unsigned kAllLanes = ~0U;
constexpr const char* kSuccess = "no error";

class Shim : public testing::Test {
 protected:
  Shim() { emulation::emulate(emulation::kHopper); }

  // The emulated device's memory is the host's, so a test can reach into it.
  template <typename T>
  std::span<T> allocate(size_t count, cudaError_t (*take)(void**, size_t) = cudaMalloc,
                        cudaError_t (*give_back)(void*) = cudaFree) {
    void* pointer = nullptr;
    EXPECT_EQ(take(&pointer, count * sizeof(T)), cudaSuccess);
    allocations_.emplace_back(pointer, give_back);
    return {static_cast<T*>(pointer), count};
  }

 private:
  std::vector<std::shared_ptr<void>> allocations_;
};

using Body = std::function<void(int thread)>;

__global__ void call(const Body* body) { (*body)(static_cast<int>(threadIdx.x)); }

// Returns the launch's error message.
std::string run(cudaLaunchConfig_t config, const Body& body) {
  return cudaGetErrorString(cudaLaunchKernelEx(&config, call, &body));
}

cudaLaunchConfig_t block_of(int threads, size_t shared_bytes = 32 << 10) {
  return {1, static_cast<unsigned>(threads), shared_bytes, nullptr, nullptr, 0};
}

TEST_F(Shim, WarpsExchangeValues) {
  const auto body = [](int thread) {
    const int lane = thread % 32;
    EXPECT_EQ(__shfl_sync(kAllLanes, int64_t{thread} << 40, 5), int64_t{thread - lane + 5} << 40);
    EXPECT_EQ(__shfl_xor_sync(kAllLanes, thread, 6), thread ^ 6);
    EXPECT_EQ(__shfl_up_sync(kAllLanes, lane, 3), lane < 3 ? lane : lane - 3);
    EXPECT_EQ(__ballot_sync(kAllLanes, lane % 4 == 0), 0x11111111U);
    EXPECT_EQ(__reduce_min_sync(kAllLanes, lane - 7), -7);
    EXPECT_EQ(__reduce_add_sync(lane < 4 ? 0xFU : ~0xFU, lane), lane < 4 ? 6 : 490);
  };
  EXPECT_EQ(run(block_of(1024), body), kSuccess);
}

TEST_F(Shim, BarriersCountOnlyLiveThreads) {
  std::vector<int> seen(40);
  const auto body = [&](int thread) {
    __shared__ int values[40];
    if (thread >= 40) return;
    values[thread] = thread;
    EXPECT_EQ(__syncthreads_count(thread >= 7), 33);
    seen[thread] = thread + values[39 - thread];
    EXPECT_FALSE(__syncthreads_or(0));
  };
  EXPECT_EQ(run(block_of(96), body), kSuccess);
  EXPECT_THAT(seen, Each(39));
}

TEST_F(Shim, CopiesLandOnlyAtTheirWait) {
  const std::span source = allocate<int>(8);
  std::iota(source.begin(), source.end(), 10);
  const auto body = [&](int) {
    __shared__ uint64_t barrier;
    int* shared = reinterpret_cast<int*>(ptx::dynamic_shared());
    ptx::barrier_init(&barrier, 2);
    ptx::barrier_wait(&barrier, 1);
    for (int phase = 0; phase < 3; ++phase) {
      ptx::copy_async(shared, source.data());
      ptx::barrier_arrive_after_copies(&barrier);
      ptx::barrier_arrive_expecting(&barrier, 16);
      ptx::copy_bulk(shared + 4, &source[4], 16, &barrier);
      EXPECT_THAT(std::vector(shared, shared + 8), Each(-1));
      ptx::barrier_wait(&barrier, phase % 2);
      EXPECT_TRUE(std::equal(source.begin(), source.end(), shared));
    }
  };
  EXPECT_EQ(run(block_of(1), body), kSuccess);
}

// Rows 0 to 63 of a tile are A, and the next 16 are B. Each is 128 bytes, with the swizzle.
int tile_value(int row, int k) { return static_cast<int>(mix_bits(row * 128 + k) % 15) - 7; }

char* tile_address(int row, int byte) {
  return ptx::dynamic_shared() + row * 128 + (byte ^ (row % 8 * 16));
}

uint64_t descriptor(int row, int byte) {
  const uint64_t start = ptx::shared_address(ptx::dynamic_shared()) + row * 128 + byte;
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | start / 16;
}

template <typename Sum>
void multiply_tile_both_ways(int thread) {
  constexpr int kDepth = std::is_integral_v<Sum> ? 128 : 64;
  for (int k = 0; k < kDepth; ++k) {
    if (std::is_integral_v<Sum>) {
      *tile_address(thread, k) = static_cast<char>(tile_value(thread, k));
    } else {
      *reinterpret_cast<uint16_t*>(tile_address(thread, 2 * k)) =
          float_to_bf16(static_cast<float>(tile_value(thread, k)));
    }
  }
  __syncthreads();

  const int lane = thread % 32;
  const int first_row = thread / 32 * 16;
  Sum by_mma[8] = {};
  Sum by_wgmma[8] = {};
  ptx::wgmma_fence();
  for (int byte = 0; byte < 128; byte += 32) {
    uint32_t a[4];
    uint32_t b[4];
    ptx::load_matrices(a, tile_address(first_row + lane % 16, byte + lane / 16 * 16));
    ptx::load_matrices(b, tile_address(64 + lane % 16, byte + lane / 16 * 16));
    ptx::mma(by_mma, a, b[0], b[2]);
    ptx::mma(by_mma + 4, a, b[1], b[3]);
    if constexpr (std::is_integral_v<Sum>) {
      ptx::wgmma(by_wgmma, descriptor(0, byte), descriptor(64, byte));
    } else {
      ptx::wgmma(by_wgmma, a, descriptor(64, byte));
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
  EXPECT_THAT(by_wgmma, Each(0));
  ptx::wgmma_wait<0>();

  for (int i = 0; i < 8; ++i) {
    const int row = first_row + lane / 4 + i % 4 / 2 * 8;
    const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    int expected = 0;
    for (int k = 0; k < kDepth; ++k) expected += tile_value(row, k) * tile_value(64 + column, k);
    EXPECT_EQ(by_mma[i], expected);
    EXPECT_EQ(by_wgmma[i], expected);
  }
}

TEST_F(Shim, TensorCoresMultiply) {
  EXPECT_EQ(run(block_of(128), multiply_tile_both_ways<float>), kSuccess);
  EXPECT_EQ(run(block_of(128), multiply_tile_both_ways<int32_t>), kSuccess);
}

TEST_F(Shim, ReportsFaultyKernels) {
  const char* global = allocate<char>(32).data();
  const auto copy = [&](int to, int from) {
    return run(block_of(1, 32),
               [&](int) { ptx::copy_async(ptx::dynamic_shared() + to, global + from); });
  };
  EXPECT_EQ(copy(16, 16), kSuccess);
  EXPECT_THAT(copy(8, 0), HasSubstr("not aligned"));
  EXPECT_THAT(copy(32, 0), HasSubstr("outside shared memory"));
  EXPECT_THAT(copy(0, 32), HasSubstr("outside every allocation"));

  const auto split = [](int thread) { thread < 16 ? __syncthreads() : __syncwarp(); };
  EXPECT_THAT(run(block_of(64), split), HasSubstr("deadlock"));
  const auto diverge = [](int lane) { lane < 5 ? __syncwarp() : void(__any_sync(kAllLanes, 1)); };
  EXPECT_THAT(run(block_of(32), diverge), HasSubstr("diverged"));
  EXPECT_THAT(run(block_of(1, 49 << 10), [](int) {}), HasSubstr("bytes of shared memory"));

  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization, {1}};
  const cudaLaunchConfig_t overlapping = {1, 1, 0, nullptr, &early, 1};
  EXPECT_THAT(run(overlapping, [](int) {}), HasSubstr("never waits"));
  EXPECT_EQ(run(overlapping, [](int) { ptx::await_prior_kernels(); }), kSuccess);

  emulation::emulate(emulation::kAmpere);
  EXPECT_THAT(run(block_of(128), multiply_tile_both_ways<float>), HasSubstr("needs Hopper"));
}

TEST_F(Shim, ReportsWhatAKernelTouchesTooEarly) {
  volatile int* weights = allocate<int>(1).data();
  volatile int* result = allocate<int>(1).data();
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization, {1}};
  const auto before_the_wait = [&](const Body& body) {
    return run({2, 2, 0, nullptr, &early, 1}, [&](int thread) {
      body(thread);
      ptx::await_prior_kernels();
    });
  };
  const emulation::OverlapCheck overlap;
  EXPECT_EQ(run(block_of(1), [&](int) { *result = 7; }), kSuccess);
  EXPECT_EQ(before_the_wait([&](int) { EXPECT_EQ(*weights + 1, 0); }), kSuccess);
  int seen = 0;
  const Body read = [&](int) { seen = *result; };
  EXPECT_THAT(before_the_wait(read), HasSubstr("what an earlier kernel writes"));
  EXPECT_THAT(before_the_wait([&](int) { *weights = 1; }), HasSubstr("writes before it waits"));
  cudaStreamSynchronize(nullptr);
  EXPECT_EQ(before_the_wait(read), kSuccess);
  EXPECT_EQ(seen, 7);
}

TEST_F(Shim, ReportsAMissingProxyFence) {
  const char* global = allocate<char>(16).data();
  for (const bool fences : {false, true}) {
    const auto body = [&](int thread) {
      if (thread == 0) ptx::copy_async(tile_address(64, 0), global);
      ptx::wait_for_copies();
      if (fences) ptx::fence_async_proxy();
      __syncthreads();
      float sums[8] = {};
      ptx::wgmma_fence();
      ptx::wgmma(sums, descriptor(0, 0), descriptor(64, 0));
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
    };
    EXPECT_THAT(run(block_of(128), body), HasSubstr(fences ? kSuccess : "no proxy fence"));
  }
}

TEST_F(Shim, GraphsRunOnlyWhenLaunched) {
  cudaLaunchConfig_t config = block_of(3);
  ASSERT_EQ(cudaStreamCreateWithFlags(&config.stream, cudaStreamNonBlocking), cudaSuccess);
  int count = 0;
  const Body increment = [&](int) { atomicAdd(&count, 1); };
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(config.stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
  EXPECT_EQ(run(config, increment), kSuccess);
  EXPECT_EQ(cudaStreamSynchronize(config.stream), cudaErrorStreamCaptureUnsupported);
  ASSERT_EQ(cudaStreamEndCapture(config.stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);
  cudaGraphDestroy(graph);
  EXPECT_EQ(count, 0);
  for (int replay = 0; replay < 2; ++replay)
    EXPECT_EQ(cudaGraphLaunch(executable, config.stream), cudaSuccess);
  EXPECT_EQ(count, 6);
  cudaGraphExecDestroy(executable);
  cudaStreamDestroy(config.stream);
}

TEST_F(Shim, PinnedMemoryBelongsToItsCopyUntilTheWait) {
  int* device = allocate<int>(1).data();
  int* pinned = allocate<int>(1, cudaMallocHost, cudaFreeHost).data();
  *pinned = 5;
  cudaMemcpyAsync(device, pinned, sizeof(int), cudaMemcpyHostToDevice, nullptr);
  *pinned = 6;
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaErrorInvalidValue);

  cudaMemcpyAsync(pinned, device, sizeof(int), cudaMemcpyDeviceToHost, nullptr);
  EXPECT_EQ(*pinned, -1);
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
  EXPECT_EQ(*pinned, 5);
}

TEST_F(Shim, KernelsOfTwoHostThreadsSignalEachOther) {
  const std::span flags = allocate<uint32_t>(2);
  const auto run_rank = [&](int rank) {
    // The thread that polls runs first, and must let the one that signals run too.
    const auto body = [&](int thread) {
      if (thread == 1) ptx::store_release(&flags[1 - rank], 1);
      while (ptx::load_acquire(&flags[rank]) != 1) continue;
    };
    EXPECT_EQ(run(block_of(2), body), kSuccess);
  };
  const std::jthread other(run_rank, 1);
  run_rank(0);
}

}  // namespace
}  // namespace sluice::cuda
