#include "backend/cpu/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "base/text.h"
#include "sluice/error.h"

#define SLUICE_DECLARE_KERNELS(isa) \
  namespace isa {                   \
  extern const Kernels kKernels;    \
  }

namespace sluice::cpu {

SLUICE_DECLARE_KERNELS(avx512_amx)
SLUICE_DECLARE_KERNELS(avx512)
SLUICE_DECLARE_KERNELS(avx512_vnni)
SLUICE_DECLARE_KERNELS(avx_vnni)
SLUICE_DECLARE_KERNELS(avx2)
SLUICE_DECLARE_KERNELS(neon_i8mm)
SLUICE_DECLARE_KERNELS(neon_dot)
SLUICE_DECLARE_KERNELS(portable)

#if defined(__x86_64__)
namespace {

// Linux lets a process use the tile registers only once it has asked. Older headers lack the names.
bool enable_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned features = 0;
  unsigned unused = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace
#endif

std::vector<Isa> known_isas() {
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  unsigned features = 0;
  unsigned unused = 0;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  std::vector<Isa> isas = {
      {"avx512_amx", &avx512_amx::kKernels, has_bf16 && enable_amx(),
       "Intel's AMX, and Linux 5.16 or later"},
      {"avx512", &avx512::kKernels, has_bf16, "AVX-512 with VNNI and BF16"},
      {"avx512_vnni", &avx512_vnni::kKernels, has_avx512, "AVX-512 with VNNI"},
      {"avx_vnni", &avx_vnni::kKernels, has_avx2 && (features & bit_AVXVNNI) != 0, "AVX-VNNI"},
      {"avx2", &avx2::kKernels, has_avx2, "AVX2 and FMA"}};
#elif defined(__aarch64__)
  const bool has_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  const bool has_i8mm = has_dot && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  std::vector<Isa> isas = {{"neon_i8mm", &neon_i8mm::kKernels, has_i8mm, "Arm's i8mm"},
                           {"neon_dot", &neon_dot::kKernels, has_dot, "Arm's dot product"}};
#else
  std::vector<Isa> isas;
#endif
  isas.push_back({"portable", &portable::kKernels, true, "nothing"});
  return isas;
}

Isa isa_named(std::string_view name) {
  std::vector<std::string_view> usable;
  std::string problem = "which is not an instruction set";
  for (const Isa& isa : known_isas()) {
    if (isa.name == name && isa.supported) return isa;
    if (isa.name == name) problem = concat("which needs ", isa.needs);
    if (isa.supported) usable.push_back(isa.name);
  }
  throw PlanError(
      concat("SLUICE_CPU_ISA is \"", name, "\", ", problem, "; this CPU can run ", join(usable)));
}

}  // namespace sluice::cpu
