// The engine core allocates nothing. This program counts every allocation, on every thread.

#include <atomic>
#include <cstdlib>
#include <new>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/memory.h"
#include "support/kernel_sets.h"
#include "support/tiny_model.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

// The linker's names for a function that it wraps.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void* __real_aligned_alloc(size_t alignment, size_t bytes);
extern "C" void* __wrap_aligned_alloc(size_t alignment, size_t bytes) {
  ++allocations;
  return __real_aligned_alloc(alignment, bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace sluice {
namespace {

TEST(AllocationCount, SeesContainersAndBlocks) {
  const int64_t before = allocations;
  const std::vector<int> container(1);
  const cpu::Block block(1);
  EXPECT_EQ(allocations - before, 2);
}

using StepAllocations = test::KernelSetTest;
SLUICE_ON_EACH_KERNEL_SET(StepAllocations);

TEST_P(StepAllocations, AreNoneFromTheFirstStepToTheLast) {
  for (const char* quantize : {"none", "w8a8", "w4a8"}) {
    EngineOptions options = test::TinyModel::options();
    options.quantize = quantize;
    if (options.quantize != "none") options.num_speculative_tokens = 2;
    Plan plan = make_plan(random_checkpoint(test::tiny_config()), cpu::find_device(), options);
    plan.threads = 3;
    plan.limits.max_sequences = 4;
    plan.limits.state_slots = 6;
    plan.limits.draft_slots = 2;
    plan.speculation.adapts = false;
    plan.limits.kv_pages = 6;  // too few, so sequences wait and are preempted
    test::TinyModel model(plan, kernels());
    for (const int length : {1, 60, 250, 5, 120, 63, 120, 60}) {
      Request request = test::sampled_request(test::random_tokens(length), 12);
      request.params.top_k = length % 2 * 20;
      request.params.top_p = 0.9F;
      request.params.presence_penalty = 0.5F;
      request.params.logprobs = 2;
      if (length == 63) request.params.prompt_logprobs = 1;
      model.generate(request);
    }
    const Sequence& last = model.score(test::random_tokens(70));

    const int64_t before = allocations;
    model.finish();
    EXPECT_EQ(allocations - before, 0) << quantize;
    EXPECT_EQ(last.finish_reason, FinishReason::kLength);
  }
}

}  // namespace
}  // namespace sluice
