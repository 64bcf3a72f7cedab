#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/status.h"

// The machine that the environment describes. It is read at each call, so that one test process can
// play several chips.
namespace stand_in {

enum class Chip { kA2, kA3, kA5 };

constexpr int64_t kMebibyte = 1 << 20;
constexpr int kNoDevice = -1;

int64_t setting(const char* variable, int64_t fallback);
// Whether the list CANN_STAND_IN_FAIL holds this name.
bool asked_to_fail(const std::string& name);
void fail_if_asked(const std::string& name, Status status);

const char* soc_name();
// An unknown name follows the rules of A2.
Chip chip();
int64_t device_memory_bytes();
int64_t cube_cores();
// Whether it behaves as CANN 9.2 rather than 9.1.
bool is_release_9_2();

// The physical ids that ASCEND_RT_VISIBLE_DEVICES leaves, by logical id.
std::vector<int> visible_devices();
int physical_device(int64_t logical);

// The physical device that this thread has set, or kNoDevice.
int& thread_device();
// The same, but failing if there is none.
int current_device();

}  // namespace stand_in
