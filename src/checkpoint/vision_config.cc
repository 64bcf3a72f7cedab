#include "checkpoint/vision_config.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace sluice {
namespace {

void require_setting(const Fields& fields, const char* key, const Json& implemented) {
  if (fields.has(key) && *fields.find(key) != implemented)
    fields.refuse(key, concat("only ", implemented.dump(), " is implemented"));
}

void read_channels(const Fields& processor, const char* key,
                   std::array<float, kImageChannels>& channels) {
  const Json* value = processor.find(key);
  if (value == nullptr) return;
  if (!value->is_array() || value->size() != channels.size() ||
      !std::ranges::all_of(*value, &Json::is_number))
    processor.refuse(key, "expected three numbers");
  value->get_to(channels);
}

}  // namespace

VisionSpec read_vision_spec(const Fields& vision, int decoder_hidden_size) {
  require_setting(vision, "in_channels", kImageChannels);
  require_setting(vision, "temporal_patch_size", kPatchFrames);
  require_setting(vision, "hidden_act", "gelu_pytorch_tanh");
  require_setting(vision, "deepstack_visual_indexes", Json::array());
  VisionSpec spec;
  spec.depth = vision.integer("depth", 1, 256);
  spec.hidden_size = vision.integer("hidden_size", 1, 1 << 13);
  spec.intermediate_size = vision.integer("intermediate_size", 1, 1 << 15);
  spec.heads = vision.integer("num_heads", 1, 256);
  if (spec.hidden_size % (4 * spec.heads) != 0)
    vision.refuse("num_heads", "each head's share of hidden_size must be a multiple of 4");
  spec.patch_size = vision.integer("patch_size", 1, 64, 16);
  spec.merge_size = vision.integer("spatial_merge_size", 1, 4, 2);
  const int positions = vision.integer("num_position_embeddings", 1, 1 << 16, 2304);
  spec.table_side = static_cast<int>(std::sqrt(positions));
  if (spec.table_side * spec.table_side != positions)
    vision.refuse("num_position_embeddings", "it must be a square");
  spec.out_hidden_size = vision.integer("out_hidden_size", 1, INT32_MAX);
  if (spec.out_hidden_size != decoder_hidden_size)
    vision.refuse("out_hidden_size", concat("the model's hidden size is ", decoder_hidden_size));
  return spec;
}

void read_image_processor(const Fields& processor, VisionSpec& spec) {
  constexpr int kBicubic = 3;
  for (const char* key : {"do_resize", "do_rescale", "do_normalize"})
    require_setting(processor, key, true);
  require_setting(processor, "resample", kBicubic);
  read_channels(processor, "image_mean", spec.mean);
  read_channels(processor, "image_std", spec.deviation);
  if (std::ranges::min(spec.deviation) <= 0) processor.refuse("image_std", "each must be positive");
  // Despite their names, the edges count pixels.
  if (processor.has("size")) {
    const Fields size = processor.object("size");
    spec.min_pixels = size.integer("shortest_edge", 1, INT32_MAX, spec.min_pixels);
    spec.max_pixels = size.integer("longest_edge", 1, INT32_MAX, spec.max_pixels);
  }
  spec.min_pixels = processor.integer("min_pixels", 1, INT32_MAX, spec.min_pixels);
  spec.max_pixels = processor.integer("max_pixels", 1, INT32_MAX, spec.max_pixels);
}

void read_image_processor(const std::filesystem::path& folder, VisionSpec& spec) {
  const auto read_file = [&](const char* name, const char* section) {
    const std::filesystem::path file = folder / name;
    if (std::error_code error; !std::filesystem::exists(file, error)) return;
    const Json json = read_json_object(file);
    const Fields fields(json, file.string() + ": ");
    if (section == nullptr) return read_image_processor(fields, spec);
    if (fields.has(section)) read_image_processor(fields.object(section), spec);
  };
  read_file("preprocessor_config.json", nullptr);
  read_file("processor_config.json", "image_processor");
}

}  // namespace sluice
