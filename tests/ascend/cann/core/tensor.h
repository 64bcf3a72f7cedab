#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/handles.h"
#include "core/memory.h"

namespace stand_in {

// The values of aclDataType and aclFormat.
enum Type : int32_t {
  kF32 = 0,
  kF16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt64 = 9,
  kUint64 = 10,
  kF64 = 11,
  kBool = 12,
  kBf16 = 27,
  kFp8E5M2 = 35,
  kFp8E4M3 = 36,
};
enum Format : int32_t { kNchw = 0, kNd = 2, kNz = 29, kNcdhw = 30, kNcl = 47 };

using Floats = std::vector<float>;
using Ints = std::vector<int64_t>;

// 0 for a type that is not in the list.
int64_t size_of(Type type);
const char* name_of(Type type);
inline bool is_float(Type type) { return type == kF32 || type == kF16 || type == kBf16; }
inline bool is_half(Type type) { return type == kF16 || type == kBf16; }
// To the nearest value of a float type, ties to even.
void round_to(Type type, Floats& values);

constexpr int64_t divide_up(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t round_up(int64_t value, int64_t to) { return divide_up(value, to) * to; }

struct Shape {
  static constexpr int kMostAxes = 8;

  Shape() = default;
  Shape(const int64_t* values, size_t count);
  Shape(std::initializer_list<int64_t> values) : Shape(values.begin(), values.size()) {}

  // A negative axis counts from the end. An axis that the shape lacks is a refusal.
  int64_t operator[](int64_t axis) const { return sizes[index(axis)]; }
  int index(int64_t axis) const;
  int64_t count() const;
  Shape with(int64_t axis, int64_t size) const;
  Shape without(int64_t axis) const;
  Shape dense_strides() const;
  bool operator==(const Shape& other) const;

  int rank = 0;
  int64_t sizes[kMostAxes] = {};
};

// A view of device memory. Only queued work may read or write it.
struct Tensor {
  explicit operator bool() const { return present; }
  int64_t operator[](int64_t axis) const { return shape[axis]; }
  int rank() const { return shape.rank; }
  int64_t count() const { return shape.count(); }
  bool is(Type other, const Shape& sizes) const { return type == other && shape == sizes; }
  bool is_any(std::initializer_list<Type> types) const;
  bool contiguous() const;
  // From the first element to the end of the last; for NZ, all the tiles.
  int64_t span_bytes() const;
  std::string describe() const;

  Tensor slice(int64_t axis, int64_t first, int64_t length) const;
  // Drops the axis.
  Tensor select(int64_t axis, int64_t position) const;
  Tensor swap_axes(int64_t one, int64_t other) const;
  Tensor broadcast_to(const Shape& target) const;

  // All elements, in the view's row-major order. Stores round to the nearest, ties to even.
  std::string bytes() const;
  Floats floats() const;
  Ints ints() const;
  void store(const std::string& values) const;
  void store(const Floats& values) const;
  void store(const Ints& values) const;
  void fill_with_poison() const;

  bool present = false;
  Type type = kF32;
  Format format = kNd;
  Shape shape;
  Shape strides;  // in elements
  Shape storage;
  int64_t offset = 0;   // of the view in its storage, in elements
  Address address = 0;  // of the view
};

struct TensorDescriptor : Object {
  static constexpr const char* kName = "tensor";
  Tensor tensor;
};

struct ListDescriptor : Object {
  static constexpr const char* kName = "tensor list";
  std::vector<const void*> tensors;
};

struct ArrayDescriptor : Object {
  static constexpr const char* kName = "integer array";
  Ints values;
};

struct ScalarDescriptor : Object {
  static constexpr const char* kName = "scalar";
  Type type = kF32;
  double value = 0;
  bool present = false;
};

inline float f16_value(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7FFFu) << 13;
  const float value = magnitude >= 0x7C00u << 13 ? std::bit_cast<float>(magnitude | 0x7F800000u)
                                                 : std::bit_cast<float>(magnitude) * 0x1p112f;
  return bits >> 15 ? -value : value;
}

inline float bf16_value(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace stand_in
