#pragma once

// This instruction set's functions for the `Kernels` table, which describes them.

#include "backend/cpu/kernels/kernels.h"

namespace sluice::cpu::SLUICE_ISA {

size_t encoded_bytes(DType format, int cols);
void encode(DType format, const float* row, int cols, std::byte* encoded);
void gemm(const Gemm& gemm);
void sum_splits(const Gemm& gemm, int first, int end);
void merge_splits(const Gemm& gemm);

void to_wire(WireFormat format, const float* row, int cols, std::byte* wire);
void from_wire(WireFormat format, const std::byte* wire, int cols, float* row);
void encode_int8_wire(DType format, const std::byte* wire, int cols, std::byte* encoded);

void rms_norm(const float* row, const float* weight, int cols, float eps, float* out);
void layer_norm(const float* row, const float* weight, const float* bias, int cols, float eps,
                float* out);
void gelu_tanh(const float* row, int cols, float* out);
void swiglu(const float* gate, const float* up, int cols, float* out);
void sigmoid_gate(const float* gate, const float* row, int cols, bool adds, float* out);
void add_scaled(const float* row, float scale, int cols, float* out);
float dot_rows(const float* one, const float* other, int cols);
void add_convolution(const float* const* inputs, const float* taps, int count, int cols,
                     float* out);
void round_row_to_bf16(const float* row, int cols, float* out);
void combine(const uint16_t* rows, const float* weights, int active_experts, int cols, float scale,
             float* residual);
float finite_max(const float* row, int cols);
float exponentiate(float* row, int cols, float peak, float scale);
double sum_from(const float* row, int cols, float bar);

size_t attention_scratch_bytes(int head_dim);
void attend(const AttentionTile& tile);
size_t attention_partial_floats(int head_dim);
void attend_segments(const AttentionTile& tile, int first, int end);
void merge_segments(const AttentionTile& tile);
void score_blocks(const BlockScoring& scoring);
void choose_blocks(const float* scores, int count, int wanted, int32_t* chosen);

size_t delta_state_floats(const DeltaSpec& spec);
void copy_delta_state(const float* from, size_t floats, float* to);
int delta_channels(const DeltaSpec& spec);
void gated_delta(const DeltaRun& run);
int delta_strips(const DeltaSpec& spec);
void delta_mix(const DeltaRun& run, int block);
void delta_recur(const DeltaRun& run, int strip);
void delta_finish(const DeltaRun& run, int block);

int32_t read_memory(const std::byte* data, size_t bytes, int ways);
double spin_arithmetic(DType format, int rounds);

extern const Kernels kKernels;

}  // namespace sluice::cpu::SLUICE_ISA
