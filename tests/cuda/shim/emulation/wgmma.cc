#include "emulation/wgmma.h"

#include <cstring>
#include <vector>

#include "backend/cuda/kernels/wgmma.cuh"
#include "emulation/async_copies.h"
#include "emulation/block.h"
#include "emulation/collectives.h"
#include "emulation/tensor_core.h"

namespace sluice::emulation {
namespace {

constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kMaxColumns = 256;

struct Queue {
  bool fenced = false;
  std::vector<Wgmma> issued;
  std::vector<size_t> group_sizes;  // oldest first
  size_t uncommitted = 0;
};

thread_local std::vector<Queue> queues;

// Rows of a matrix that has K along them. Eight rows lie a swizzle's width apart, and the stride
// offset separates one eight from the next.
void read_rows(uint64_t descriptor, int first_row, std::span<OperandRow> rows) {
  const auto bytes_field = [&](int first_bit) -> uint32_t {
    return (descriptor >> first_bit & 0x3FFF) << 4;
  };
  const uint32_t start = bytes_field(0);
  const uint32_t stride_offset = bytes_field(32);
  constexpr uint64_t kOffsetFields = 0x3FFF'3FFF'3FFF;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  if ((descriptor & ~kOffsetFields) != kSwizzle128)
    fault("only descriptors with the 128-byte swizzle and no base offset are emulated");
  if (start % 1024 > 128 - sizeof(OperandRow) || stride_offset % 1024 != 0)
    fault("a wgmma operand does not start in the first row of a swizzle pattern");

  const std::span<char> shared = dynamic_shared_memory();
  for (size_t i = 0; i < rows.size(); ++i) {
    const uint32_t row = first_row + i;
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t address = start + row / 8 * stride_offset + row % 8 * 128 + half * 16;
      // Address bits 7 to 9 flip bits 4 to 6.
      const uint32_t offset = (address ^ (address >> 3 & 0x70)) - kDynamicSharedAddress;
      if (size_t{offset} + 16 > shared.size()) fault("wgmma reaches outside shared memory");
      require_proxy_fence(offset);
      std::memcpy(&rows[i][4 * half], &shared[offset], 16);
    }
  }
}

struct WaitOperands {
  const Queue* queue;
  size_t count;  // of the oldest instructions, which must finish
};

const WaitOperands& wait_of(void* operands) { return *static_cast<const WaitOperands*>(operands); }

// Warp w of the warpgroup owns rows 16w to 16w + 15.
void execute_wgmma(const LaneOperands& lanes, size_t index) {
  const Wgmma& first = wait_of(lanes[0]).queue->issued[index];
  WarpRows a;
  std::array<void*, kWarpSize> sums;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Wgmma& own = wait_of(lanes[lane]).queue->issued[index];
    if (own.a_descriptor != first.a_descriptor || own.b_descriptor != first.b_descriptor ||
        own.columns != first.columns)
      fault("the lanes of a warp disagree on the operands of a wgmma");
    place_a_fragment(lane, own.a_fragment.data(), a);
    sums[lane] = own.sums;
  }
  const int warp = running_thread() % kWarpgroupSize / kWarpSize;
  if (first.a_descriptor) read_rows(*first.a_descriptor, 16 * warp, a);
  std::array<OperandRow, kMaxColumns> b;
  read_rows(first.b_descriptor, 0, std::span(b).first(first.columns));
  multiply_add(first.type, a, b.data(), first.columns, sums);
}

void execute_wait(const LaneOperands& lanes) {
  const size_t count = wait_of(lanes[0]).count;
  for (void* operands : lanes) {
    if (wait_of(operands).count != count) fault("the lanes of a warp issued different wgmmas");
  }
  for (size_t index = 0; index < count; ++index) execute_wgmma(lanes, index);
}

}  // namespace

void issue_wgmma(const Wgmma& wgmma) {
  require_hopper("wgmma");
  if ((running_thread() | (kWarpgroupSize - 1)) >= block_threads())
    fault("wgmma needs a whole warpgroup");
  Queue& queue = queues[running_thread()];
  if (!queue.fenced) fault("no wgmma.fence comes before the first wgmma");
  queue.issued.push_back(wgmma);
  ++queue.uncommitted;
}

void finish_wgmma_groups(int left_pending) {
  static constexpr WarpInstruction kWait = {"wgmma.wait_group", true, execute_wait};
  require_hopper(kWait.name);
  Queue& queue = queues[running_thread()];
  WaitOperands operands = {&queue, 0};
  while (std::ssize(queue.group_sizes) > left_pending) {
    operands.count += queue.group_sizes.front();
    queue.group_sizes.erase(queue.group_sizes.begin());
  }
  execute_together(kWait, ~0U, &operands);
  queue.issued.erase(queue.issued.begin(), queue.issued.begin() + operands.count);
}

void reset_wgmma() { queues.assign(block_threads(), {}); }

void require_wgmma_finished() {
  if (!queues[running_thread()].issued.empty()) fault("it returns while a wgmma is in flight");
}

}  // namespace sluice::emulation

namespace sluice::cuda::ptx {

void wgmma_fence() { emulation::queues[emulation::running_thread()].fenced = true; }

void wgmma_commit() {
  emulation::require_hopper("wgmma.commit_group");
  emulation::Queue& queue = emulation::queues[emulation::running_thread()];
  queue.group_sizes.push_back(queue.uncommitted);
  queue.uncommitted = 0;
}

}  // namespace sluice::cuda::ptx
