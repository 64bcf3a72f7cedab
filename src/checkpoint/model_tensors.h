#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/json_file.h"
#include "checkpoint/safetensors.h"

namespace sluice {

struct ModelTensors {
  TensorIndex index;              // by published name; each tensor's own `name` is as stored
  bool has_cache_scales = false;  // they are left out of `index`
  std::string draft_problem;      // why a side file that is named for the MTP head was not read
};

// The tensors of a folder's shards, and those of any part that the shards lack and a side file
// holds: the MTP head, the vision tower or an untied head. Throws if a shard is zeroed.
ModelTensors find_model_tensors(const std::filesystem::path& folder, const Fields& config);

}  // namespace sluice
