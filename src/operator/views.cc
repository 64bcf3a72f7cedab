#include "operator/views.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/text.h"

namespace sluice {
namespace {

constexpr int64_t kMaxWidth = 1 << 16;  // beyond it, an INT8 sum could overflow
constexpr int kMaxExperts = 1 << 15;

bool is_float(ElementType type) {
  return type == ElementType::kBf16 || type == ElementType::kF16 || type == ElementType::kF32;
}

// For floats and INT8.
DType dtype_of(ElementType type) {
  constexpr std::array kDTypes = {DType::kBf16, DType::kF16, DType::kF32, DType::kInt8};
  return kDTypes.at(static_cast<int>(type));
}

int64_t element_bytes(ElementType type) {
  constexpr std::array kBytes = {2, 2, 4, 1, 4, 8};
  return kBytes.at(static_cast<int>(type));
}

int64_t stride_bytes(const TensorView& view, size_t axis) {
  int64_t stride = element_bytes(view.type);
  if (!view.strides.empty()) return stride * view.strides[axis];
  for (size_t later = axis + 1; later < view.shape.size(); ++later) stride *= view.shape[later];
  return stride;
}

const std::byte* address_of(const TensorView& view, int64_t index) {
  return static_cast<const std::byte*>(view.data) + index * stride_bytes(view, 0);
}

TensorView entry_of(const TensorView& view, int64_t index) {
  TensorView entry = view;
  entry.data = address_of(view, index);
  entry.shape.erase(entry.shape.begin());
  if (!entry.strides.empty()) entry.strides.erase(entry.strides.begin());
  return entry;
}

int64_t id_at(const TensorView& ids, int64_t token, int k) {
  const void* id = address_of(ids, token) + k * stride_bytes(ids, 1);
  return ids.type == ElementType::kInt32 ? *static_cast<const int32_t*>(id)
                                         : *static_cast<const int64_t*>(id);
}

class ViewedRows : public RowSource {
 public:
  explicit ViewedRows(MatrixView matrix) : matrix_(std::move(matrix)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    const TensorView& view = matrix_.values;
    const int64_t size = element_bytes(view.type);
    const int64_t step = stride_bytes(view, 1);
    const int64_t cols = view.shape[1];
    auto* out = static_cast<std::byte*>(values);
    for (int row = 0; row < count; ++row, out += cols * size) {
      const std::byte* in = address_of(view, first_row + row);
      if (step == size) {
        std::memcpy(out, in, cols * size);
      } else {
        for (int64_t i = 0; i < cols; ++i) std::memcpy(out + i * size, in + i * step, size);
      }
      if (matrix_.scales) read_row(*matrix_.scales, first_row + row, std::span(scales + row, 1));
    }
  }

 private:
  MatrixView matrix_;
};

void require_axes(const std::string& name, const TensorView& view, size_t axes, const char* names) {
  if (view.shape.size() == axes && std::ranges::min(view.shape) >= 0) return;
  throw RequestError(concat(name, " has the shape [", join(view.shape), "], not [", names, "]"));
}

void require_shape(const std::string& name, const TensorView& view, const Shape& shape) {
  if (view.shape != shape) {
    throw RequestError(
        concat(name, " has the shape [", join(view.shape), "], not [", join(shape), "]"));
  }
  if (!view.strides.empty() && view.strides.size() != shape.size()) {
    throw RequestError(name + " needs a stride for each axis, or none");
  }
  if (view.data == nullptr && std::ranges::count(shape, 0) == 0) {
    throw RequestError(name + " has no data");
  }
  if (reinterpret_cast<uintptr_t>(view.data) % element_bytes(view.type) != 0) {
    throw RequestError(name + " is not aligned to the size of its elements");
  }
}

void require_floats(const std::string& name, const TensorView& view, const Shape& shape) {
  if (!is_float(view.type)) throw RequestError(name + " must be bf16, f16 or f32");
  require_shape(name, view, shape);
}

int count_within(const char* name, int64_t count, int64_t limit) {
  if (count >= 1 && count <= limit) return static_cast<int>(count);
  throw RequestError(concat(name, " is ", count, "; it must be from 1 to ", limit));
}

void check_matrix(const std::string& name, const MatrixView& matrix, Shape stack, int rows,
                  int cols) {
  const bool is_int8 = matrix.values.type == ElementType::kInt8;
  if (!is_int8 && !is_float(matrix.values.type)) {
    throw RequestError(name + " must be bf16, f16, f32 or int8");
  }
  if (is_int8 != matrix.scales.has_value()) {
    throw RequestError(name + (is_int8 ? " is int8, so it needs scales" : " needs no scales"));
  }
  stack.push_back(rows);
  if (is_int8) require_floats("the scale of " + name, *matrix.scales, stack);
  stack.push_back(cols);
  require_shape(name, matrix.values, stack);
}

void check_ffn(const std::string& prefix, const FfnView& ffn, const Shape& stack, int width,
               int hidden_size) {
  check_matrix(prefix + "gate", ffn.gate, stack, width, hidden_size);
  check_matrix(prefix + "up", ffn.up, stack, width, hidden_size);
  check_matrix(prefix + "down", ffn.down, stack, hidden_size, width);
}

// Describes one matrix of a stack, which can be read only once it is given a source.
Weight weight_like(const std::string& name, const MatrixView& matrix, Role role,
                   Quantize quantize) {
  const Shape& shape = matrix.values.shape;
  Weight weight;
  weight.name = name;
  weight.role = role;
  weight.rows = static_cast<int>(shape[shape.size() - 2]);
  weight.cols = static_cast<int>(shape.back());
  weight.stored = dtype_of(matrix.values.type);
  weight.format = quantized_format(weight, quantize);
  return weight;
}

FfnWeights ffn_like(const std::string& name, const FfnView& ffn, Role role, Quantize quantize) {
  return {weight_like(name + ".gate", ffn.gate, role, quantize),
          weight_like(name + ".up", ffn.up, role, quantize),
          weight_like(name + ".down", ffn.down, role, quantize)};
}

void read_from(const FfnView& ffn, FfnWeights& weights) {
  weights.gate.source = std::make_shared<ViewedRows>(ffn.gate);
  weights.up.source = std::make_shared<ViewedRows>(ffn.up);
  weights.down.source = std::make_shared<ViewedRows>(ffn.down);
}

FfnView entry_of(FfnView stack, int index) {
  for (MatrixView* matrix : {&stack.gate, &stack.up, &stack.down}) {
    matrix->values = entry_of(matrix->values, index);
    if (matrix->scales) matrix->scales = entry_of(*matrix->scales, index);
  }
  return stack;
}

}  // namespace

DescribedLayer describe_layer(const MoeLayerView& layer, ExpertRange local, Quantize quantize) {
  const TensorView& gate = layer.routed.gate.values;
  require_axes("gate", gate, 3, "experts, width, hidden size");
  DescribedLayer described;
  MoeSpec& spec = described.spec;
  spec.experts = count_within("the number of experts", layer.experts, kMaxExperts);
  spec.top_k = count_within("top_k", layer.top_k, spec.experts);
  spec.width = count_within("the experts' width", gate.shape[1], kMaxWidth);
  described.hidden_size = count_within("the hidden size", gate.shape[2], kMaxWidth);

  const int64_t given = gate.shape[0];
  if (given != spec.experts && given != local.end - local.begin) {
    throw RequestError(concat("gate holds ", given, " experts, which is neither all ", spec.experts,
                              " nor this rank's ", local.end - local.begin));
  }
  check_ffn("", layer.routed, {given}, spec.width, described.hidden_size);
  const int first_given = given == spec.experts ? 0 : local.begin;
  for (int expert = 0; expert < spec.experts; ++expert) {
    FfnWeights& weights = described.weights.experts.emplace_back(
        ffn_like(concat("experts.", expert), layer.routed, Role::kExperts, quantize));
    if (expert >= local.begin && expert < local.end) {
      read_from(entry_of(layer.routed, expert - first_given), weights);
    }
  }

  if (layer.shared) {
    const TensorView& shared_gate = layer.shared->gate.values;
    require_axes("the shared gate", shared_gate, 2, "width, hidden size");
    spec.shared_width = count_within("the shared expert's width", shared_gate.shape[0], kMaxWidth);
    check_ffn("the shared ", *layer.shared, {}, spec.shared_width, described.hidden_size);
    described.weights.shared = ffn_like("shared", *layer.shared, Role::kSharedExpert, quantize);
    read_from(*layer.shared, described.weights.shared);
  }
  return described;
}

int64_t check_tokens(const MoeTokens& tokens, const MoeSpec& spec, int hidden_size) {
  require_axes("hidden", tokens.hidden, 2, "tokens, hidden size");
  const int64_t count = tokens.hidden.shape[0];
  if (count > 0) count_within("the number of tokens", count, 1 << 30);
  require_floats("hidden", tokens.hidden, {count, hidden_size});
  require_floats("weights", tokens.weights, {count, spec.top_k});
  if (tokens.shared_weights) {
    if (spec.shared_width == 0) throw RequestError("shared_weights needs a shared expert");
    require_floats("shared_weights", *tokens.shared_weights, {count});
  }

  const TensorView& ids = tokens.expert_ids;
  if (ids.type != ElementType::kInt32 && ids.type != ElementType::kInt64) {
    throw RequestError("expert_ids must be int32 or int64");
  }
  require_shape("expert_ids", ids, {count, spec.top_k});
  for (int64_t token = 0; token < count; ++token) {
    for (int k = 0; k < spec.top_k; ++k) {
      const int64_t id = id_at(ids, token, k);
      if (id >= -1 && id < spec.experts) continue;
      throw RequestError(concat("expert_ids[", token, ", ", k, "] is ", id,
                                "; it must be from -1 to ", spec.experts - 1));
    }
  }
  return count;
}

void read_row(const TensorView& view, int64_t row, std::span<float> out) {
  const DType dtype = dtype_of(view.type);
  const std::byte* in = address_of(view, row);
  const int64_t step = stride_bytes(view, view.shape.size() - 1);
  if (step == dtype_bytes(dtype)) return to_floats(dtype, in, std::ssize(out), out.data());
  for (int64_t i = 0; i < std::ssize(out); ++i) to_floats(dtype, in + i * step, 1, &out[i]);
}

void read_row(const TensorView& view, int64_t row, std::span<int32_t> out) {
  for (int i = 0; i < std::ssize(out); ++i) out[i] = static_cast<int32_t>(id_at(view, row, i));
}

}  // namespace sluice
