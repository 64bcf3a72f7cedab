#include "emulation/fiber.h"

#include <algorithm>
#include <cstdlib>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

// Pushes the six registers that the x86-64 calling convention preserves, and pops another stack's.
extern "C" void sluice_switch_stacks(void** old_stack_pointer, void* new_stack_pointer);
asm(R"(
  .pushsection .text
  .type sluice_switch_stacks, @function
sluice_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace sluice::emulation {
namespace {

constexpr int kSavedRegisters = 6;

thread_local Fiber* departed = nullptr;
thread_local Fiber* arriving = nullptr;

}  // namespace

void Fiber::start(char* stack, size_t bytes, void (*entry)()) {
#if defined(__SANITIZE_ADDRESS__)
  // Frames that a fault abandoned are still marked.
  if (stack_pointer_ != nullptr)
    ASAN_UNPOISON_MEMORY_REGION(stack_pointer_, stack + bytes - static_cast<char*>(stack_pointer_));
#endif
  // The saved registers, the address to resume at, and a null return address that ends backtraces.
  void** frame = reinterpret_cast<void**>(stack + bytes) - (kSavedRegisters + 2);
  std::fill_n(frame, kSavedRegisters + 2, nullptr);
  frame[kSavedRegisters] = reinterpret_cast<void*>(&enter);
  stack_pointer_ = frame;
  entry_ = entry;
  stack_ = stack;
  stack_bytes_ = bytes;
}

void Fiber::switch_to(Fiber& next) {
  void* sanitizer_state = nullptr;
  depart(next, &sanitizer_state);
  arrive(sanitizer_state);
}

void Fiber::leave_for(Fiber& next) {
  depart(next, nullptr);
  std::abort();
}

void Fiber::enter() {
  arrive(nullptr);
  arriving->entry_();
}

void Fiber::depart(Fiber& next, [[maybe_unused]] void** sanitizer_state) {
  departed = this;
  arriving = &next;
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_start_switch_fiber(sanitizer_state, next.stack_, next.stack_bytes_);
#endif
  sluice_switch_stacks(&stack_pointer_, next.stack_pointer_);
}

void Fiber::arrive([[maybe_unused]] void* sanitizer_state) {
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_finish_switch_fiber(sanitizer_state, &departed->stack_, &departed->stack_bytes_);
#endif
}

}  // namespace sluice::emulation
