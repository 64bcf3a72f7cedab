#pragma once

#include <array>

#include "base/function_ref.h"
#include "base/text.h"
#include "comm/messages.h"
#include "sluice/error.h"

namespace sluice::ascend {

// All ranks call it together. If `work` throws DeviceError on any, all throw the same one.
inline void require_on_all_ranks(Transport& transport, FunctionRef<void()> work) {
  std::array<char, 400> own = {};
  try {
    work();
  } catch (const DeviceError& error) {
    concat("on rank ", transport.rank(), ", ", error.what()).copy(own.data(), own.size() - 1);
  }
  for (const auto& failure : gather_from_all(transport, own)) {
    if (failure.front() != 0) throw DeviceError(failure.data());
  }
}

}  // namespace sluice::ascend
