#include "checkpoint/stored_tensors.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "checkpoint/matrix_formats.h"
#include "checkpoint/tensor_names.h"

namespace sluice {

StoredTensors::StoredTensors(TensorIndex index, const DeclaredQuantization& declared)
    : index_(std::move(index)), declared_(declared) {
  for (const auto& [name, tensor] : index_) {
    if (is_outside_text_model(name)) continue;
    if (name.find(".lora_A.") != std::string::npos) {
      refuse_tensor(tensor, "belongs to a LoRA adapter; merge the adapter into the model first");
    }
    if (name.ends_with(".div.mul_scale") || name.ends_with(".pre_quant_scale") ||
        name.ends_with("norm.bias")) {
      refuse_tensor(tensor,
                    "comes from smoothing that was not folded into the weights, which is not "
                    "implemented; download a release without it");
    }
  }
}

bool StoredTensors::has(const std::string& name) const {
  return std::ranges::any_of(stored_names(name),
                             [&](const std::string& stored) { return index_.contains(stored); });
}

Weight StoredTensors::take(const std::string& name, const Shape& shape, Role role) {
  const auto take_tensor = [&](const std::string& wanted) -> const StoredTensor* {
    const auto found = index_.find(wanted);
    if (found == index_.end()) return nullptr;
    taken_.insert(wanted);
    return &found->second;
  };
  StoredMatrix matrix = describe_matrix(name, shape, role != Role::kVector, declared_, take_tensor);

  Weight weight;
  weight.name = name;
  weight.role = role;
  weight.files_version = files_version_;
  weight.rows = static_cast<int>(matrix.rows);
  weight.cols = matrix.cols;
  weight.stored = weight.format = matrix.dtype;
  weight.stored_scaling = matrix.scaling;
  weight.is_transposed = matrix.is_transposed();
  weight.remark = matrix.remark;
  if (is_quantized(matrix.dtype) && declared_.rotation() > 0 && role != Role::kNgramTable) {
    weight.stored_rotation = weight.rotation = declared_.rotation();
    if (weight.cols % weight.rotation != 0) {
      refuse_tensor(matrix.values, concat("has ", weight.cols,
                                          " inputs, which transform_config "
                                          "cannot rotate in blocks of ",
                                          weight.rotation));
    }
  }
  weight.source = read_rows_of(std::move(matrix));
  return weight;
}

std::vector<int64_t> StoredTensors::take_integers(const std::string& name, int count) {
  const auto found = index_.find(name);
  if (found == index_.end()) return {};
  taken_.insert(name);
  const StoredTensor& tensor = found->second;
  if (tensor.dtype != "I64" || tensor.shape != Shape{count})
    refuse_tensor(tensor, concat("must hold ", count, " values of I64"));
  std::vector<int64_t> values(count);
  tensor.shard->read(tensor.offset, tensor.bytes, values.data());
  return values;
}

void StoredTensors::check_all_taken() const {
  for (const auto& [name, tensor] : index_) {
    if (!is_taken(name) && !is_outside_text_model(name)) {
      refuse_tensor(tensor,
                    "has no place in the model that config.json describes, so the checkpoint "
                    "needs something that is not implemented, or has the wrong config");
    }
  }
}

}  // namespace sluice
