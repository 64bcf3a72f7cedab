#include <cmath>
#include <limits>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr int kBlock = 1024;  // float sums stay short; a double adds them up

}  // namespace

void rms_norm(const float* row, const float* weight, int cols, float eps, float* out) {
  const float factor = 1 / std::sqrt(sum_of_squares(row, cols) / static_cast<float>(cols) + eps);
  for (int i = 0; i < cols; i += kLanes) {
    store(load(row + i, cols - i) * factor * load(weight + i, cols - i), out + i, cols - i);
  }
}

void layer_norm(const float* row, const float* weight, const float* bias, int cols, float eps,
                float* out) {
  Floats sum{};
  for (int i = 0; i < cols; i += kLanes) sum += load(row + i, cols - i);
  const float mean = sum_lanes(sum) / static_cast<float>(cols);
  for (int i = 0; i < cols; i += kLanes) store(load(row + i, cols - i) - mean, out + i, cols - i);
  rms_norm(out, weight, cols, eps, out);
  for (int i = 0; i < cols; i += kLanes)
    store(load(out + i, cols - i) + load(bias + i, cols - i), out + i, cols - i);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
void gelu_tanh(const float* row, int cols, float* out) {
  for (int i = 0; i < cols; i += kLanes) {
    const Floats x = load(row + i, cols - i);
    store(x * sigmoid(1.59576912F * (x + 0.044715F * x * x * x)), out + i, cols - i);
  }
}

void swiglu(const float* gate, const float* up, int cols, float* out) {
  int i = 0;
  for (; i + 4 * kLanes <= cols; i += 4 * kLanes) {
    Floats gates[4];
    SLUICE_UNROLL
    for (int v = 0; v < 4; ++v) gates[v] = load(gate + i + v * kLanes);
    silu_in_place(gates);
    SLUICE_UNROLL
    for (int v = 0; v < 4; ++v) store(gates[v] * load(up + i + v * kLanes), out + i + v * kLanes);
  }
  for (; i < cols; i += kLanes) {
    store(silu(load(gate + i, cols - i)) * load(up + i, cols - i), out + i, cols - i);
  }
}

void sigmoid_gate(const float* gate, const float* row, int cols, bool adds, float* out) {
  for (int i = 0; i < cols; i += kLanes) {
    const Floats before = adds ? load(out + i, cols - i) : Floats{};
    store(mul_add(sigmoid(load(gate + i, cols - i)), load(row + i, cols - i), before), out + i,
          cols - i);
  }
}

void add_scaled(const float* row, float scale, int cols, float* out) {
  for (int i = 0; i < cols; i += kLanes)
    store(mul_add(load(row + i, cols - i), splat(scale), load(out + i, cols - i)), out + i,
          cols - i);
}

float dot_rows(const float* one, const float* other, int cols) {
  Floats sum{};
  for (int i = 0; i < cols; i += kLanes)
    sum = mul_add(load(one + i, cols - i), load(other + i, cols - i), sum);
  return sum_lanes(sum);
}

void add_convolution(const float* const* inputs, const float* taps, int count, int cols,
                     float* out) {
  for (int i = 0; i < cols; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < count; ++tap) {
      if (inputs[tap] != nullptr)
        sum = mul_add(load(taps + tap * cols + i, cols - i), load(inputs[tap] + i, cols - i), sum);
    }
    store(load(out + i, cols - i) + silu(sum), out + i, cols - i);
  }
}

void round_row_to_bf16(const float* row, int cols, float* out) {
  for (int i = 0; i < cols; i += kLanes) {
    store(rounded_to_bf16(load(row + i, cols - i)), out + i, cols - i);
  }
}

void combine(const uint16_t* rows, const float* weights, int active_experts, int cols, float scale,
             float* residual) {
  for (int i = 0; i < cols; i += kLanes) {
    const int count = cols - i;
    Floats sum{};
    for (int k = 0; k < active_experts; ++k) {
      const Floats row = from_bf16(load<Halves>(rows + static_cast<size_t>(k) * cols + i, count));
      sum = mul_add(row, splat(weights[k]), sum);
    }
    store(load(residual + i, count) + sum * scale, residual + i, count);
  }
}

float finite_max(const float* row, int cols) {
  Floats peak = splat(row[0]);
  Floats poison{};  // x * 0 is NaN unless x is finite
  for (int i = 0; i < cols; i += kLanes) {
    const Floats values = load(row + i, cols - i);
    peak = max(peak, first_lanes(cols - i) ? values : splat(row[0]));
    poison += values * 0.0F;
  }
  return sum_lanes(poison) == 0 ? max_lane(peak) : std::numeric_limits<float>::quiet_NaN();
}

double sum_from(const float* row, int cols, float bar) {
  double total = 0;
  for (int block = 0; block < cols; block += kBlock) {
    Floats sums[4] = {};
    for (int i = block; i < cols && i < block + kBlock; i += 4 * kLanes) {
      SLUICE_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Floats values = load(row + i + v * kLanes, cols - i - v * kLanes);
        sums[v] += values >= bar ? values : Floats{};
      }
    }
    total += sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  return total;
}

float exponentiate(float* row, int cols, float peak, float scale) {
  double total = 0;
  for (int block = 0; block < cols; block += kBlock) {
    Floats sum{};
    for (int i = block; i < cols && i < block + kBlock; i += kLanes) {
      const Floats values = exp((load(row + i, cols - i) - peak) * scale);
      store(values, row + i, cols - i);
      sum += first_lanes(cols - i) ? values : Floats{};
    }
    total += sum_lanes(sum);
  }
  return static_cast<float>(total);
}

}  // namespace sluice::cpu::SLUICE_ISA
