#pragma once

// PTO's headers, for a compiler that has no BF16 type. PTO would take F16 in its place.

#include <cstddef>
#include <cstdint>

#define bfloat16_t pto_placeholder_for_bfloat16
#include <pto/common/type.hpp>
#undef bfloat16_t

struct bfloat16_t {  // NOLINT(readability-identifier-naming): PTO's name
  bfloat16_t() = default;
  // NOLINTBEGIN(google-explicit-constructor): it stands for a built-in type
  bfloat16_t(float value) {
    const auto word = __builtin_bit_cast(uint32_t, value);
    bits = (value == value ? word + 0x7FFF + (word >> 16 & 1) : word | 0x400000) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
  // NOLINTEND(google-explicit-constructor)

  uint16_t bits;
};

#define TCOLREDUCEIDX_CPU_HPP  // a header that GCC 12 refuses, and that the kernels do not need
#include <pto/pto-inst.hpp>
