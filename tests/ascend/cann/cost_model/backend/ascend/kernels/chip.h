#pragma once

// It takes the place of the kernels' own chip.h in PTO's cost-model build, which compiles the real
// instructions of A2 and A3, with their static checks. Nothing here is linked or run.

#include "backend/ascend/kernels/launches.h"
#include "simulator/pto.h"

// PTO's own list for this build leaves these out.
#include <pto/npu/a2a3/TColExpand.hpp>
#include <pto/npu/a2a3/TColExpandMul.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>

namespace pto::comm {
enum class NotifyOp { AtomicAdd, Set };
enum class WaitCmp { GE, NE };
}  // namespace pto::comm

namespace sluice::ascend::kernels {

int cube_cores();
int cube_index();
int vector_index();
uint64_t ticks();
template <pipe_t kFrom, pipe_t kTo>
void raise_flag(int id);
template <pipe_t kFrom, pipe_t kTo>
void await_flag(int id);
template <pipe_t kPipe>
void barrier();
template <pipe_t kPipe, typename... Operands>
void observe(Operands&... operands);
template <typename T>
T* global_pointer(Address address, uint64_t bytes);
void refresh(Address address, uint64_t bytes);
template <typename T>
T read_global(Address address);
template <typename T>
T read_local(uint32_t offset);
template <typename T>
void write_local(uint32_t offset, T value);
void notify(Address signal, int32_t value, pto::comm::NotifyOp op);
bool test_signal(Address signal, pto::comm::WaitCmp comparison, int32_t value);

}  // namespace sluice::ascend::kernels
