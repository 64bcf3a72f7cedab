#pragma once

#include "backend/backend.h"
#include "plan/plan.h"

namespace sluice::reference {

// Every op in plain loops: the specification that the real back ends are checked against.
// No option selects it; it is far too slow to serve a model.
Backend make_backend(const Limits& limits);

}  // namespace sluice::reference
