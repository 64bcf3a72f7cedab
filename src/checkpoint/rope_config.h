#pragma once

#include "checkpoint/json_file.h"
#include "spec/model_spec.h"

namespace sluice {

// The object that holds RoPE's settings, under either of its names. It is empty if there is none.
Fields rope_parameters(const Fields& config);

// Sets the rotary frequencies and scale of `attention`, whose head_dim is already known.
// `partial_rotary` says whether this family turns only part of each head (a quarter by default).
void read_rope(const Fields& config, bool partial_rotary, int max_positions,
               AttentionSpec& attention);

// YaRN is switched on to go past the trained context, often without raising `max_positions`.
double stretched_context(const Fields& config, int max_positions);

// Which frequencies follow an image's rows and columns. Call it after `read_rope`.
void read_rope_axes(const Fields& config, AttentionSpec& attention);

}  // namespace sluice
