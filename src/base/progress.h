#pragma once

// Whether this process's inference has moved, so that a stuck rank can be told from a slow one.

#include <atomic>

namespace sluice {

alignas(64) inline std::atomic<bool> progress_noted = false;

// Any thread may call it after any piece of work: it seldom writes, so cores share the cache line.
inline void note_progress() {
  if (!progress_noted.load(std::memory_order_relaxed))
    progress_noted.store(true, std::memory_order_relaxed);
}

// Whether any was noted since the last call.
inline bool take_progress() { return progress_noted.exchange(false, std::memory_order_relaxed); }

}  // namespace sluice
