#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model_weights.h"
#include "checkpoint/vision_weights.h"
#include "sluice/options.h"
#include "spec/model_spec.h"

namespace sluice {

// Enough for another process to describe the same model. One of the two is set.
struct CheckpointOrigin {
  std::string path;
  std::string random_config;
  std::optional<std::string> hf_overrides = {};  // for the config at `path`
};

// A described model: only configs, tensor headers and samples of the tensors have been read.
struct Checkpoint {
  CheckpointOrigin origin;
  std::string config;  // with any overrides, as JSON
  ModelSpec spec;
  ModelWeights weights;
  std::optional<DraftWeights> draft;
  std::string draft_problem;  // why an MTP head that it has cannot be used
  std::optional<VisionWeights> vision;
  std::string vision_problem;        // the same for a vision tower
  SamplingParams sampling_defaults;  // its `stop_token_ids` are the end-of-sequence tokens
  std::string sampling_reason;
  std::vector<std::string> warnings;
  bool has_cache_scales = false;  // its writer meant the KV cache to be quantised
  bool estimate = false;  // there are no tensors; `weights` is what the config or header implies
};

enum class Weights { kRequired, kMayBeAbsent };

// `model` is a folder or a GGUF file. `hf_overrides` is a JSON object, whose settings replace those
// of config.json.
Checkpoint open_checkpoint(const std::filesystem::path& model, Weights weights = Weights::kRequired,
                           const std::optional<std::string>& hf_overrides = {});

// The model that the text of a config.json describes, with random BF16 weights.
Checkpoint random_checkpoint(const std::string& config_json);

Checkpoint reopen_checkpoint(const CheckpointOrigin& origin);

}  // namespace sluice
