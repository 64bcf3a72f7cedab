#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>

#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/kernels/views.h"
#include "base/dtype.h"
#include "base/numbers.h"

namespace sluice::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr float kLog2E = 1.44269504089F;

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int block_threads() { return static_cast<int>(blockDim.x); }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ inline int block_warps() { return block_threads() / kWarp; }

// For a value that all lanes share. Told so, the compiler keeps what follows from it in the warp's
// own registers, which is where wgmma takes its operands from.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// For a pointer that was itself read from memory. Stores through it then hold up no shared loads.
template <typename T>
__device__ T* in_global_memory(T* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// Memory as a wider type, for one access. The address must be aligned for that type.
template <typename Wide>
__device__ Wide load_as(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const Wide*>(address);
#else
  Wide value;
  std::memcpy(&value, address, sizeof(value));
  return value;
#endif
}

template <typename Wide>
__device__ void store_as(void* address, const Wide& value) {
#ifdef __CUDA_ARCH__
  *static_cast<Wide*>(address) = value;
#else
  std::memcpy(address, &value, sizeof(value));
#endif
}

__device__ inline float widen(Bf16 value) { return __uint_as_float(uint32_t{value} << 16); }

using ptx::Half;
using ptx::narrow_pair;
__device__ inline Bf16 narrow(float value) { return static_cast<Bf16>(narrow_pair(value, 0)); }

// What a thread of a row kernel handles at once: 16 bytes of BF16.
inline constexpr int kOctet = 8;
using Octet = float[kOctet];

__device__ inline void widen(const uint4& packed, Octet& values) {
  const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = __uint_as_float(words[i] << 16);
    values[2 * i + 1] = __uint_as_float(words[i] & 0xFFFF0000);
  }
}

__device__ inline uint4 narrow(const Octet& values) {
  return make_uint4(narrow_pair(values[0], values[1]), narrow_pair(values[2], values[3]),
                    narrow_pair(values[4], values[5]), narrow_pair(values[6], values[7]));
}

__device__ inline bool is_whole_octet(const Bf16* address, int count) {
  return count >= kOctet && reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0;
}

// The first `count` values, at any alignment, and zeros after them.
__device__ inline void load_octet(const Bf16* source, int count, Octet& values) {
  if (is_whole_octet(source, count)) return widen(load_as<uint4>(source), values);
  for (int i = 0; i < kOctet; ++i) values[i] = i < count ? widen(source[i]) : 0;
}

__device__ inline void store_octet(Bf16* target, int count, const Octet& values) {
  if (is_whole_octet(target, count)) return store_as(target, narrow(values));
  for (int i = 0; i < kOctet; ++i) {
    if (i < count) target[i] = narrow(values[i]);
  }
}

__device__ inline void load_octet(const float* aligned, Octet& values) {
  for (int i = 0; i < kOctet; i += 4) {
    const auto four = load_as<float4>(aligned + i);
    values[i] = four.x;
    values[i + 1] = four.y;
    values[i + 2] = four.z;
    values[i + 3] = four.w;
  }
}

__device__ inline void store_octet(float* aligned, const Octet& values) {
  for (int i = 0; i < kOctet; i += 4)
    store_as(aligned + i, make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]));
}

__device__ inline float sigmoid(float x) {
  return __fdividef(1, 1 + ptx::exp2_approx(-kLog2E * x));
}
__device__ inline float silu(float x) { return x * sigmoid(x); }

// Magnitudes order like these bits, with infinity and NaN on top.
__device__ inline uint32_t magnitude_bits(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }
inline constexpr uint32_t kInfinityBits = 0x7F800000;

// Unsigned keys that order like the finite floats that they stand for. None is zero.
__device__ inline uint32_t order_key(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_order_key(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

// `quantize_int8` for a row whose largest `magnitude_bits` is known.
struct Quantizer {
  __device__ explicit Quantizer(uint32_t peak_bits) {
    const float peak = __uint_as_float(peak_bits);
    if (peak_bits >= kInfinityBits) {
      scale = NAN;
    } else if (peak >= kSmallestInt8Peak) {
      multiplier = 127 / peak;
      scale = peak / 127;
    }
  }

  __device__ uint32_t codes(float a, float b, float c, float d) const {
    return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
  }
  __device__ uint32_t code(float x) const { return __float2int_rn(x * multiplier) & 0xFF; }

  float multiplier = 0;
  float scale = 0;
};

// Over each aligned run of `kLanes` lanes. Every lane gets the same bits.
template <int kLanes = kWarp, typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Every thread of the block calls it and gets the result. Zero must be neutral.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  return warp_reduce(lane_index() < block_warps() ? of_warp[lane_index()] : T{}, combine);
}

// The sum over this lane and those below it.
template <typename T>
__device__ T warp_prefix_sum(T value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace sluice::cuda
