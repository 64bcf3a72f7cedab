#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/formats.h"

#if defined(__AMX_TILE__)
#include "backend/cpu/kernels/amx.h"
#endif

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr int kChains = 12;  // independent sums: enough to hide any multiplier's latency

template <typename Sum, typename Multiply>
double spin(int rounds, int products_per_lane, Multiply multiply) {
  Sum sums[kChains] = {};
  Words operand = 0x3C003C00 + Words{};
  for (int round = 0; round < rounds; ++round) {
    SLUICE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      pin(operand);
      sums[chain] = multiply(sums[chain], operand);
      pin(sums[chain]);
    }
  }
  return 2.0 * rounds * kChains * kLanes * products_per_lane;
}

#if defined(__AMX_TILE__)
template <amx::Weights kKind>
double spin_tiles(int rounds, int products_per_step) {
  using namespace amx;
  Registers registers;
  registers.shape(2 * kTileRows, kTileSteps);
  for (int round = 0; round < rounds; round += 4) {
    add_product<kKind, 0, kInputs, kWeights>();
    add_product<kKind, 1, kInputs, kWeights + 1>();
    add_product<kKind, 2, kInputs + 1, kWeights>();
    add_product<kKind, 3, kInputs + 1, kWeights + 1>();
  }
  return 2.0 * rounds * kTileRows * kLanes * kTileSteps * products_per_step;
}
#endif

}  // namespace

int32_t read_memory(const std::byte* data, size_t bytes, int ways) {
  constexpr size_t kAhead = 4096;
  const size_t way_bytes = bytes / ways;
  Ints checksum{};
  for (size_t at = 0; at < way_bytes; at += 64) {
    for (int way = 0; way < ways; ++way) {
      const std::byte* line = data + way * way_bytes + at;
      __builtin_prefetch(line + kAhead, 0, 2);
      checksum ^= load<Ints>(line);
    }
  }
  return max_lane(checksum);
}

double spin_arithmetic(DType format, int rounds) {
#if defined(__AMX_TILE__)
  return format == DType::kInt8 ? spin_tiles<amx::Weights::kUnsignedBytes>(rounds, 4)
                                : spin_tiles<amx::Weights::kBf16>(rounds, 2);
#else
  if (format == DType::kInt8) {
#if defined(SLUICE_PLAIN_AVX2)
    // The 16-bit multiplier alone: the adds that must follow it are taken to be free.
    return spin<Words>(rounds, 2, [](Words, Words x) {
      return bits_as<Words>(_mm256_madd_epi16(bits_as<__m256i>(x), bits_as<__m256i>(x)));
    });
#elif defined(__ARM_FEATURE_MATMUL_INT8)
    return spin<Words>(rounds, 8, [](Words sum, Words x) {
      NeonRounds::add_block(sum, bits_as<int8x16_t>(x), x);
      return sum;
    });
#else
    return spin<Words>(rounds, 4, [](Words sum, Words x) { return dot_byte_quads(sum, x, x); });
#endif
  }
  if constexpr (kHasBf16Dot) {
    return spin<Floats>(rounds, 2, [](Floats sum, Words x) { return dot_bf16_pairs(sum, x, x); });
  }
  return spin<Floats>(rounds, 1, [](Floats sum, Words x) {
    return mul_add(bits_as<Floats>(x), bits_as<Floats>(x), sum);
  });
#endif
}

}  // namespace sluice::cpu::SLUICE_ISA
