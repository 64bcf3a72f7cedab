#include "checkpoint/stored_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

[[noreturn]] void refuse(const StoredTensor& tensor, const std::string& problem) {
  throw CheckpointError(concat("tensor ", tensor.name, " in ", tensor.shard->name(), ' ', problem));
}

DType dtype_of(const StoredTensor& tensor, bool may_be_int8) {
  if (tensor.dtype == "BF16") return DType::kBf16;
  if (tensor.dtype == "F16") return DType::kF16;
  if (tensor.dtype == "F32") return DType::kF32;
  if (tensor.dtype == "I8" && may_be_int8) return DType::kInt8;
  refuse(tensor, concat("has dtype ", tensor.dtype, "; expected BF16, F16",
                        may_be_int8 ? ", F32 or I8" : " or F32"));
}

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

// Values `first` to `first + count` of a tensor with one value per row, or one for all rows.
void read_per_row(const StoredTensor& tensor, int64_t first, int count, float* out) {
  const DType dtype = dtype_of(tensor, /*may_be_int8=*/true);
  const int64_t width = dtype_bytes(dtype);
  const bool shared = tensor.bytes == width;
  const int stored = shared ? 1 : count;
  std::vector<std::byte> bytes(stored * width);
  tensor.shard->read(tensor.offset + (shared ? 0 : first * width), stored * width, bytes.data());
  to_floats(dtype, bytes.data(), stored, out);
  std::fill(out + stored, out + count, out[0]);
}

class FileRows : public RowSource {
 public:
  FileRows(StoredTensor values, int64_t row_bytes, std::optional<StoredTensor> scales,
           std::vector<StoredTensor> zero_points)
      : values_(std::move(values)),
        row_bytes_(row_bytes),
        scales_(std::move(scales)),
        zero_points_(std::move(zero_points)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    values_.shard->read(values_.offset + first_row * row_bytes_, count * row_bytes_, values);
    if (!scales_) return;
    for (const StoredTensor& zero_points : zero_points_) {
      read_per_row(zero_points, first_row, count, scales);
      if (std::any_of(scales, scales + count, [](float value) { return value != 0; })) {
        refuse(zero_points, "is not all zero; only symmetric INT8 is implemented");
      }
    }
    read_per_row(*scales_, first_row, count, scales);
    for (int row = 0; row < count; ++row) {
      if (!std::isfinite(scales[row])) {
        refuse(*scales_, concat("is not finite at row ", first_row + row));
      }
    }
  }

 private:
  StoredTensor values_;
  int64_t row_bytes_;
  std::optional<StoredTensor> scales_;
  std::vector<StoredTensor> zero_points_;
};

// The vision tower, the draft head, and the RoPE tables that old checkpoints saved.
bool is_outside_text_model(const std::string& name) {
  constexpr std::array kPrefixes = {"model.visual.", "visual.", "mtp.", "model.mtp."};
  return name.ends_with("rotary_emb.inv_freq") ||
         std::ranges::any_of(kPrefixes,
                             [&](const char* prefix) { return name.starts_with(prefix); });
}

}  // namespace

const StoredTensor& StoredTensors::take_tensor(const std::string& name) {
  const auto found = index_.find(name);
  if (found == index_.end())
    throw CheckpointError(concat("tensor ", name, " is missing from the checkpoint"));
  taken_.insert(name);
  return found->second;
}

StoredTensor StoredTensors::take_companion(const std::string& name, int64_t rows) {
  const StoredTensor& tensor = take_tensor(name);
  const DType dtype = dtype_of(tensor, /*may_be_int8=*/!name.ends_with("_scale"));
  const int64_t count = tensor.bytes / dtype_bytes(dtype);
  const bool per_row = count == rows && (tensor.shape.size() < 2 || tensor.shape.back() == 1);
  if (!per_row && count != 1) {
    refuse(tensor, concat("has shape [", join(tensor.shape), "]; expected [", rows, ", 1]"));
  }
  return tensor;
}

Weight StoredTensors::take(const std::string& name, const Shape& shape, Role role) {
  const StoredTensor& tensor = take_tensor(name);
  const DType dtype = dtype_of(tensor, /*may_be_int8=*/role != Role::kVector);
  if (tensor.shape != shape) {
    refuse(tensor,
           concat("has shape [", join(tensor.shape), "]; config.json implies [", join(shape), ']'));
  }
  const int64_t cols = shape.back();
  const int64_t rows = element_count(shape) / cols;

  std::optional<StoredTensor> scales;
  std::vector<StoredTensor> zero_points;
  if (dtype == DType::kInt8) {
    scales = take_companion(name + "_scale", rows);
    for (const char* suffix : {"_offset", "_zero_point"}) {
      if (has(name + suffix)) zero_points.push_back(take_companion(name + suffix, rows));
    }
  } else if (declared_.lists_as_int8(name) || has(name + "_scale")) {
    refuse(tensor, concat("has dtype ", tensor.dtype, ", but a quantised weight must be I8"));
  }

  Weight weight;
  weight.name = name;
  weight.role = role;
  weight.rows = static_cast<int>(rows);
  weight.cols = static_cast<int>(cols);
  weight.stored = weight.format = dtype;
  weight.source = std::make_shared<FileRows>(tensor, cols * dtype_bytes(dtype), std::move(scales),
                                             std::move(zero_points));
  return weight;
}

void StoredTensors::check_all_taken() const {
  for (const auto& [name, tensor] : index_) {
    if (!taken_.contains(name) && !is_outside_text_model(name)) {
      refuse(tensor,
             "has no place in the model that config.json describes, so the checkpoint "
             "needs something that is not implemented, or has the wrong config");
    }
  }
}

}  // namespace sluice
