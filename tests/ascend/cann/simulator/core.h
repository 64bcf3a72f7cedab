#pragma once

#include <functional>

#include "core/memory.h"
#include "simulator/trace.h"

// The simulated core that this thread is.
namespace stand_in::core {

int blocks();
int index();  // in the launch: each block's cube core, and then its two vector cores
uint64_t ticks();

void record(Event event);
// Bytes to or from global memory, or the cube's multiply-adds, for the log.
enum Work { kLoadedBytes, kStoredBytes, kProducts, kKindsOfWork };
void count(Work work, int64_t amount);

void refresh(Address address, uint64_t bytes);
// Fails unless this core has refreshed it.
const char* cached(Address address, uint64_t bytes);

// Each calls `instruction` on the signal, and keeps the trace in the same order.
void notify(Address signal, const std::function<void(int32_t*)>& instruction);
bool test_signal(Address signal, const std::function<bool(int32_t*)>& instruction);

// Queues a launch, in which each core is a thread that runs `body`.
void launch(const char* name, uint32_t blocks, void* stream, bool involves_peers,
            const std::function<void()>& body);

}  // namespace stand_in::core
