#pragma once

// Turns the sums of a panel into a product's outputs.

#include <type_traits>

#include "backend/cpu/kernels/block_formats.h"

namespace sluice::cpu::SLUICE_ISA {

class PanelWriter {
 public:
  // The rows' headers are gathered once, since the weights would push them out of L1.
  explicit PanelWriter(const Gemm& gemm) : gemm_(gemm), matrix_(*gemm.matrix) {
    for (int row = 0; row < gemm.rows; ++row) {
      const auto* header = reinterpret_cast<const RowHeader*>(gemm.inputs[row]);
      const bool is_int8 = matrix_.format == DType::kInt8;
      row_scales_[row] = is_int8 ? header->scale : 1;
      offset_terms_[row] = is_int8 ? header->offset_term : 0;
      if (matrix_.format == DType::kW4a8)
        row_scales_[row] = reinterpret_cast<const InputBlock*>(header + 1)->scale;
    }
  }

  // A panel's scales lie apart from its weights, so no tile fetches them.
  SLUICE_INLINE void prefetch(int panel) const {
    if (matrix_.scales == nullptr) return;
    for (int i = 0; i < kPanelWidth; i += 16)
      __builtin_prefetch(matrix_.scales + panel * kPanelWidth + i);
  }

  // Applies what the tiles of a Scaled format leave out: its factor, and the scales of whole rows
  // of weights or of inputs.
  void rescale(int panel, float factor, float* sums) const {
    const float* scales = matrix_.scales;
    if (scales == nullptr && factor == 1 && matrix_.format != DType::kW4a8) return;
    for (int row = 0; row < gemm_.rows; ++row, sums += kPanelWidth) {
      const float row_factor = factor * row_scales_[row];
      SLUICE_UNROLL
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        const Floats scale = scales != nullptr ? load(scales + panel * kPanelWidth + i) : splat(1);
        store(load(sums + i) * (scale * row_factor), sums + i);
      }
    }
  }

  // `sums` are floats or, with `kIsInt8`, wrapped integers.
  template <bool kIsInt8>
  void write(int panel, const float* sums) const {
    switch (gemm_.epilogue) {
      case Epilogue::kStore:
        return write<kIsInt8, Epilogue::kStore>(panel, sums);
      case Epilogue::kAdd:
        return write<kIsInt8, Epilogue::kAdd>(panel, sums);
      case Epilogue::kSwiglu:
        return write<kIsInt8, Epilogue::kSwiglu>(panel, sums);
      case Epilogue::kStoreBf16:
        return write<kIsInt8, Epilogue::kStoreBf16>(panel, sums);
    }
  }

 private:
  template <bool kIsInt8, Epilogue kEpilogue>
  __attribute__((noinline)) void write(int panel, const float* sums) const {
    using Value = std::conditional_t<kEpilogue == Epilogue::kStoreBf16, uint16_t, float>;
    const int first = panel * kPanelWidth;
    const int width = matrix_.rows - first;
    const float* const bias = matrix_.bias;
    const float scale = gemm_.scale;
    void* const* const outputs = gemm_.outputs;
    Floats output_scales[kPanelVectors] = {};
    SLUICE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      if constexpr (kIsInt8) output_scales[v] = load(matrix_.scales + first + v * kLanes);
    }
    const bool has_next = panel + 1 < gemm_.end_panel;
    for (int row = 0, rows = gemm_.rows; row < rows; ++row, sums += kPanelWidth) {
      auto* const output = static_cast<Value*>(outputs[row]);
      // A wide matrix's rows of output are too many and too far apart for the core to foresee.
      if (has_next) {
        for (size_t i = 0; i < kPanelWidth; i += 64 / sizeof(Value))
          __builtin_prefetch(output + first + kPanelWidth + i, 1, 2);
      }
      Floats gates[kPanelVectors];
      if constexpr (kEpilogue == Epilogue::kSwiglu) {
        SLUICE_UNROLL
        for (int v = 0, i = 0; v < kPanelVectors; ++v, i += kLanes)
          gates[v] = load(output + first + i, width - i);
        silu_in_place(gates);
      }
      const uint32_t offset_term = kIsInt8 ? offset_terms_[row] : 0;
      const float row_scale = kIsInt8 ? row_scales_[row] : 0;
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const int i = v * kLanes;
        Floats sum = load(sums + i);
        if constexpr (kIsInt8) {
          const auto exact = bits_as<Ints>(bits_as<Words>(sum) - offset_term);
          sum = __builtin_convertvector(exact, Floats) * output_scales[v] * row_scale;
        }
        const Floats y = (bias != nullptr ? sum + load(bias + first + i) : sum) * scale;
        const int count = width - i;
        if constexpr (kEpilogue == Epilogue::kStoreBf16) {
          store(to_bf16_quickly(y), output + first + i, count);
        } else {
          float* out = output + first + i;
          if constexpr (kEpilogue == Epilogue::kStore) store(y, out, count);
          if constexpr (kEpilogue == Epilogue::kAdd) store(load(out, count) + y, out, count);
          if constexpr (kEpilogue == Epilogue::kSwiglu) store(gates[v] * y, out, count);
        }
      }
    }
  }

  const Gemm& gemm_;
  const PackedMatrix& matrix_;
  float row_scales_[kMaxGemmRows];
  uint32_t offset_terms_[kMaxGemmRows];
};

}  // namespace sluice::cpu::SLUICE_ISA
