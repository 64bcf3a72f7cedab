#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "checkpoint/json_file.h"
#include "checkpoint/safetensors.h"

namespace sluice::gguf {

// The headers of a GGUF file, or of all the parts of a split one.
struct File {
  Fields fields() const { return {metadata, name + ": "}; }

  std::string name;
  Json metadata = Json::object();  // flat, by the format's own keys
  TensorIndex tensors;             // with ggml's names for dtypes, and the contiguous axis last
  bool has_data = true;            // if not, every part ends where its header does
};

// `path` may be any of the parts. Throws CheckpointError unless every tensor is of a known type and
// lies within its file.
File open(const std::filesystem::path& path);

// The length of one part's header. Throws CheckpointError if that is not whole.
int64_t header_bytes(const std::filesystem::path& path);

}  // namespace sluice::gguf
