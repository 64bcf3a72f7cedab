#pragma once

#include "checkpoint/json_file.h"
#include "spec/model_spec.h"

namespace sluice {

// The text model's part of config.json: `text_config` if there is one.
Fields text_config(const Fields& config);

bool has_tied_head(const Fields& config);

// Refuses by name any setting that changes the mathematics and is not implemented.
ModelSpec read_model_spec(const Fields& config);

}  // namespace sluice
