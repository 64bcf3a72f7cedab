#include "backend/ascend/kernels/delta_cube.h"
#include "backend/ascend/kernels/delta_vector.h"
#include "backend/ascend/kernels/moe_cube.h"
#include "backend/ascend/kernels/moe_vector.h"

#ifdef WITH_AN_ILLEGAL_INSTRUCTION
// PTO's simulator takes this, and the chip has no such instruction.
void add_bf16() {
  const auto row = sluice::ascend::kernels::row_at<16, bfloat16_t>(0, 16);
  sluice::ascend::kernels::add(row, row, row);
}
#endif
