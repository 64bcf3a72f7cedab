#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/model_weights.h"
#include "convert/draft_folder.h"

namespace sluice {

struct TensorToWrite {
  std::string name;
  std::string dtype;  // as safetensors spells it
  Shape shape;
  int64_t bytes = 0;
};

// Safetensors shards whose headers and index are written first, so that tensors can follow in any
// order and in pieces.
class ShardWriter {
 public:
  ShardWriter(const DraftFolder& folder, const std::vector<TensorToWrite>& tensors);

  // Bytes of `tensors[tensor]`, from `offset` on. Any thread may call it.
  void write(size_t tensor, int64_t offset, const void* data, int64_t bytes) const;
  void flush() const;

 private:
  struct Place {
    size_t file = 0;
    int64_t offset = 0;
  };

  void add_shard(DraftFile file, const std::vector<TensorToWrite>& tensors,
                 std::vector<size_t> members);

  std::vector<DraftFile> files_;
  std::vector<Place> places_;
};

}  // namespace sluice
