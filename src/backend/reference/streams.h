#pragma once

#include "backend/stream_ops.h"
#include "plan/plan.h"

namespace sluice::reference {

std::unique_ptr<StreamOps> make_stream_ops(const Limits& limits);

}  // namespace sluice::reference
