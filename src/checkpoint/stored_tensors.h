#pragma once

#include <set>
#include <string>

#include "checkpoint/model_weights.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"

namespace sluice {

// The tensors in a checkpoint's files. Each one's own dtype and companions decide how it is read.
class StoredTensors : public TensorProvider {
 public:
  // `index` is by published name. Throws if a tensor shows a scheme that is not implemented.
  StoredTensors(TensorIndex index, const DeclaredQuantization& declared);

  bool has(const std::string& name) const override;
  Weight take(const std::string& name, const Shape& shape, Role role) override;
  std::vector<int64_t> take_integers(const std::string& name, int count) override;

  const TensorIndex& index() const { return index_; }
  bool is_taken(const std::string& name) const { return taken_.contains(name); }
  // Throws if a tensor of the text model was never taken: running without it would be wrong.
  void check_all_taken() const;

 private:
  TensorIndex index_;
  uint64_t files_version_ = version_of_files(index_);
  const DeclaredQuantization& declared_;
  std::set<std::string> taken_;
};

}  // namespace sluice
