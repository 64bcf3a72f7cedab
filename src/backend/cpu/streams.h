#pragma once

#include "backend/cpu/context.h"

namespace sluice::cpu {

std::unique_ptr<StreamOps> make_stream_ops(Context& context);

size_t stream_workspace_bytes(const HyperConnectionSpec& spec, int max_rows);

}  // namespace sluice::cpu
