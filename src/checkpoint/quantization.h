#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/json_file.h"

namespace sluice {

// What a checkpoint's metadata says about quantisation. Precision itself comes from the tensors;
// this refuses the schemes whose tensors would be misread, and informs estimates.
class DeclaredQuantization {
 public:
  DeclaredQuantization(const std::filesystem::path& folder, const Fields& config);

  // Whether the metadata names this very tensor as INT8.
  bool lists_as_int8(const std::string& tensor) const;
  // Whether it declares INT8 for linear layers at large.
  bool int8_linears() const { return int8_linears_; }

 private:
  Json modelslim_types_ = Json::object();
  bool int8_linears_ = false;
};

}  // namespace sluice
