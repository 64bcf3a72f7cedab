#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/json_file.h"
#include "checkpoint/model_weights.h"
#include "checkpoint/module_patterns.h"

namespace sluice {

// A field of a compressed-tensors config. Where it is true, 4-bit weights that the config declares
// as weight-only, for other engines' sake, were made for INT8 inputs.
inline constexpr const char* kInt8InputsField = "sluice_int8_inputs";

// NVFP4's one scale for a matrix is repeated for every group.
inline constexpr Scaling kNvfp4Scaling = {
    .group = 256, .subgroup = 16, .subtype = ScaleType::kE4m3};

// What a checkpoint's metadata says about quantisation. Precision itself comes from the tensors;
// this refuses the schemes whose tensors would be misread, says what they cannot, and informs
// estimates.
class DeclaredQuantization {
 public:
  DeclaredQuantization(const std::filesystem::path& folder, const Fields& config);

  // ModelSlim's type for this very tensor, or "FLOAT".
  std::string listed_type(const std::string& tensor) const;
  bool lists_as_quantized(const std::string& tensor) const {
    return listed_type(tensor) != "FLOAT";
  }

  bool declares(DType dtype) const;
  // Whether some, or all, of its packed integers are asymmetric.
  bool has_zero_points() const;
  bool lacks_symmetric_weights() const;
  int gptq_zero_shortfall() const { return gptq_zero_shortfall_; }
  bool is_block_fp8() const { return is_block_fp8_; }
  bool has_int4() const { return declares(DType::kInt4) || declares(DType::kW4a8); }
  // kW4a8 only if all 4-bit integers were made for INT8 inputs.
  DType int4_dtype() const {
    return declares(DType::kW4a8) && !declares(DType::kInt4) ? DType::kW4a8 : DType::kInt4;
  }
  // The block that every quantised matrix is rotated in, or 0.
  int rotation() const { return rotation_; }
  bool quantizes_cache() const { return quantizes_cache_; }

  // Marks the weights as they would probably be stored. They can no longer be read.
  void imply_storage(ModelWeights& weights) const;

 private:
  struct Scheme {
    DType dtype = DType::kInt8;
    Scaling scaling;
    ModulePatterns targets;
  };

  void read_quantization_config(const Fields& config);
  void read_modelslim(const Fields& description);
  void read_compressed_tensors(const Fields& config);
  void read_block_fp8(const Fields& config);
  void read_gptq(const Fields& config);
  void read_awq(const Fields& config);
  void read_auto_round(const Fields& config);
  Scheme& add_gptq_scheme(const Fields& settings, const Fields& config);
  void read_modelopt(const Fields& config);
  Scheme& add_modelopt_scheme(const Fields& holder);
  const Scheme* scheme_for(const Weight& weight) const;

  std::map<std::string, std::string> modelslim_types_;  // by nested name
  std::vector<Scheme> schemes_;                         // the most particular first
  ModulePatterns ignored_;
  bool is_block_fp8_ = false;
  bool quantizes_cache_ = false;
  int gptq_zero_shortfall_ = 1;
  int rotation_ = 0;
};

}  // namespace sluice
