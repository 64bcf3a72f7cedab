#pragma once

// Finds a model's weights among a GGUF file's tensors, and undoes what llama.cpp's converter does
// to them. Its zero-centred norms have their 1 added already, and are left so.

#include "checkpoint/model_weights.h"

namespace sluice::gguf {

ModelWeights describe_weights(const ModelSpec& spec, TensorProvider& tensors);

bool has_draft_head(const ModelSpec& spec, const TensorProvider& tensors);
DraftWeights describe_draft_head(const ModelSpec& spec, TensorProvider& tensors);

}  // namespace sluice::gguf
