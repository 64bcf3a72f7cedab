#pragma once

#include <memory>

#include "backend/backend.h"

namespace sluice::reference {

// Every op in plain loops: the specification that the real back ends are checked against.
// No option selects it; it is far too slow to serve a model.
std::unique_ptr<Backend> make_backend();

}  // namespace sluice::reference
