#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/ascend/cann/acl.h"
#include "backend/cache_store.h"
#include "base/dtype.h"

namespace sluice::ascend {

using Type = acl::DataType;
using Dims = std::vector<int64_t>;

int type_bytes(Type type);
Type type_of(DType dtype);
int64_t element_count(const Dims& dims);

// An NZ matrix [inputs, outputs] is stored as panels of 32 bytes' worth of outputs. In a panel the
// inputs follow each other, padded to a multiple of this.
inline constexpr int kPanelInputs = 16;
inline int panel_outputs(Type type) { return 32 / type_bytes(type); }
// [..., inputs, outputs] as it is stored.
Dims nz_storage_dims(Type type, const Dims& dims);

// A strided view of device memory. Strides and the offset count elements.
struct Tensor {
  static Tensor over(std::byte* storage, Type type, const Dims& dims);

  bool present() const { return !dims.empty(); }
  int64_t size() const { return element_count(dims); }
  size_t bytes() const { return size() * type_bytes(type); }
  std::byte* data() const { return storage + offset * type_bytes(type); }
  uint64_t address() const { return reinterpret_cast<uintptr_t>(data()); }
  bool contiguous() const;

  Tensor slice(int axis, int64_t first, int64_t count) const;
  Tensor rows(int64_t first, int64_t count) const { return slice(0, first, count); }
  Tensor cols(int64_t first, int64_t count) const { return slice(1, first, count); }
  // The axis becomes two, of which the first has size `parts`.
  Tensor split(int axis, int64_t parts) const;
  Tensor transposed() const;
  // Of a contiguous tensor.
  Tensor reshaped(const Dims& new_dims) const;
  Tensor flat() const { return reshaped({size()}); }

  // "bf16[8, 2048]".
  std::string describe() const;

  std::byte* storage = nullptr;
  int64_t storage_size = 0;
  int64_t offset = 0;
  Type type = Type::kF32;
  Dims dims;
  Dims strides;
  bool nz = false;
  std::shared_ptr<std::byte> owner;  // null for scratch memory and the caches
};

// A new pool, whose entries are the first axis.
inline Tensor cache_pool(CacheStore& cache, CacheKind kind, Type type, const Dims& dims) {
  const size_t entry_bytes = element_count(dims) / dims[0] * type_bytes(type);
  return Tensor::over(cache.add_pool(kind, dims[0], entry_bytes), type, dims);
}

}  // namespace sluice::ascend
