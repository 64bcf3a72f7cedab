#include "plan/placement_file.h"

#include <map>
#include <set>

#include "base/text.h"
#include "checkpoint/json_file.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr const char* kPlacementFormat = "sluice-expert-placement";
constexpr int kPlacementVersion = 1;

class PlacementReader {
 public:
  PlacementReader(const std::filesystem::path& file, const PlacementShape& shape)
      : file_(file.string()), shape_(shape) {}

  std::vector<Placement> read() const {
    const Json json = read_json_object(file_);
    const Fields top(json, file_ + ": ");
    return top.has("layer_list") ? read_expert_map(top) : read_own_format(top);
  }

 private:
  std::vector<Placement> read_own_format(const Fields& top) const {
    if (top.text("format", "") != kPlacementFormat) {
      top.refuse("format", concat("expected \"", kPlacementFormat,
                                  "\", or the layer_list of a vllm-ascend expert map"));
    }
    if (top.integer("version", 1, INT32_MAX) != kPlacementVersion) {
      top.refuse("version", concat("this sluice reads version ", kPlacementVersion));
    }
    std::vector<Placement> placements;
    for (const Json& layer : layers_in(top.find("layers"), "layers")) {
      const std::string path = concat("layers[", placements.size(), ']');
      Placement& placement = placements.emplace_back();
      for (const Json& experts : ranks_in(&layer, path)) {
        placement.experts_of_rank.push_back(
            experts_in(&experts, concat(path, '[', placement.ranks(), ']')));
      }
      check_complete(placement, path);
    }
    return placements;
  }

  std::vector<Placement> read_expert_map(const Fields& top) const {
    const Json& layers = layers_in(top.find("layer_list"), "layer_list");
    check_count(top, "moe_layer_count", shape_.layers);
    std::vector<Placement> placements;
    for (const auto& [layer, path] : in_id_order(layers, "layer_list", "layer_id")) {
      const std::string list_path = path + ".device_list";
      const Json& devices = ranks_in(layer.find("device_list"), list_path);
      check_count(layer, "device_count", shape_.ranks);
      Placement& placement = placements.emplace_back();
      for (const auto& [device, device_path] : in_id_order(devices, list_path, "device_id")) {
        placement.experts_of_rank.push_back(
            experts_in(device.find("device_expert"), device_path + ".device_expert"));
      }
      check_complete(placement, path);
    }
    return placements;
  }

  struct Entry {
    Fields fields;
    std::string path;
  };

  // An object with no id has its position for one.
  std::vector<Entry> in_id_order(const Json& list, const std::string& path,
                                 const std::string& id_key) const {
    const int count = static_cast<int>(list.size());
    std::map<int, Entry> by_id;
    for (int index = 0; index < count; ++index) {
      const std::string entry_path = concat(path, '[', index, ']');
      if (!list[index].is_object()) refuse(entry_path, "is not an object");
      const Fields fields(list[index], concat(file_, ": ", entry_path, '.'));
      const int id = fields.integer(id_key, 0, count - 1, index);
      if (!by_id.emplace(id, Entry{fields, entry_path}).second) {
        refuse(entry_path, concat("repeats ", id_key, ' ', id));
      }
    }
    std::vector<Entry> entries;
    entries.reserve(count);
    for (const auto& item : by_id) entries.push_back(item.second);
    return entries;
  }

  static void check_count(const Fields& fields, const std::string& key, int listed) {
    if (fields.integer(key, 0, INT32_MAX, listed) != listed) {
      fields.refuse(key, concat("the list has ", listed));
    }
  }

  const Json& as_list(const Json* value, const std::string& path) const {
    if (value == nullptr) refuse(path, "is missing");
    if (!value->is_array()) refuse(path, "is not a list");
    return *value;
  }

  const Json& layers_in(const Json* value, const std::string& path) const {
    const Json& layers = as_list(value, path);
    if (std::ssize(layers) != shape_.layers) {
      refuse(path, concat("has ", layers.size(), " layers, but the model has ", shape_.layers,
                          " with experts"));
    }
    return layers;
  }

  const Json& ranks_in(const Json* value, const std::string& path) const {
    const Json& ranks = as_list(value, path);
    if (std::ssize(ranks) != shape_.ranks) {
      refuse(path, concat("has ", ranks.size(), " ranks, but ep_size is ", shape_.ranks,
                          "; every layer must list as many ranks as --ep-size"));
    }
    return ranks;
  }

  // A second copy on the same rank would gain nothing, so it is left out.
  std::vector<int> experts_in(const Json* value, const std::string& path) const {
    std::set<int> experts;
    for (const Json& id : as_list(value, path)) {
      if (!is_integer_within(id, 0, shape_.experts - 1)) {
        refuse(path, concat("holds ", id.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 40),
                            ", but the model's experts are the numbers 0 to ", shape_.experts - 1));
      }
      experts.insert(id.get<int>());
    }
    return {experts.begin(), experts.end()};
  }

  void check_complete(const Placement& placement, const std::string& path) const {
    std::vector<bool> placed(shape_.experts);
    for (const std::vector<int>& experts : placement.experts_of_rank) {
      for (const int expert : experts) placed[expert] = true;
    }
    for (int expert = 0; expert < shape_.experts; ++expert) {
      if (!placed[expert]) refuse(path, concat("puts expert ", expert, " on no rank"));
    }
  }

  [[noreturn]] void refuse(const std::string& path, const std::string& problem) const {
    throw PlanError(concat(file_, ": ", path, ' ', problem));
  }

  const std::string file_;
  const PlacementShape shape_;
};

}  // namespace

std::vector<Placement> read_placements(const std::filesystem::path& file,
                                       const PlacementShape& shape) {
  try {
    return PlacementReader(file, shape).read();
  } catch (const CheckpointError& error) {
    throw PlanError(error.what());  // the fault is an option's, not the model's
  }
}

std::string placements_json(const std::vector<Placement>& placements) {
  std::vector<std::string> layers;
  for (const Placement& placement : placements) {
    std::vector<std::string> ranks;
    ranks.reserve(placement.ranks());
    for (const std::vector<int>& experts : placement.experts_of_rank)
      ranks.push_back(concat("      [", join(experts), ']'));
    layers.push_back(concat("    [\n", join(ranks, ",\n"), "\n    ]"));
  }
  return concat("{\n  \"format\": \"", kPlacementFormat, "\",\n  \"version\": ", kPlacementVersion,
                ",\n  \"layers\": [\n", join(layers, ",\n"), "\n  ]\n}\n");
}

}  // namespace sluice
