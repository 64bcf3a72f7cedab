#include "backend/cpu/isa.h"

#include "base/text.h"
#include "sluice/error.h"

namespace sluice::cpu {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

std::vector<Isa> known_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16");
  isas.push_back({"avx512", &avx512::kKernels, has_avx512, "AVX-512 with VNNI and BF16"});
  isas.push_back({"avx2", &avx2::kKernels, has_avx2, "AVX2 and FMA"});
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
