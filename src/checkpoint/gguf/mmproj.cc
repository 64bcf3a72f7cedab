#include "checkpoint/gguf/mmproj.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/vision_config.h"
#include "checkpoint/zeroed_shards.h"
#include "sluice/error.h"

namespace sluice::gguf {
namespace {

// Converters differ in how they capitalise and punctuate a model's name.
std::string plain_name(const File& file) {
  std::string plain;
  for (const unsigned char letter : file.fields().text("general.name", "")) {
    if (std::isalnum(letter) != 0) plain += static_cast<char>(std::tolower(letter));
  }
  return plain;
}

VisionSpec mmproj_spec(const File& file, int hidden_size) {
  const Fields metadata = file.fields();
  if (metadata.text("clip.projector_type") != "qwen3vl_merger")
    metadata.refuse("clip.projector_type", "only qwen3vl_merger is implemented");
  Json config = Json::object();
  for (const auto& [key, name] : {std::pair("block_count", "depth"),
                                  {"embedding_length", "hidden_size"},
                                  {"feed_forward_length", "intermediate_size"},
                                  {"attention.head_count", "num_heads"},
                                  {"patch_size", "patch_size"},
                                  {"spatial_merge_size", "spatial_merge_size"},
                                  {"projection_dim", "out_hidden_size"},
                                  {"image_mean", "image_mean"},
                                  {"image_std", "image_std"}}) {
    if (const Json* value = metadata.find(concat("clip.vision.", key))) config[name] = *value;
  }
  const auto table = file.tensors.find("v.position_embd.weight");
  if (table != file.tensors.end() && !table->second.shape.empty())
    config["num_position_embeddings"] = table->second.shape.front();
  const Fields fields(config, file.name + ", in transformers' terms: ");
  VisionSpec spec = read_vision_spec(fields, hidden_size);
  read_image_processor(fields, spec);
  return spec;
}

bool is_mmproj(const std::filesystem::path& file) {
  return file.filename().string().find("mmproj") != std::string::npos;
}

// Whether the folder is this model's own, as a repository's is.
bool holds_only(const std::filesystem::path& folder, const File& model) {
  std::vector<std::filesystem::path> files = find_files(folder, "", ".gguf");
  std::erase_if(files, is_mmproj);
  return !files.empty() && std::ranges::all_of(files, [&](const std::filesystem::path& file) {
    return plain_name(open(file)) == plain_name(model);
  });
}

// Towers of different models may have equal shapes, and one folder may hold many models.
VisionWeights read_tower(const std::filesystem::path& path, const File& model,
                         const std::string& model_stem, int hidden_size) {
  const File file = open(path);
  const VisionSpec spec = mmproj_spec(file, hidden_size);
  const bool is_named_for_it = path.filename().string().find(model_stem) != std::string::npos;
  if (!is_named_for_it && plain_name(file) != plain_name(model) &&
      !holds_only(path.parent_path(), model)) {
    file.fields().refuse("general.name",
                         concat("the model has another name, so if it is that ",
                                "model's tower, call it mmproj-", model_stem, ".gguf"));
  }
  if (!file.has_data) throw CheckpointError(file.name + " is truncated after its header");
  check_not_zeroed(file.tensors);
  Tensors tensors(file);
  VisionWeights tower = describe_tower(spec, TowerLayout::kMmproj, tensors);
  tensors.check_all_taken({});
  return tower;
}

}  // namespace

VisionWeights find_tower(const std::filesystem::path& path, const File& model, int hidden_size) {
  const std::filesystem::path own = std::filesystem::absolute(path).parent_path();
  std::string problem;
  for (const std::filesystem::path& folder : {own, own.parent_path()}) {
    std::vector<std::filesystem::path> files;
    try {
      files = find_files(folder, "", ".gguf");
    } catch (const CheckpointError&) {
      continue;  // a folder may let us through without letting us look
    }
    for (const std::filesystem::path& file : files) {
      if (!is_mmproj(file)) continue;
      try {
        return read_tower(file, model, path.stem(), hidden_size);
      } catch (const CheckpointError& error) {
        if (problem.empty()) problem = error.what();
      }
    }
  }
  throw CheckpointError(problem.empty() ? "no mmproj file is beside the model's" : problem);
}

}  // namespace sluice::gguf
