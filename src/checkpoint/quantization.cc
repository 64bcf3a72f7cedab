#include "checkpoint/quantization.h"

#include "base/text.h"
#include "checkpoint/model_config.h"
#include "checkpoint/safetensors.h"

namespace sluice {
namespace {

constexpr const char* kImplemented =
    "sluice reads BF16, F16, F32 and dynamic W8A8 INT8 (ModelSlim or compressed-tensors); "
    "download one of those, such as the BF16 release, which --quantize w8a8 converts on loading";

bool is_set(const Fields& fields, const std::string& key) {
  const Json* value = fields.find(key);
  if (value == nullptr) return false;
  return value->is_string() ? !fields.text(key).empty() : *value != false && !value->empty();
}

void check_modelslim(const Fields& description) {
  for (const auto& item : description.json().items()) {
    const bool names_tensor = item.key().find('.') != std::string::npos;
    if (names_tensor && item.value() != "FLOAT" && item.value() != "W8A8_DYNAMIC") {
      description.refuse(item.key(), kImplemented);
    }
  }
  if (description.number("group_size", 0) > 0) {
    description.refuse("group_size", "only per-channel scales are implemented");
  }
  for (const char* key : {"kv_cache_type", "kv_quant_type", "fa_quant_type", "is_rot_used"}) {
    if (is_set(description, key)) description.refuse(key, "that is not implemented");
  }
  for (const char* key : {"optional", "metadata"}) {
    if (description.has(key) && description.object(key).has("quarot")) {
      description.object(key).refuse("quarot", "rotated checkpoints are not implemented");
    }
  }
}

void check_symmetric_int8(const Fields& scheme) {
  if (scheme.text("type", "int") != "int") scheme.refuse("type", kImplemented);
  if (scheme.number("num_bits", 8) != 8) scheme.refuse("num_bits", kImplemented);
  if (!scheme.flag("symmetric", true)) {
    scheme.refuse("symmetric", "only symmetric INT8 is implemented");
  }
}

void check_compressed_tensors(const Fields& config) {
  for (const char* key : {"kv_cache_scheme", "transform_config"}) {
    if (is_set(config, key)) config.refuse(key, "that is not implemented");
  }
  const Fields groups = config.object("config_groups");
  for (const auto& item : groups.json().items()) {
    const Fields group = groups.object(item.key());
    const Fields weights = group.object("weights");
    check_symmetric_int8(weights);
    const std::string strategy = weights.text("strategy", "channel");
    if (strategy != "channel" && strategy != "tensor") {
      weights.refuse("strategy", "only channel and tensor scales are implemented");
    }
    if (group.has("output_activations"))
      group.refuse("output_activations", "that is not implemented");
    if (!group.has("input_activations")) group.refuse("input_activations", kImplemented);
    const Fields activations = group.object("input_activations");
    check_symmetric_int8(activations);
    if (!activations.flag("dynamic", false)) activations.refuse("dynamic", kImplemented);
    if (activations.text("strategy", "token") != "token") {
      activations.refuse("strategy", "only per-token activation scales are implemented");
    }
  }
  const std::string format = config.text("format", "int-quantized");
  if (format != "int-quantized" && format != "naive-quantized" && format != "mixed-precision") {
    config.refuse("format", kImplemented);
  }
}

}  // namespace

DeclaredQuantization::DeclaredQuantization(const std::filesystem::path& folder,
                                           const Fields& config) {
  for (const auto& file : find_files(folder, "quant_model_description", ".json")) {
    modelslim_types_ = read_json_object(file);
    check_modelslim(Fields(modelslim_types_, file.string() + ": "));
  }
  for (const Fields& holder : {config, text_config(config)}) {
    if (!is_set(holder, "quantization_config")) continue;
    const Fields declared = holder.object("quantization_config");
    if (declared.text("quant_method") != "compressed-tensors") {
      declared.refuse("quant_method", kImplemented);
    }
    check_compressed_tensors(declared);
    int8_linears_ = true;
  }
}

bool DeclaredQuantization::lists_as_int8(const std::string& tensor) const {
  const auto type = modelslim_types_.find(tensor);
  return type != modelslim_types_.end() && *type == "W8A8_DYNAMIC";
}

}  // namespace sluice
