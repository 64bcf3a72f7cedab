#include "checkpoint/checkpoint.h"

#include <system_error>

#include "base/text.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/model_config.h"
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

// Only those who speculate need hear of a damaged head.
void find_draft_head(StoredTensors& tensors, Checkpoint& checkpoint) {
  if (!tensors.has("mtp.fc.weight") && !tensors.has("model.mtp.fc.weight")) return;
  try {
    checkpoint.draft = describe_draft_head(checkpoint.spec, tensors);
  } catch (const CheckpointError& error) {
    checkpoint.draft_problem = error.what();
  }
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& folder, Weights weights,
                           const std::optional<std::string>& /*hf_overrides*/) {
  check_is_model_folder(folder);
  const fs::path config_file = folder / "config.json";
  const Json json = read_json_object(config_file);
  const Fields config(json, config_file.string() + ": ");

  Checkpoint checkpoint;
  checkpoint.origin.folder = fs::absolute(folder);
  checkpoint.spec = read_model_spec(config);
  read_generation_config(folder, config, checkpoint);

  const DeclaredQuantization declared(folder, config);
  TensorIndex index = read_tensor_index(folder);
  if (index.empty()) {
    refuse_other_formats(folder);
    if (weights == Weights::kRequired) {
      throw CheckpointError(concat(folder.string(), " has no .safetensors files"));
    }
    imply_weights(config, declared, checkpoint);
  } else {
    StoredTensors tensors(std::move(index), declared);
    checkpoint.weights = describe_weights(checkpoint.spec, tensors);
    tensors.check_all_taken();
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
  return origin.folder.empty() ? random_checkpoint(origin.random_config)
                               : open_checkpoint(origin.folder);
}

}  // namespace sluice
