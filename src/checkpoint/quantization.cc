#include "checkpoint/quantization.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "base/text.h"
#include "checkpoint/model_config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_names.h"

namespace sluice {
namespace {

constexpr const char* kImplemented =
    "sluice reads floats, W8A8, W4A8, FP8, MXFP8, MXFP4, NVFP4, and 4-bit or 8-bit weights from "
    "GPTQ, AWQ, AutoRound or compressed-tensors; download one of those, a GGUF, or the BF16 "
    "release, which --quantize converts on loading";
constexpr const char* kNoActivationOrdering =
    "activation ordering by group is not implemented; download a release without it";
constexpr Scaling kMxScaling = {.group = kScaleBlock, .type = ScaleType::kE8m0};

struct ModelSlimType {
  std::string_view name;
  DType dtype;
  Scaling scaling;
};

constexpr std::array<ModelSlimType, 8> kModelSlimTypes = {{
    {"W8A8_DYNAMIC", DType::kInt8, {}},
    {"W8A8", DType::kInt8, {}},
    {"W8A8_MIX", DType::kInt8, {}},
    {"W4A8_DYNAMIC", DType::kW4a8, {}},
    {"WFP8AFP8_DYNAMIC", DType::kFp8, {}},
    {"W8A8_MXFP8", DType::kFp8, kMxScaling},
    {"W4A4_MXFP4", DType::kFp4, kMxScaling},
    {"W4A8_MXFP", DType::kFp4, kMxScaling},
}};

const ModelSlimType* find_modelslim_type(const std::string& name) {
  const auto found = std::ranges::find(kModelSlimTypes, name, &ModelSlimType::name);
  return found == kModelSlimTypes.end() ? nullptr : &*found;
}

bool is_set(const Fields& fields, const std::string& key) {
  const Json* value = fields.find(key);
  if (value == nullptr) return false;
  return value->is_string() ? !fields.text(key).empty() : *value != false && !value->empty();
}

// 0 if a row has one scale.
int read_group_size(const Fields& fields) {
  const int group = std::max(0, fields.integer("group_size", -1, 1 << 20, 0));
  if (group != 0 && (group < kScaleBlock || !std::has_single_bit(static_cast<unsigned>(group)))) {
    fields.refuse("group_size", "only groups of 32, 64, 128 and so on are implemented");
  }
  return group;
}

int read_block_size(const Fields& fields, const std::string& key) {
  if (fields.indices(key) != std::vector{128, 128}) {
    fields.refuse(key, "only blocks of 128 x 128 are implemented");
  }
  return 128;
}

bool is_int8(const Fields& scheme) {
  return scheme.text("type", "int") == "int" && scheme.number("num_bits", 8) == 8;
}

DType weight_dtype(const Fields& group, bool is_packed, bool marked_for_int8) {
  const Fields weights = group.object("weights");
  const std::string type = weights.text("type", "int");
  const double bits = weights.number("num_bits", 8);
  if (type != "int" && type != "float") weights.refuse("type", kImplemented);
  if (bits != 4 && bits != 8) weights.refuse("num_bits", kImplemented);
  const bool is_symmetric = weights.flag("symmetric", true);
  if (!is_symmetric && (!is_packed || type != "int")) {
    weights.refuse("symmetric", "zero points are implemented only in the pack-quantized format");
  }
  if (type == "float") return bits == 8 ? DType::kFp8 : DType::kFp4;

  const bool int8_inputs =
      group.has("input_activations") && is_int8(group.object("input_activations"));
  if (bits == 4)
    return is_symmetric && (int8_inputs || marked_for_int8) ? DType::kW4a8 : DType::kInt4;
  if (is_packed) return DType::kGroupedInt8;
  if (!int8_inputs) group.refuse("input_activations", kImplemented);
  return DType::kInt8;
}

Scaling nvfp4_scaling(const Fields& settings) {
  if (settings.number("group_size", 16) != 16) settings.refuse("group_size", "NVFP4's is 16");
  return kNvfp4Scaling;
}

Scaling weight_scaling(const Fields& weights, DType dtype) {
  const std::string strategy = weights.text("strategy", "channel");
  if (strategy == "tensor_group" && dtype == DType::kFp4) return nvfp4_scaling(weights);
  if (strategy == "channel" || strategy == "tensor") return {};
  if (dtype == DType::kInt8) {
    weights.refuse("strategy", "INT8 is implemented with channel and tensor scales");
  }
  if (strategy == "block") return {read_block_size(weights, "block_structure"), ScaleType::kBf16};
  if (strategy != "group") weights.refuse("strategy", "that is not implemented");
  const Json* order = weights.find("actorder");
  if (order != nullptr && (*order == true || *order == "group" || *order == "dynamic")) {
    weights.refuse("actorder", kNoActivationOrdering);
  }
  const int group = read_group_size(weights);
  const bool is_mx = group == kScaleBlock && (dtype == DType::kFp8 || dtype == DType::kFp4);
  return is_mx ? kMxScaling : Scaling{group, ScaleType::kBf16};
}

// The one transform that is implemented: the plain Hadamard matrix on the inputs of exactly the
// quantised modules, and its inverse on their weights.
int read_rotation(const Fields& config) {
  const Fields groups = config.object("transform_config").object("config_groups");
  const auto refuse = [&] {
    config.refuse("transform_config",
                  "the only rotation that is implemented is the one of `sluice quantize --rotate`");
  };
  if (groups.json().size() != 1) refuse();
  const Fields scheme = groups.object(groups.json().begin().key());
  const int block = scheme.integer("head_dim", 0, 1 << 20, 0);
  const Json* apply = scheme.find("apply");
  if (scheme.text("type") != "hadamard" || scheme.flag("randomize", false) ||
      scheme.flag("requires_grad", false) || (block != 32 && block != 64 && block != 128) ||
      apply == nullptr || !apply->is_array() || apply->size() != 2) {
    refuse();
  }
  const auto list = [](const Json& holder, const char* key) {
    return holder.contains(key) ? holder[key] : Json::array();
  };
  std::set<Json> locations;
  for (const Json& step : *apply) {
    if (list(step, "targets") != Json::array({"Linear"})) refuse();
    if (list(step, "ignore") != list(config.json(), "ignore")) refuse();
    locations.insert(list(step, "location"));
  }
  if (!locations.contains("input") || !locations.contains("weight_input")) refuse();
  return block;
}

// The same tensor in a release that has a vision tower.
std::string nested_name(const std::string& name) { return published_name(name, /*nested=*/true); }

// As in vLLM, the first of these counts.
std::optional<Fields> find_quantization_config(const Fields& config) {
  for (const char* key : {"quantization_config", "compression_config"}) {
    for (const Fields& holder : {config, text_config(config)}) {
      if (is_set(holder, key)) return holder.object(key);
    }
  }
  return std::nullopt;
}

}  // namespace

DeclaredQuantization::DeclaredQuantization(const std::filesystem::path& folder,
                                           const Fields& config) {
  const auto read_files = [&](const char* stem, auto read) {
    for (const auto& file : find_files(folder, stem, ".json")) {
      const Json json = read_json_object(file);
      (this->*read)(Fields(json, file.string() + ": "));
    }
  };
  read_files("quant_model_description", &DeclaredQuantization::read_modelslim);
  if (const std::optional<Fields> declared = find_quantization_config(config)) {
    read_quantization_config(*declared);
  } else {
    read_files("hf_quant_config", &DeclaredQuantization::read_modelopt);
    read_files("quantize_config", &DeclaredQuantization::read_quantization_config);
  }
}

void DeclaredQuantization::read_quantization_config(const Fields& config) {
  // ModelOpt and older GPTQ tools do not always name themselves.
  const bool has_algorithm = config.has("quant_algo") || config.has("quantization");
  const std::string method =
      config.text("quant_method", config.has("bits") && config.has("sym") ? "gptq" : "");
  if (method == "compressed-tensors") {
    read_compressed_tensors(config);
  } else if (method == "fp8") {
    read_block_fp8(config);
  } else if (method == "gptq") {
    read_gptq(config);
  } else if (method == "awq") {
    read_awq(config);
  } else if (method.ends_with("auto-round")) {
    read_auto_round(config);
  } else if (method.starts_with("modelopt") || (method.empty() && has_algorithm)) {
    read_modelopt(config);
  } else {
    config.refuse("quant_method", kImplemented);
  }
}

void DeclaredQuantization::read_modelslim(const Fields& description) {
  for (const auto& item : description.json().items()) {
    const std::string& name = item.key();
    if (name.find('.') == std::string::npos || item.value() == "FLOAT" || is_cache_scale(name)) {
      continue;
    }
    const std::string type = description.text(name);
    if (find_modelslim_type(type) == nullptr) description.refuse(name, kImplemented);
    modelslim_types_[nested_name(name)] = type;
  }
  for (const char* key : {"kv_cache_type", "kv_quant_type", "fa_quant_type"}) {
    quantizes_cache_ |= is_set(description, key);
  }
  constexpr const char* kRotated = "checkpoints rotated by QuaRot are not implemented";
  if (is_set(description, "is_rot_used")) description.refuse("is_rot_used", kRotated);
  for (const char* key : {"optional", "metadata"}) {
    if (description.has(key) && description.object(key).has("quarot")) {
      description.object(key).refuse("quarot", kRotated);
    }
  }
}

void DeclaredQuantization::read_compressed_tensors(const Fields& config) {
  constexpr std::array kFormats = {
      "int-quantized",   "float-quantized",      "naive-quantized",
      "pack-quantized",  "nvfp4-pack-quantized", "mxfp4-pack-quantized",
      "mxfp8-quantized", "mixed-precision",      "dense"};
  const auto check_format = [&](const Fields& holder) {
    const std::string format = holder.text("format", kFormats[0]);
    if (std::ranges::count(kFormats, format) == 0) holder.refuse("format", kImplemented);
  };
  check_format(config);
  if (is_set(config, "sparsity_config")) {
    const Fields sparsity = config.object("sparsity_config");
    if (sparsity.text("format", "dense") != "dense") {
      sparsity.refuse("format", "sparse storage is not implemented");
    }
  }
  quantizes_cache_ |= is_set(config, "kv_cache_scheme");
  if (is_set(config, "transform_config")) rotation_ = read_rotation(config);
  ignored_.add_list(config.find("ignore"));

  if (!config.has("config_groups")) return;
  const Fields groups = config.object("config_groups");
  for (const auto& item : groups.json().items()) {
    const Fields group = groups.object(item.key());
    if (!group.has("weights")) continue;  // it rounds only activations, such as attention's
    check_format(group);
    if (group.has("output_activations"))
      group.refuse("output_activations", "that is not implemented");
    Scheme scheme;
    const bool is_packed = group.text("format", config.text("format", "")) == "pack-quantized";
    scheme.dtype = weight_dtype(group, is_packed, config.flag(kInt8InputsField, false));
    scheme.scaling = weight_scaling(group.object("weights"), scheme.dtype);
    if (!group.object("weights").flag("symmetric", true))
      scheme.scaling.offsets = Offsets::kZeroPoints;
    scheme.targets.add_list(group.find("targets"));
    schemes_.insert(scheme.targets.matches("") ? schemes_.end() : schemes_.begin(), scheme);
  }
}

void DeclaredQuantization::read_block_fp8(const Fields& config) {
  if (config.text("fmt", "e4m3") != "e4m3") config.refuse("fmt", "only e4m3 is implemented");
  Scheme& scheme = schemes_.emplace_back();
  scheme.dtype = DType::kFp8;
  scheme.targets.add_all();
  is_block_fp8_ = config.has("weight_block_size");
  if (is_block_fp8_) {
    scheme.scaling = {read_block_size(config, "weight_block_size"), ScaleType::kBf16};
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers"})
    ignored_.add_list(config.find(key));
}

// `settings` is `config` itself, or its exceptions for some modules.
DeclaredQuantization::Scheme& DeclaredQuantization::add_gptq_scheme(const Fields& settings,
                                                                    const Fields& config) {
  const double bits = settings.number("bits", config.number("bits"));
  if (bits != 4 && bits != 8) settings.refuse("bits", kImplemented);
  const int group = read_group_size(settings.has("group_size") ? settings : config);
  if (settings.flag("desc_act", false) && group > 0 && !config.flag("static_groups", false)) {
    settings.refuse("desc_act", kNoActivationOrdering);
  }
  const bool is_symmetric = settings.flag("sym", config.flag("sym", true));
  Scheme& scheme = *schemes_.emplace(schemes_.begin());
  scheme.dtype = bits == 4 ? DType::kInt4 : DType::kGroupedInt8;
  scheme.scaling = {group, ScaleType::kF16, is_symmetric ? Offsets::kNone : Offsets::kZeroPoints};
  return scheme;
}

void DeclaredQuantization::read_gptq(const Fields& config) {
  add_gptq_scheme(config, config).targets.add_all();
  const char* format_key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string format = config.text(format_key, "gptq");
  if (format != "gptq" && format != "gptq_v2") config.refuse(format_key, kImplemented);
  if (format == "gptq_v2") gptq_zero_shortfall_ = 0;
  if (!config.has("dynamic")) return;
  const Fields exceptions = config.object("dynamic");
  for (const auto& item : exceptions.json().items()) {
    const std::string& key = item.key();
    if (key.starts_with("-:")) {
      ignored_.add_expression(key.substr(2));
    } else if (item.value().is_object()) {
      add_gptq_scheme(exceptions.object(key), config)
          .targets.add_expression(key.substr(key.starts_with("+:") ? 2 : 0));
    }
  }
}

void DeclaredQuantization::read_awq(const Fields& config) {
  if (config.number("bits", 4) != 4) config.refuse("bits", "AWQ is implemented with 4");
  for (const char* key : {"version", "format"}) {
    const std::string layout = config.text(key, "gemm");
    if (layout != "gemm" && layout != "GEMM") config.refuse(key, "only gemm is implemented");
  }
  Scheme& scheme = schemes_.emplace_back();
  scheme.dtype = DType::kInt4;
  scheme.scaling = {read_group_size(config), ScaleType::kF16, Offsets::kZeroPoints};
  scheme.targets.add_all();
  const Json* kept = config.find("modules_to_not_convert");
  for (const Json& part : kept != nullptr ? *kept : Json()) {
    if (part.is_string()) ignored_.add_path('*' + part.get<std::string>() + '*');
  }
}

// It packs as GPTQ or as AWQ does, and may give each module its own bits.
void DeclaredQuantization::read_auto_round(const Fields& config) {
  for (const char* key : {"rotation_config", "hadamard_config", "spinquant_config"}) {
    if (is_set(config, key)) config.refuse(key, "that rotation is not implemented");
  }
  const char* packing_key = config.has("packing_format") ? "packing_format" : "backend";
  const std::string packing = config.text(packing_key, "auto_round:auto_gptq");
  const bool is_awq = packing.ends_with("awq");
  if (!is_awq && packing != "auto_round" && packing.find("gptq") == std::string::npos)
    config.refuse(packing_key,
                  "only auto_round, auto_gptq, gptqmodel and auto_awq are implemented");
  if (packing == "auto_round" || packing.find("gptqmodel") != std::string::npos)
    gptq_zero_shortfall_ = 0;
  const auto add_scheme = [&](const Fields& settings) -> Scheme& {
    if (!settings.text("data_type", "int").starts_with("int"))
      settings.refuse("data_type", kImplemented);
    if (settings.number("act_bits", 16) < 16) settings.refuse("act_bits", kImplemented);
    Scheme& scheme = add_gptq_scheme(settings, config);
    if (is_awq) scheme.scaling.offsets = Offsets::kZeroPoints;
    return scheme;
  };
  add_scheme(config).targets.add_all();
  if (!config.has("extra_config")) return;
  const Fields exceptions = config.object("extra_config");
  for (const auto& item : exceptions.json().items()) {
    const Fields settings = exceptions.object(item.key());
    ModulePatterns& modules =
        settings.number("bits", 4) >= 16 ? ignored_ : add_scheme(settings).targets;
    item.key().find('*') != std::string::npos ? modules.add_expression(item.key())
                                              : modules.add_path(item.key());
  }
}

void DeclaredQuantization::read_modelopt(const Fields& config) {
  const Fields settings = config.has("quantization") ? config.object("quantization") : config;
  quantizes_cache_ |=
      is_set(settings, "kv_cache_quant_algo") || is_set(settings, "kv_cache_scheme");
  for (const char* key : {"exclude_modules", "ignore"}) ignored_.add_list(settings.find(key));
  if (settings.text("quant_algo", "") == "MIXED_PRECISION") {
    const Fields layers = settings.object("quantized_layers");
    for (const auto& item : layers.json().items()) {
      add_modelopt_scheme(layers.object(item.key())).targets.add_path(item.key());
    }
  } else if (settings.has("quant_algo")) {
    add_modelopt_scheme(settings).targets.add_all();
  }
}

DeclaredQuantization::Scheme& DeclaredQuantization::add_modelopt_scheme(const Fields& holder) {
  const std::string algorithm = holder.text("quant_algo");
  Scheme& scheme = schemes_.emplace_back();
  scheme.dtype = DType::kFp8;
  if (algorithm == "MXFP8") {
    scheme.scaling = kMxScaling;
  } else if (algorithm == "FP8_PB_WO" || algorithm == "FP8_BLOCK_SCALES") {
    scheme.scaling = {128, ScaleType::kF32};
  } else if (algorithm == "NVFP4" || algorithm == "W4A16_NVFP4") {
    scheme.dtype = DType::kFp4;
    scheme.scaling = nvfp4_scaling(holder);
  } else if (algorithm != "FP8" && algorithm != "FP8_PER_CHANNEL_PER_TOKEN") {
    holder.refuse("quant_algo", kImplemented);
  }
  return scheme;
}

std::string DeclaredQuantization::listed_type(const std::string& tensor) const {
  if (modelslim_types_.empty()) return "FLOAT";
  const auto type = modelslim_types_.find(nested_name(tensor));
  return type != modelslim_types_.end() ? type->second : "FLOAT";
}

bool DeclaredQuantization::declares(DType dtype) const {
  return std::ranges::count(schemes_, dtype, &Scheme::dtype) > 0;
}

bool DeclaredQuantization::has_zero_points() const {
  return std::ranges::any_of(schemes_, [](const Scheme& scheme) {
    return scheme.scaling.offsets == Offsets::kZeroPoints;
  });
}

bool DeclaredQuantization::lacks_symmetric_weights() const {
  return has_zero_points() && std::ranges::none_of(schemes_, [](const Scheme& scheme) {
           return takes_int8_blocks(scheme.dtype) && scheme.scaling.offsets == Offsets::kNone;
         });
}

const DeclaredQuantization::Scheme* DeclaredQuantization::scheme_for(const Weight& weight) const {
  if (weight.role == Role::kEmbedding || weight.role == Role::kHead ||
      weight.role == Role::kRouter || weight.role == Role::kNgramTable)
    return nullptr;
  const std::string module = weight.name.substr(0, weight.name.rfind('.'));
  const std::string nested = nested_name(module);
  const auto names = [&](const ModulePatterns& patterns) {
    return patterns.matches(module) || patterns.matches(nested);
  };
  const auto found = std::ranges::find_if(schemes_, names, &Scheme::targets);
  return found == schemes_.end() || names(ignored_) ? nullptr : &*found;
}

void DeclaredQuantization::imply_storage(ModelWeights& weights) const {
  // Matching is slow, so a layer's first expert speaks for the others.
  std::map<std::string, const Scheme*> schemes_by_name;
  weights.update_each([&](Weight& weight) {
    if (weight.role == Role::kVector) return;
    const auto store_as = [&](DType dtype, Scaling scaling) {
      weight.stored = weight.format = dtype;
      weight.stored_scaling = scaling.per_row(weight.cols) > 1 ? scaling : Scaling();
      weight.stored_rotation = weight.rotation = rotation_;
    };
    if (const ModelSlimType* type = find_modelslim_type(listed_type(weight.name))) {
      return store_as(type->dtype, type->scaling);
    }
    const std::string layer = weight.name.substr(0, weight.name.find(".experts."));
    const auto [known, is_new] = schemes_by_name.try_emplace(layer);
    if (is_new) known->second = scheme_for(weight);
    if (known->second != nullptr) store_as(known->second->dtype, known->second->scaling);
  });
}

}  // namespace sluice
