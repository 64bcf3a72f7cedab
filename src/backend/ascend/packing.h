#pragma once

#include <span>
#include <vector>

#include "backend/ascend/context.h"
#include "base/thread_pool.h"
#include "checkpoint/weight.h"

namespace sluice::ascend {

// A lasting copy on the device, rounded to `type`, which is a float type.
Tensor float_constant(Context& context, Type type, const Dims& dims, std::span<const float> values);
// In FP32, as one row.
Tensor load_vector(Context& context, const Weight& weight);

// Reads weights and lays them out on the host as the cube reads them.
class Packer {
 public:
  struct Part {
    const Weight* weight;
    int64_t first_output;  // counted through all the matrices of a stack
  };
  struct Packed {
    Tensor values;
    std::vector<float> scales;  // for each output, of INT8 only
  };

  explicit Packer(Context& context) : context_(context), pool_(context.plan().threads) {}

  // [inputs, outputs] or [matrices, inputs, outputs], in NZ. The parts have one format, and what
  // they do not cover is zero. In a stack, outputs must fill whole panels.
  Packed pack_nz(const Dims& dims, std::span<const Part> parts);
  // [outputs, inputs], as it is stored.
  Packed pack_rows(const Dims& dims, std::span<const Part> parts);

 private:
  using PlaceRow = FunctionRef<void(int64_t output, const std::byte* row, int cols)>;
  Packed pack(const Dims& stored, int64_t outputs, std::span<const Part> parts, PlaceRow place_row);

  Context& context_;
  ThreadPool pool_;
  std::vector<std::byte> staged_;
};

}  // namespace sluice::ascend
