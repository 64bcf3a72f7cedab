#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <map>
#include <system_error>

#include "base/text.h"
#include "checkpoint/config_overrides.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/model_config.h"
#include "checkpoint/model_tensors.h"
#include "checkpoint/quantization.h"
#include "checkpoint/random_tensors.h"
#include "checkpoint/stored_tensors.h"
#include "sluice/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_gguf(const fs::path& file) {
  throw CheckpointError(concat(
      file.string(),
      " is a GGUF file, which sluice does not read. Download the safetensors release "
      "that it was made from (for Qwen3.5-35B-A3B-GGUF, that is Qwen/Qwen3.5-35B-A3B), and add "
      "--quantize w8a8 for 8-bit weights"));
}

void refuse_other_formats(const fs::path& folder) {
  if (const auto gguf = find_files(folder, "", ".gguf"); !gguf.empty()) refuse_gguf(gguf.front());
  if (const auto pickled = find_files(folder, "pytorch_model", ".bin"); !pickled.empty()) {
    throw CheckpointError(concat(pickled.front().string(),
                                 " is a PyTorch pickle; download the model as safetensors"));
  }
}

void check_is_model_folder(const fs::path& folder) {
  std::error_code error;
  const fs::file_status status = fs::status(folder, error);
  if (error) throw CheckpointError(concat("cannot open ", folder.string(), ": ", error.message()));
  if (!fs::is_directory(status)) {
    if (folder.extension() == ".gguf") refuse_gguf(folder);
    throw CheckpointError(
        concat(folder.string(), " is a file; give the folder that holds config.json"));
  }
  if (!fs::exists(folder / "config.json", error)) {
    refuse_other_formats(folder);
    if (fs::exists(folder / "adapter_config.json", error)) {
      throw CheckpointError(
          concat(folder.string(), " holds a LoRA adapter; merge it into its base model first"));
    }
    throw CheckpointError(concat(folder.string(), " has no config.json"));
  }
}

void describe_random(RandomTensors& tensors, Checkpoint& checkpoint) {
  checkpoint.weights = describe_weights(checkpoint.spec, tensors);
  if (checkpoint.spec.declares_draft_head)
    checkpoint.draft = describe_draft_head(checkpoint.spec, tensors);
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
  describe_random(tensors, checkpoint);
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
void find_draft_head(StoredTensors& tensors, Checkpoint& checkpoint) {
  if (!tensors.has("mtp.fc.weight")) return;
  try {
    DraftWeights draft = describe_draft_head(checkpoint.spec, tensors);
    read_samples(draft);
    checkpoint.draft = std::move(draft);
  } catch (const CheckpointError& error) {
    checkpoint.draft_problem = error.what();
  }
}

Json overridden(Json config, const std::optional<std::string>& hf_overrides) {
  if (hf_overrides) apply_hf_overrides(parse_json_object(*hf_overrides, "hf_overrides"), config);
  return config;
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& folder, Weights weights,
                           const std::optional<std::string>& hf_overrides) {
  check_is_model_folder(folder);
  const fs::path config_file = folder / "config.json";
  const Json json = overridden(read_json_object(config_file), hf_overrides);
  const Fields config(json, config_file.string() + (hf_overrides ? " with hf_overrides: " : ": "));

  Checkpoint checkpoint;
  checkpoint.origin.folder = fs::absolute(folder);
  checkpoint.origin.hf_overrides = hf_overrides;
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
    find_draft_head(tensors, checkpoint);
  }
  return checkpoint;
}

Checkpoint random_checkpoint(const std::string& config_json) {
  const Json json = parse_json_object(config_json, "the config");
  RandomTensors tensors([](const std::string&, Role) { return DType::kBf16; });
  Checkpoint checkpoint;
  checkpoint.origin.random_config = config_json;
  checkpoint.spec = read_model_spec(Fields(json, ""));
  describe_random(tensors, checkpoint);
  return checkpoint;
}

Checkpoint reopen_checkpoint(const CheckpointOrigin& origin) {
  if (!origin.folder.empty()) {
    return open_checkpoint(origin.folder, Weights::kRequired, origin.hf_overrides);
  }
  const Json config = parse_json_object(origin.random_config, "the config");
  return random_checkpoint(overridden(config, origin.hf_overrides).dump());
}

}  // namespace sluice
