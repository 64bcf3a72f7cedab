#pragma once

#include <cstddef>

namespace sluice::emulation {

// A stack and the place at which it was left. A default one stands for the host thread's own.
class Fiber {
 public:
  // The next switch to this fibre calls `entry`, which must end in `leave_for`.
  void start(char* stack, size_t bytes, void (*entry)());

  // Called on the running fibre. Returns when another one switches back.
  void switch_to(Fiber& next);
  [[noreturn]] void leave_for(Fiber& next);

 private:
  static void enter();
  void depart(Fiber& next, void** sanitizer_state);
  static void arrive(void* sanitizer_state);

  void* stack_pointer_ = nullptr;
  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace sluice::emulation
