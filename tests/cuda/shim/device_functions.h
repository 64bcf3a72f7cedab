#pragma once

// The built-in variables and functions of device code.

#include <math.h>
#include <string.h>

#include <atomic>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "emulation/collectives.h"
#include "vector_types.h"

constinit inline thread_local uint3 threadIdx = {};
constinit inline thread_local uint3 blockIdx = {};
constinit inline thread_local dim3 blockDim;
constinit inline thread_local dim3 gridDim;

namespace sluice::emulation {

template <typename T>
T shuffle_value(unsigned mask, T value, int source_lane) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(shuffle(mask, std::bit_cast<Bits>(value), source_lane)));
}

// The device's conversions saturate. NaN gives zero in 32 bits, and only the top bit in 64.
template <typename Integer>
Integer round_to_nearest(float value) {
  using Bounds = std::numeric_limits<Integer>;
  if (isnan(value)) return sizeof(Integer) == 8 ? static_cast<Integer>(uint64_t{1} << 63) : 0;
  if (value <= static_cast<float>(Bounds::min())) return Bounds::min();
  if (value >= static_cast<float>(Bounds::max())) return Bounds::max();
  return static_cast<Integer>(rintf(value));
}

inline float reciprocal_root(float value) { return 1 / sqrtf(value); }

}  // namespace sluice::emulation

// NOLINTBEGIN(bugprone-reserved-identifier)
void __trap();
inline void __syncthreads() { sluice::emulation::sync_block(false); }
inline int __syncthreads_count(int vote) { return sluice::emulation::sync_block(vote != 0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence_system() { __threadfence(); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const int64_t bit = int64_t{predicate != 0} << sluice::emulation::lane();
  return sluice::emulation::reduce(mask, bit, sluice::emulation::Reduction::kAdd);
}

inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }
inline void __syncwarp(unsigned mask = ~0U) { sluice::emulation::sync_warp(mask); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int first = sluice::emulation::lane() & -width;
  return sluice::emulation::shuffle_value(mask, value, first + (source & (width - 1)));
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_bits, int width = 32) {
  const int lane = sluice::emulation::lane();
  const int source = lane ^ lane_bits;
  return sluice::emulation::shuffle_value(mask, value,
                                          source > (lane | (width - 1)) ? lane : source);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  const int lane = sluice::emulation::lane();
  const int source = lane - static_cast<int>(distance);
  return sluice::emulation::shuffle_value(mask, value, source < (lane & -width) ? lane : source);
}

template <typename T>
T __reduce_add_sync(unsigned mask, T value) {
  return static_cast<T>(sluice::emulation::reduce(mask, value, sluice::emulation::Reduction::kAdd));
}

template <typename T>
T __reduce_min_sync(unsigned mask, T value) {
  return static_cast<T>(sluice::emulation::reduce(mask, value, sluice::emulation::Reduction::kMin));
}

template <typename T>
T __reduce_max_sync(unsigned mask, T value) {
  return static_cast<T>(sluice::emulation::reduce(mask, value, sluice::emulation::Reduction::kMax));
}

template <typename T>
T __ldcg(const T* address) {
  return *address;
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline int __float2int_rn(float value) { return sluice::emulation::round_to_nearest<int>(value); }

inline unsigned long long __float2ull_rn(float value) {
  return sluice::emulation::round_to_nearest<unsigned long long>(value);
}

// The device multiplies by a reciprocal, which is zero for the largest divisors.
inline float __fdividef(float x, float y) { return x * (fabsf(y) > 0x1p126F ? 0 : 1 / y); }

// The C library may declare these names itself.
#define __expf expf
#define rsqrtf sluice::emulation::reciprocal_root
#define sinpif(x) static_cast<float>(sin(M_PI * (x)))
#define cospif(x) static_cast<float>(cos(M_PI * (x)))
// NOLINTEND(bugprone-reserved-identifier)

template <typename T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::atomic_ref(*address).fetch_add(value);
}

template <typename T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  const std::atomic_ref target(*address);
  T seen = target.load();
  while (seen < value && !target.compare_exchange_weak(seen, value)) continue;
  return seen;
}

template <typename A, typename B, typename Common = std::common_type_t<A, B>>
Common min(A a, B b) {
  if constexpr (std::is_floating_point_v<Common>) return fmin(a, b);
  return static_cast<Common>(a) < static_cast<Common>(b) ? a : b;
}

template <typename A, typename B, typename Common = std::common_type_t<A, B>>
Common max(A a, B b) {
  if constexpr (std::is_floating_point_v<Common>) return fmax(a, b);
  return static_cast<Common>(a) > static_cast<Common>(b) ? a : b;
}
