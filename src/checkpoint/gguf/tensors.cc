#include "checkpoint/gguf/tensors.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "base/text.h"
#include "checkpoint/gguf/ggml_types.h"
#include "checkpoint/stored_rows.h"
#include "sluice/error.h"

namespace sluice::gguf {
namespace {

class BlockRows : public RowSource {
 public:
  // `factors` holds F32 scales for equal runs of rows, where the type has them apart.
  BlockRows(StoredTensor tensor, const GgmlType& type, int64_t rows,
            std::optional<StoredTensor> factors)
      : tensor_(std::move(tensor)), type_(type), rows_(rows), factors_(std::move(factors)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    const int64_t stride = tensor_.bytes / rows_;
    const int64_t offset = tensor_.offset + first_row * stride;
    const auto cols = static_cast<int>(tensor_.shape.back());
    const int row_scales = type_.scaling.per_row(cols);
    auto* const out = static_cast<uint8_t*>(values);
    if (type_.decode == nullptr) {
      tensor_.shard->read(offset, count * stride, values);
      if (type_.dtype != DType::kFp8) return;
      check_fp8(tensor_, out, count * stride);
      std::fill_n(scales, count, 1);
    } else {
      const auto stored = std::make_unique_for_overwrite<uint8_t[]>(count * stride + cols);
      uint8_t* const codes = &stored[count * stride];
      tensor_.shard->read(offset, count * stride, stored.get());
      for (int64_t row = 0; row < count; ++row) {
        decode_row(&stored[row * stride], cols, codes, scales + row * row_scales);
        pack_codes(type_.dtype, codes, cols, out + row * row_bytes(type_.dtype, cols));
      }
    }
    for (int64_t row = 0; row < count; ++row)
      finish_scales(first_row + row, std::span(scales + row * row_scales, row_scales));
  }

  void prefetch(int64_t first_row, int count) const override {
    tensor_.prefetch(first_row, count, rows_);
  }

 private:
  void decode_row(const uint8_t* block, int cols, uint8_t* codes, float* scales) const {
    const int per_group = type_.scaling.per_group();
    for (int first = 0; first < cols; first += type_.block_cols) {
      type_.decode(block, codes + first, scales);
      block += type_.block_bytes;
      scales += per_group;
    }
  }

  void finish_scales(int64_t row, std::span<float> scales) const {
    float factor = 1;
    if (factors_) {
      const int64_t index = row / (rows_ / (factors_->bytes / 4));
      factors_->shard->read(factors_->offset + 4 * index, 4, &factor);
    }
    const int per_group = type_.scaling.per_group();
    for (size_t first = 0; first < scales.size(); first += per_group) {
      scales[first] *= factor;
      if (std::isfinite(scales[first]) &&
          std::isfinite(scales[first + type_.scaling.per_subgroup() - 1]))
        continue;
      refuse_tensor(tensor_, concat("has a scale that is not finite at row ", row));
    }
  }

  StoredTensor tensor_;
  const GgmlType& type_;
  int64_t rows_;
  std::optional<StoredTensor> factors_;
};

// Writers differ in which axes of length 1 they keep.
Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

const StoredTensor* Tensors::take_if_present(const std::string& name) {
  const auto found = file_.tensors.find(name);
  if (found == file_.tensors.end()) return nullptr;
  taken_.insert(name);
  return &found->second;
}

Weight Tensors::take(const std::string& name, const Shape& shape, Role role) {
  const StoredTensor* found = take_if_present(name);
  if (found == nullptr)
    throw CheckpointError(concat("tensor ", name, " is missing from ", file_.name));
  const GgmlType& type = ggml_type_named(found->dtype);
  if (squeezed(found->shape) != squeezed(shape) || shape.back() % type.block_cols != 0) {
    refuse_tensor(*found, concat("has shape [", join(found->shape),
                                 "]; the file's metadata implies [", join(shape), ']'));
  }
  const int64_t rows =
      std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());

  std::optional<StoredTensor> factors;
  if (type.name == "NVFP4" || type.dtype == DType::kFp8) {
    const std::string module = name.substr(0, name.rfind('.'));
    take_if_present(module + ".input_scale");
    if (const StoredTensor* scales = take_if_present(module + ".scale")) {
      if (scales->dtype != "F32" || scales->bytes == 0 || rows % (scales->bytes / 4) != 0)
        refuse_tensor(*scales, "must hold an F32 for the whole matrix, or for each expert or row");
      factors = *scales;
    }
  }

  Weight weight;
  weight.name = name;
  weight.role = role;
  weight.files_version = files_version_;
  weight.rows = static_cast<int>(rows);
  weight.cols = static_cast<int>(shape.back());
  weight.stored = weight.format = type.dtype;
  weight.stored_scaling = type.scaling;
  if (type.decode != nullptr) weight.ggml_type = &type;
  StoredTensor tensor = *found;
  tensor.shape = shape;
  weight.source = std::make_shared<BlockRows>(std::move(tensor), type, rows, std::move(factors));
  return weight;
}

std::vector<int64_t> Tensors::take_integers(const std::string& name, int count) {
  const Fields metadata = file_.fields();
  const Json* list = metadata.find(name);
  if (list == nullptr || !list->is_array() || std::ssize(*list) != count ||
      !std::ranges::all_of(*list, &Json::is_number_integer))
    metadata.refuse(name, concat("expected a list of ", count, " integers"));
  return list->get<std::vector<int64_t>>();
}

void Tensors::check_all_taken(const ModelSpec& spec) const {
  for (const auto& [name, tensor] : file_.tensors) {
    const bool drafts = spec.declares_draft_head && name.starts_with("blk.") &&
                        std::strtol(&name[4], nullptr, 10) >= std::ssize(spec.layers);
    if (taken_.contains(name) || drafts) continue;
    refuse_tensor(tensor,
                  "has no place in the model that the metadata describes, so the file needs "
                  "something that is not implemented");
  }
}

}  // namespace sluice::gguf
