#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <system_error>

#include "base/text.h"
#include "checkpoint/config_overrides.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/gguf/config.h"
#include "checkpoint/gguf/mmproj.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/gguf/weights.h"
#include "checkpoint/model_config.h"
#include "checkpoint/model_tensors.h"
#include "checkpoint/quantization.h"
#include "checkpoint/random_tensors.h"
#include "checkpoint/rope_config.h"
#include "checkpoint/stored_tensors.h"
#include "checkpoint/vision_config.h"
#include "checkpoint/zeroed_shards.h"
#include "sluice/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

void refuse_other_formats(const fs::path& folder) {
  if (const auto files = find_files(folder, "", ".gguf"); !files.empty()) {
    throw CheckpointError(concat(folder.string(),
                                 " holds GGUF files; name the one to run, such as ",
                                 files.front().string()));
  }
  if (const auto pickled = find_files(folder, "pytorch_model", ".bin"); !pickled.empty()) {
    throw CheckpointError(concat(pickled.front().string(),
                                 " is a PyTorch pickle; download the model as safetensors"));
  }
}

void check_is_model_folder(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder / "config.json", error)) {
    refuse_other_formats(folder);
    if (fs::exists(folder / "adapter_config.json", error)) {
      throw CheckpointError(
          concat(folder.string(), " holds a LoRA adapter; merge it into its base model first"));
    }
    throw CheckpointError(concat(folder.string(), " has no config.json"));
  }
}

// Only those who send images need hear of a damaged tower.
void find_tower(const Fields& config, FunctionRef<VisionWeights()> describe,
                Checkpoint& checkpoint) {
  const std::string& type = checkpoint.spec.type;
  if (!type.starts_with("qwen3_5") && !type.starts_with("qwen4")) return;
  try {
    VisionWeights tower = describe();
    read_rope_axes(text_config(config), checkpoint.spec.attention);
    checkpoint.vision = std::move(tower);
  } catch (const CheckpointError& error) {
    checkpoint.vision_problem = error.what();
  }
}

void find_declared_tower(const Fields& config, const std::optional<fs::path>& folder,
                         TensorProvider& tensors, Checkpoint& checkpoint) {
  if (!config.has("vision_config")) return;
  const auto describe = [&] {
    VisionSpec spec = read_vision_spec(config.object("vision_config"), checkpoint.spec.hidden_size);
    if (folder) read_image_processor(*folder, spec);
    return describe_tower(spec, TowerLayout::kTransformers, tensors);
  };
  find_tower(config, describe, checkpoint);
}

void describe_random(const Fields& config, RandomTensors& tensors, Checkpoint& checkpoint) {
  checkpoint.weights = describe_weights(checkpoint.spec, tensors);
  if (checkpoint.spec.declares_draft_head)
    checkpoint.draft = describe_draft_head(checkpoint.spec, tensors);
  find_declared_tower(config, {}, tensors, checkpoint);
}

// What the checkpoint would probably store, from its metadata alone.
void imply_weights(const Fields& config, const DeclaredQuantization& declared,
                   Checkpoint& checkpoint) {
  const Fields text = text_config(config);
  const std::string name = text.text("dtype", text.text("torch_dtype", "bfloat16"));
  const DType floats = name == "float32"   ? DType::kF32
                       : name == "float16" ? DType::kF16
                                           : DType::kBf16;
  RandomTensors tensors([floats](const std::string&, Role) { return floats; });
  describe_random(config, tensors, checkpoint);
  declared.imply_storage(checkpoint.weights);
  checkpoint.estimate = true;
}

// Zero points, the order of groups and the like show only in a quantised tensor's values. A writer
// treats the matrices of a role alike, so the first few show what loading would refuse.
template <typename Described>
void read_samples(const Described& weights) {
  constexpr int64_t kBytesPerRole = 4 << 20;
  constexpr int64_t kBytesPerMatrix = 256 << 10;
  std::map<Role, int64_t> bytes_read;
  weights.for_each([&](const Weight& weight) {
    if (!is_quantized(weight.stored) || bytes_read[weight.role] >= kBytesPerRole) return;
    const int64_t stride = row_bytes(weight.stored, weight.cols);
    const int64_t rows = std::clamp<int64_t>(kBytesPerMatrix / stride, 1, weight.rows);
    std::vector<std::byte> values(rows * stride);
    std::vector<float> scales(rows * weight.stored_scaling.per_row(weight.cols));
    weight.source->read(0, static_cast<int>(rows), values.data(), scales.data());
    bytes_read[weight.role] += std::ssize(values);
  });
}

// Only those who speculate need hear of a damaged head.
void find_draft_head(DraftWeights (*describe)(const ModelSpec&, TensorProvider&),
                     TensorProvider& tensors, Checkpoint& checkpoint) {
  try {
    DraftWeights draft = describe(checkpoint.spec, tensors);
    if (!checkpoint.estimate) read_samples(draft);
    checkpoint.draft = std::move(draft);
  } catch (const CheckpointError& error) {
    checkpoint.draft_problem = error.what();
  }
}

Json overridden(Json config, const std::optional<std::string>& hf_overrides) {
  if (hf_overrides) apply_hf_overrides(parse_json_object(*hf_overrides, "hf_overrides"), config);
  return config;
}

Checkpoint open_folder(const fs::path& folder, Weights weights,
                       const std::optional<std::string>& hf_overrides) {
  check_is_model_folder(folder);
  const fs::path config_file = folder / "config.json";
  const Json json = overridden(read_json_object(config_file), hf_overrides);
  const Fields config(json, config_file.string() + (hf_overrides ? " with hf_overrides: " : ": "));

  Checkpoint checkpoint;
  checkpoint.config = json.dump(-1, ' ', true, Json::error_handler_t::replace);
  checkpoint.spec = read_model_spec(config);
  read_generation_config(folder, config, checkpoint);

  const DeclaredQuantization declared(folder, config);
  ModelTensors found = find_model_tensors(folder, config);
  checkpoint.has_cache_scales = found.has_cache_scales || declared.quantizes_cache();
  checkpoint.draft_problem = found.draft_problem;
  if (found.index.empty()) {
    refuse_other_formats(folder);
    if (weights == Weights::kRequired) {
      throw CheckpointError(concat(folder.string(), " has no .safetensors files"));
    }
    imply_weights(config, declared, checkpoint);
  } else {
    StoredTensors tensors(std::move(found.index), declared);
    checkpoint.weights = describe_weights(checkpoint.spec, tensors);
    tensors.check_all_taken();
    read_samples(checkpoint.weights);
    if (tensors.has("mtp.fc.weight") || tensors.has("mtp.fc_hidden.weight"))
      find_draft_head(describe_draft_head, tensors, checkpoint);
    find_declared_tower(config, folder, tensors, checkpoint);
  }
  return checkpoint;
}

// llama.cpp has Llama 3's stretched RoPE as a tensor, which divides each frequency.
void apply_rope_divisors(gguf::Tensors& tensors, Checkpoint& checkpoint) {
  constexpr const char* kName = "rope_freqs.weight";
  if (!tensors.has(kName)) return;
  std::vector<float>& frequencies = checkpoint.spec.attention.rope_frequencies;
  const Weight divisors = tensors.take(kName, {std::ssize(frequencies)}, Role::kVector);
  if (checkpoint.estimate) return;
  for (auto frequency = frequencies.begin(); const float divisor : divisors.read_floats()) {
    if (!std::isnormal(divisor))
      throw CheckpointError(concat("tensor ", kName, " holds a value that is zero or not finite"));
    *frequency++ /= divisor;
  }
}

Checkpoint open_gguf(const fs::path& path, Weights weights,
                     const std::optional<std::string>& hf_overrides) {
  const gguf::File file = gguf::open(path);
  const Json json = overridden(gguf::model_config(file), hf_overrides);
  const std::string as_read = file.name + ", in transformers' terms: ";
  const Fields config(json, as_read);
  if (!file.has_data && weights == Weights::kRequired) {
    throw CheckpointError(concat(file.name, " is truncated after its header; download it again"));
  }

  Checkpoint checkpoint;
  checkpoint.estimate = !file.has_data;
  checkpoint.config = json.dump(-1, ' ', true, Json::error_handler_t::replace);
  checkpoint.spec = read_model_spec(config);
  const Json generation = gguf::generation_config(file);
  read_gguf_sampling(Fields(generation, as_read), config, checkpoint);

  gguf::Tensors tensors(file);
  checkpoint.weights = gguf::describe_weights(checkpoint.spec, tensors);
  apply_rope_divisors(tensors, checkpoint);
  tensors.check_all_taken(checkpoint.spec);
  if (file.has_data) {
    check_not_zeroed(file.tensors);
    read_samples(checkpoint.weights);
  }
  if (gguf::has_draft_head(checkpoint.spec, tensors))
    find_draft_head(gguf::describe_draft_head, tensors, checkpoint);
  find_tower(
      config, [&] { return gguf::find_tower(path, file, checkpoint.spec.hidden_size); },
      checkpoint);
  return checkpoint;
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& model, Weights weights,
                           const std::optional<std::string>& hf_overrides) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (error) throw CheckpointError(concat("cannot open ", model.string(), ": ", error.message()));
  Checkpoint checkpoint =
      (fs::is_directory(status) ? open_folder : open_gguf)(model, weights, hf_overrides);
  checkpoint.origin.path = fs::absolute(model);
  checkpoint.origin.hf_overrides = hf_overrides;
  return checkpoint;
}

Checkpoint random_checkpoint(const std::string& config_json) {
  const Json json = parse_json_object(config_json, "the config");
  RandomTensors tensors([](const std::string&, Role) { return DType::kBf16; });
  Checkpoint checkpoint;
  checkpoint.origin.random_config = config_json;
  checkpoint.spec = read_model_spec(Fields(json, ""));
  describe_random(Fields(json, ""), tensors, checkpoint);
  return checkpoint;
}

Checkpoint reopen_checkpoint(const CheckpointOrigin& origin) {
  if (!origin.path.empty()) {
    return open_checkpoint(origin.path, Weights::kRequired, origin.hf_overrides);
  }
  const Json config = parse_json_object(origin.random_config, "the config");
  return random_checkpoint(overridden(config, origin.hf_overrides).dump());
}

}  // namespace sluice
