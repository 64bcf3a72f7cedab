#pragma once

// Asynchronous copies into shared memory, and the mbarriers that track them. A copy poisons its
// destination at once and fills it as late as it may, so both a read before the wait and a copy
// into bytes that are still being read give NaN.

#include <cstddef>

namespace sluice::emulation {

void reset_async_copies();

// Lands the copies of one mbarrier that a thread waits at. False if there are none.
bool land_awaited_copies();

void require_bulk_copies_landed();

// Faults if cp.async has written this place in dynamic shared memory since the block's last
// fence.proxy.async.
void require_proxy_fence(size_t offset);

}  // namespace sluice::emulation
