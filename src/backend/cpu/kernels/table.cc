#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/formats.h"

namespace sluice::cpu::SLUICE_ISA {

const Kernels kKernels = {
    .panel_width = kPanelWidth,
    .int8_offset = kInt8Offset,
    .needs_even_rows = kHasAmx,
    .encoded_bytes = encoded_bytes,
    .encode = encode,
    .gemm = gemm,
    .to_wire = to_wire,
    .from_wire = from_wire,
    .encode_int8_wire = encode_int8_wire,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .gelu_tanh = gelu_tanh,
    .swiglu = swiglu,
    .sigmoid_gate = sigmoid_gate,
    .add_scaled = add_scaled,
    .dot = dot_rows,
    .add_convolution = add_convolution,
    .round_to_bf16 = round_row_to_bf16,
    .combine = combine,
    .finite_max = finite_max,
    .exponentiate = exponentiate,
    .sum_from = sum_from,
    .attention_scratch_bytes = attention_scratch_bytes,
    .attend = attend,
    .attention_partial_floats = attention_partial_floats,
    .attend_segments = attend_segments,
    .merge_segments = merge_segments,
    .score_blocks = score_blocks,
    .choose_blocks = choose_blocks,
    .delta_state_floats = delta_state_floats,
    .copy_delta_state = copy_delta_state,
    .delta_channels = delta_channels,
    .gated_delta = gated_delta,
    .delta_strips = delta_strips,
    .delta_mix = delta_mix,
    .delta_recur = delta_recur,
    .delta_finish = delta_finish,
    .read_memory = read_memory,
    .spin_arithmetic = spin_arithmetic,
};

}  // namespace sluice::cpu::SLUICE_ISA
