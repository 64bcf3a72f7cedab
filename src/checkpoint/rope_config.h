#pragma once

#include "checkpoint/json_file.h"
#include "spec/model_spec.h"

namespace sluice {

// Sets the rotary frequencies and scale of `attention`, whose head_dim is already known.
// `partial_rotary` says whether this family turns only part of each head (a quarter by default).
void read_rope(const Fields& config, bool partial_rotary, int max_positions,
               AttentionSpec& attention);

}  // namespace sluice
