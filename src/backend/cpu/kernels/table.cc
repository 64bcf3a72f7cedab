#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

const Kernels kKernels = {
    .panel_width = kPanelWidth,
    .encoded_bytes = encoded_bytes,
    .encode = encode,
    .gemm = gemm,
    .find_output_terms = find_output_terms,
    .to_wire = to_wire,
    .from_wire = from_wire,
    .encode_int8_wire = encode_int8_wire,
    .rms_norm = rms_norm,
    .swiglu = swiglu,
    .round_to_bf16 = round_row_to_bf16,
    .combine = combine,
    .finite_max = finite_max,
    .exponentiate = exponentiate,
    .attention_scratch_bytes = attention_scratch_bytes,
    .attend = attend,
    .delta_state_floats = delta_state_floats,
    .delta_scratch_floats = delta_scratch_floats,
    .gated_delta = gated_delta,
    .read_memory = read_memory,
    .spin_arithmetic = spin_arithmetic,
};

}  // namespace sluice::cpu::SLUICE_ISA
