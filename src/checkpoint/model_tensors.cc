#include "checkpoint/model_tensors.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "base/text.h"
#include "checkpoint/model_config.h"
#include "checkpoint/stored_rows.h"
#include "checkpoint/tensor_names.h"
#include "checkpoint/zeroed_shards.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// A part of a model that tools may save in a file of its own.
struct SidePart {
  bool (*contains)(const std::string& name);
  const char* mark;  // how a name starts that only a whole copy of the part has
};

bool is_in_head(const std::string& name) { return name.starts_with("lm_head."); }

bool holds_part(const TensorIndex& index, const SidePart& part) {
  const auto first = index.lower_bound(part.mark);
  return first != index.end() && first->first.starts_with(part.mark);
}

TensorIndex by_published_name(const TensorIndex& stored, bool nested, const std::string& prefix) {
  TensorIndex index;
  for (const auto& [name, tensor] : stored) {
    const auto [place, added] = index.try_emplace(published_name(prefix + name, nested), tensor);
    if (added || is_in_tower(place->first)) continue;
    refuse_tensor(tensor, concat("and tensor ", place->second.name, " in ",
                                 place->second.shard->name(), " both stand for ", place->first));
  }
  return index;
}

void add_side_file(const std::filesystem::path& file, const std::vector<SidePart>& parts,
                   bool nested, TensorIndex& index) {
  const TensorIndex stored = read_shard_index(file);
  const bool is_bare_draft_head = stored.contains("pre_fc_norm_hidden.weight");
  const TensorIndex side = by_published_name(stored, nested, is_bare_draft_head ? "mtp." : "");
  for (const SidePart& part : parts) {
    if (holds_part(index, part) || !holds_part(side, part)) continue;
    check_not_zeroed(stored);
    for (const auto& entry : side) {
      if (part.contains(entry.first)) index.insert(entry);
    }
  }
}

}  // namespace

ModelTensors find_model_tensors(const std::filesystem::path& folder, const Fields& config) {
  const TensorIndex stored = read_tensor_index(folder);
  check_not_zeroed(stored);
  const bool nested = config.has("text_config");
  ModelTensors found;
  found.index = by_published_name(stored, nested, "");

  std::vector<SidePart> parts = {{is_in_draft_head, "mtp.fc"}, {is_in_tower, "model.visual."}};
  if (!has_tied_head(config)) parts.push_back({is_in_head, "lm_head."});
  std::set<std::string> shards;
  for (const auto& entry : stored) shards.insert(entry.second.shard->name());
  for (const std::filesystem::path& file : find_files(folder, "", ".safetensors")) {
    if (shards.contains(file.string())) continue;
    try {
      add_side_file(file, parts, nested, found.index);
    } catch (const CheckpointError& error) {
      // Any other file may be no part of the model.
      const bool is_for_drafts = file.filename().string().find("mtp") != std::string::npos;
      if (is_for_drafts && !holds_part(found.index, parts.front())) {
        found.draft_problem = error.what();
      }
    }
  }
  found.has_cache_scales =
      std::erase_if(found.index, [](const auto& entry) { return is_cache_scale(entry.first); }) > 0;
  return found;
}

}  // namespace sluice
