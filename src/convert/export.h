#pragma once

#include <set>
#include <string>
#include <vector>

#include "checkpoint/stored_tensors.h"
#include "convert/shard_writer.h"
#include "plan/precision.h"

namespace sluice {

// What a compressed-tensors checkpoint holds for a source checkpoint. Making it reads only headers.
class Export {
 public:
  // A run of rows or bytes of one source tensor.
  struct Piece {
    size_t item = 0;
    int64_t first = 0;
    int64_t count = 0;
    int64_t bytes = 0;  // roughly, as written
  };

  // Throws PlanError if the source cannot be converted so.
  Export(const ModelSpec& spec, StoredTensors& source, Quantize quantize, bool rotate);

  const std::vector<TensorToWrite>& tensors() const { return tensors_; }
  Json quantization_config() const;
  std::vector<Piece> pieces() const;
  // Any thread may call it.
  void write(const Piece& piece, const ShardWriter& shards) const;

 private:
  // A weight in its `format`, or else a tensor that is copied. It fills `tensors_` from `tensor`
  // on: its values, then its scales and shape if it has them.
  struct Item {
    size_t tensor = 0;
    Weight weight;
    const StoredTensor* copied = nullptr;
  };

  void add(Weight weight, const Shape& shape, const StoredTensors& source);
  void add_stacked_experts(const Weight& stack, const Shape& shape);
  void add_converted(const Weight& weight, const Shape& shape);
  void add_copy(const std::string& name, const StoredTensor& tensor);
  void rotate_quantized();

  Quantize quantize_;
  int rotation_ = 0;
  std::vector<Item> items_;
  std::vector<TensorToWrite> tensors_;
  std::set<std::string> ignored_;  // patterns for the linear layers that stay floats
};

}  // namespace sluice
