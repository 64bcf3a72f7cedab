#include "spec/device.h"

namespace sluice {

Capabilities cpu_capabilities() {
  return {.name = "cpu",
          .weight_formats = {DType::kBf16, DType::kF16, DType::kF32, DType::kInt8},
          .kv_dtype = DType::kBf16,
          .conv_dtype = DType::kF32,
          .activation_bytes = 4,
          .default_batched_tokens = 1024,
          .default_sequences = 16};
}

}  // namespace sluice
