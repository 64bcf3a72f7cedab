#include "core/tensor.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstring>

namespace stand_in {
namespace {

uint16_t bf16_bits(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

uint16_t f16_bits(float value) {
  const float magnitude = std::abs(value);
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7E00;
  if (magnitude >= 65520) return sign | 0x7C00;
  if (magnitude < 0x1p-14f)
    return sign | static_cast<uint16_t>(std::nearbyint(magnitude * 0x1p24f));
  const auto bits = std::bit_cast<uint32_t>(magnitude * 0x1p-112f);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

// Copies between the view and its elements laid side by side.
void transfer(const Tensor& view, char* packed, bool to_device) {
  if (view.count() == 0) return;
  const int64_t element = size_of(view.type);
  char* base = device_bytes(view.address, view.span_bytes());
  int outer_axes = view.rank();
  int64_t run = 1;
  while (outer_axes > 0 && (view[outer_axes - 1] == 1 || view.strides[outer_axes - 1] == run))
    run *= view[--outer_axes];

  const int64_t runs = view.count() / run;
  for (int64_t i = 0; i < runs; ++i, packed += run * element) {
    char* stored = base;
    int64_t rest = i;
    for (int axis = outer_axes - 1; axis >= 0; rest /= view.shape.sizes[axis--])
      stored += rest % view.shape.sizes[axis] * view.strides.sizes[axis] * element;
    std::memcpy(to_device ? stored : packed, to_device ? packed : stored, run * element);
  }
}

template <typename To, typename From, typename Convert>
std::vector<To> load_as(const Tensor& view, Convert convert) {
  std::string raw = view.bytes();
  std::vector<To> values(view.count());
  const auto* stored = reinterpret_cast<const From*>(raw.data());
  std::transform(stored, stored + values.size(), values.begin(), convert);
  return values;
}

template <typename To, typename From, typename Convert>
void store_as(const Tensor& view, const std::vector<From>& values, Convert convert) {
  std::string raw(values.size() * sizeof(To), 0);
  std::transform(values.begin(), values.end(), reinterpret_cast<To*>(raw.data()), convert);
  view.store(raw);
}

[[noreturn]] void no_arithmetic(Type type) {
  fail(kKernelFault, "this use of %s is not modelled", name_of(type));
}

struct TypeFacts {
  Type type;
  int64_t size;
  const char* name;
};

TypeFacts facts_of(Type type) {
  static constexpr TypeFacts kAll[] = {
      {kF32, 4, "f32"},     {kF16, 2, "f16"},     {kInt8, 1, "int8"},     {kInt32, 4, "int32"},
      {kUint8, 1, "uint8"}, {kInt64, 8, "int64"}, {kUint64, 8, "uint64"}, {kF64, 8, "f64"},
      {kBool, 1, "bool"},   {kBf16, 2, "bf16"},   {kFp8E5M2, 1, "fp8"},   {kFp8E4M3, 1, "fp8"},
  };
  for (const TypeFacts& facts : kAll)
    if (facts.type == type) return facts;
  return {type, 0, "an unknown type"};
}

std::string list_of(const Shape& shape) {
  std::string list = "[";
  for (int axis = 0; axis < shape.rank; ++axis)
    list += text("%s%" PRId64, axis == 0 ? "" : ", ", shape[axis]);
  return list + "]";
}

}  // namespace

int64_t size_of(Type type) { return facts_of(type).size; }
const char* name_of(Type type) { return facts_of(type).name; }

void round_to(Type type, Floats& values) {
  if (type == kBf16)
    for (float& value : values) value = bf16_value(bf16_bits(value));
  if (type == kF16)
    for (float& value : values) value = f16_value(f16_bits(value));
}

Shape::Shape(const int64_t* values, size_t count) : rank(static_cast<int>(count)) {
  if (count > kMostAxes) fail(kOperatorInvalid, "a shape has %zu axes", count);
  std::copy_n(values, count, sizes);
}

int Shape::index(int64_t axis) const {
  if (axis < -rank || axis >= rank)
    fail(kOperatorInvalid, "%s has no axis %" PRId64, list_of(*this).c_str(), axis);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

int64_t Shape::count() const {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) product *= sizes[axis];
  return product;
}

Shape Shape::with(int64_t axis, int64_t size) const {
  Shape result = *this;
  result.sizes[index(axis)] = size;
  return result;
}

Shape Shape::without(int64_t axis) const {
  Shape result = *this;
  std::copy(sizes + index(axis) + 1, sizes + rank, result.sizes + index(axis));
  --result.rank;
  return result;
}

Shape Shape::dense_strides() const {
  Shape result = *this;
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) result.sizes[axis] = stride;
  return result;
}

bool Shape::operator==(const Shape& other) const {
  return rank == other.rank && std::equal(sizes, sizes + rank, other.sizes);
}

bool Tensor::is_any(std::initializer_list<Type> types) const {
  return std::find(types.begin(), types.end(), type) != types.end();
}

bool Tensor::contiguous() const {
  const Shape dense = shape.dense_strides();
  for (int axis = 0; axis < rank(); ++axis)
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return count() == 0;
  return true;
}

int64_t Tensor::span_bytes() const {
  if (count() == 0) return 0;
  if (format == kNz) return storage.count() * size_of(type);
  int64_t last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * size_of(type);
}

std::string Tensor::describe() const {
  std::string words = name_of(type) + list_of(shape);
  if (!contiguous()) words += " strides " + list_of(strides);
  if (format == kNz) words += " NZ " + list_of(storage);
  return words;
}

Tensor Tensor::slice(int64_t axis, int64_t first, int64_t length) const {
  if (first < 0 || length < 0 || first + length > shape[axis]) {
    fail(kKernelFault, "%" PRId64 " from index %" PRId64 " lie outside axis %" PRId64 " of %s",
         length, first, axis, describe().c_str());
  }
  Tensor part = *this;
  part.shape = shape.with(axis, length);
  part.address += first * strides[axis] * size_of(type);
  return part;
}

Tensor Tensor::select(int64_t axis, int64_t position) const {
  Tensor part = slice(axis, position, 1);
  part.shape = shape.without(axis);
  part.strides = strides.without(axis);
  if (format == kNz) {  // only an axis before the tiles can be selected
    part.storage = storage.without(0);
    part.address = address + position * part.span_bytes();
  }
  return part;
}

Tensor Tensor::swap_axes(int64_t one, int64_t other) const {
  Tensor swapped = *this;
  swapped.shape = shape.with(one, shape[other]).with(other, shape[one]);
  swapped.strides = strides.with(one, strides[other]).with(other, strides[one]);
  return swapped;
}

Tensor Tensor::broadcast_to(const Shape& target) const {
  bool fits = rank() <= target.rank;
  Tensor wide = *this;
  wide.shape = wide.strides = target;
  for (int axis = -target.rank; axis < 0; ++axis) {
    const bool repeats = axis < -rank() || shape[axis] == 1;
    fits = fits && (repeats || shape[axis] == target[axis]);
    wide.strides = wide.strides.with(axis, repeats ? 0 : strides[axis]);
  }
  if (!fits)
    fail(kOperatorInvalid, "%s does not broadcast to %s", describe().c_str(),
         list_of(target).c_str());
  return wide;
}

std::string Tensor::bytes() const {
  std::string raw(count() * size_of(type), 0);
  transfer(*this, raw.data(), false);
  return raw;
}

Floats Tensor::floats() const {
  if (type == kF32) return load_as<float, float>(*this, std::identity());
  if (type == kBf16)
    return load_as<float, uint16_t>(*this, [](uint16_t bits) { return bf16_value(bits); });
  if (type == kF16) return load_as<float, uint16_t>(*this, f16_value);
  const Ints values = ints();
  return {values.begin(), values.end()};
}

Ints Tensor::ints() const {
  if (type == kInt8) return load_as<int64_t, int8_t>(*this, std::identity());
  if (is_any({kUint8, kBool})) return load_as<int64_t, uint8_t>(*this, std::identity());
  if (type == kInt32) return load_as<int64_t, int32_t>(*this, std::identity());
  if (is_any({kInt64, kUint64})) return load_as<int64_t, int64_t>(*this, std::identity());
  no_arithmetic(type);
}

void Tensor::store(const std::string& values) const {
  if (std::ssize(values) != count() * size_of(type))
    fail(kKernelFault, "%zu bytes do not fill %s", values.size(), describe().c_str());
  transfer(*this, const_cast<char*>(values.data()), true);
}

void Tensor::store(const Floats& values) const {
  if (type == kF32) return store_as<float>(*this, values, std::identity());
  if (type == kBf16)
    return store_as<uint16_t>(*this, values, [](float value) { return bf16_bits(value); });
  if (type == kF16) return store_as<uint16_t>(*this, values, f16_bits);
  Ints rounded(values.size());
  for (size_t i = 0; i < values.size(); ++i)
    rounded[i] = type == kBool ? values[i] != 0 : std::llrint(values[i]);
  store(rounded);
}

void Tensor::store(const Ints& values) const {
  if (is_any({kInt8, kUint8, kBool})) return store_as<int8_t>(*this, values, std::identity());
  if (type == kInt32) return store_as<int32_t>(*this, values, std::identity());
  if (is_any({kInt64, kUint64})) return store_as<int64_t>(*this, values, std::identity());
  if (is_float(type)) return store(Floats(values.begin(), values.end()));
  no_arithmetic(type);
}

void Tensor::fill_with_poison() const {
  if (contiguous()) return poison(address, span_bytes());
  store(std::string(count() * size_of(type), static_cast<char>(kPoison)));
}

}  // namespace stand_in
