#pragma once

#include <filesystem>

#include "checkpoint/json_file.h"
#include "spec/vision_spec.h"

namespace sluice {

// From a `vision_config`, for a decoder of that hidden size.
VisionSpec read_vision_spec(const Fields& vision, int decoder_hidden_size);

// From an image processor's settings, or from whichever of a folder's files holds them.
void read_image_processor(const Fields& processor, VisionSpec& spec);
void read_image_processor(const std::filesystem::path& folder, VisionSpec& spec);

}  // namespace sluice
