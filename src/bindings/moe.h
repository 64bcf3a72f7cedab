#pragma once

#include <nanobind/nanobind.h>

namespace sluice::bindings {

// The operator on its own, and its benchmark.
void bind_moe(nanobind::module_& module);

}  // namespace sluice::bindings
