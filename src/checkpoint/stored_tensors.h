#pragma once

#include <set>
#include <string>

#include "checkpoint/model_weights.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"

namespace sluice {

// The tensors in a checkpoint's files. Each one's own dtype decides whether it is INT8.
class StoredTensors : public TensorProvider {
 public:
  StoredTensors(TensorIndex index, const DeclaredQuantization& declared)
      : index_(std::move(index)), declared_(declared) {}

  bool has(const std::string& name) const override { return index_.contains(name); }
  Weight take(const std::string& name, const Shape& shape, Role role) override;

  // Throws if a tensor of the text model was never taken: running without it would be wrong.
  void check_all_taken() const;

 private:
  const StoredTensor& take_tensor(const std::string& name);
  StoredTensor take_companion(const std::string& name, int64_t rows);

  TensorIndex index_;
  const DeclaredQuantization& declared_;
  std::set<std::string> taken_;
};

}  // namespace sluice
