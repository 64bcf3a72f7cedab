#pragma once

#include <set>
#include <string>

#include "checkpoint/gguf/file.h"
#include "checkpoint/model_weights.h"

namespace sluice::gguf {

// The tensors of a GGUF file, by ggml's names.
class Tensors : public TensorProvider {
 public:
  explicit Tensors(const File& file) : file_(file) {}

  bool has(const std::string& name) const override { return file_.tensors.contains(name); }
  Weight take(const std::string& name, const Shape& shape, Role role) override;
  // From the metadata, which must have them.
  std::vector<int64_t> take_integers(const std::string& name, int count) override;

  // Throws if a tensor was never taken, unless it is of the MTP head.
  void check_all_taken(const ModelSpec& spec) const;

 private:
  const StoredTensor* take_if_present(const std::string& name);

  const File& file_;
  uint64_t files_version_ = version_of_files(file_.tensors);
  std::set<std::string> taken_;
};

}  // namespace sluice::gguf
