#include "checkpoint/matrix_formats.h"

#include <functional>
#include <numeric>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int kBlockRows = 128;  // that share a scale in block FP8
constexpr std::string_view kStaticRemark =
    "inputs get a scale for each token, in place of its one static scale";

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

// "a.b.weight" gives "a.b.". Stacked experts have no such ending.
std::string module_prefix(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.') + 1) : name + '.';
}

class MatrixDescriber {
 public:
  MatrixDescriber(const std::string& name, const Shape& shape, const DeclaredQuantization& declared,
                  TakeTensor take)
      : name_(name), module_(module_prefix(name)), shape_(shape), declared_(declared), take_(take) {
    matrix_.cols = static_cast<int>(shape.back());
    matrix_.rows = element_count(shape) / matrix_.cols;
  }

  StoredMatrix run(bool may_be_quantized) {
    const StoredTensor* tensor = nullptr;
    for (const std::string& name : stored_names(name_)) {
      if (tensor == nullptr) tensor = take_(name);
    }
    matrix_.values = tensor != nullptr ? *tensor : require(name_);
    const std::string& dtype = matrix_.values.dtype;
    if (matrix_.values.name.ends_with(".qweight") && may_be_quantized) {
      gptq_or_awq();
    } else if (matrix_.values.name.ends_with("_packed") && may_be_quantized) {
      dtype == "U8" ? fp4() : packed_integers();
    } else if (is_float(matrix_.values)) {
      floats();
    } else if (!may_be_quantized) {
      refuse_dtype(matrix_.values, "BF16, F16 or F32");
    } else if (dtype == "I8") {
      signed_bytes();
    } else if (dtype == "F8_E4M3") {
      fp8();
    } else if (dtype == "U8") {
      fp4();
    } else {
      refuse_dtype(matrix_.values, "BF16, F16, F32, I8, F8_E4M3 or U8");
    }
    return matrix_;
  }

 private:
  using Content = FixedTensor::Content;

  void floats() {
    const std::string& dtype = matrix_.values.dtype;
    values_are(dtype == "BF16" ? DType::kBf16 : dtype == "F16" ? DType::kF16 : DType::kF32, shape_);
    if (declared_.lists_as_quantized(name_) || take_(name_ + "_scale") != nullptr ||
        take_(name_ + "_scale_inv") != nullptr) {
      refuse_dtype(matrix_.values, "I8 or F8_E4M3, since it is a quantised weight");
    }
  }

  void signed_bytes() {
    if (take_(module_ + "scale_bias") != nullptr ||
        declared_.listed_type(name_) == "W4A8_DYNAMIC") {
      // `scale_bias` corrects an Ascend kernel, and is no part of the weights.
      Shape pairs = shape_;
      pairs[pairs.size() - 2] = ceil_div<int64_t>(pairs[pairs.size() - 2], 2);
      values_are(DType::kW4a8, pairs, CodeLayout::kSignedRowPairs);
      scales_are(require(name_ + "_scale"), /*grouped=*/false);
    } else if (take_(module_ + "deq_scale") != nullptr || declared_.listed_type(name_) == "W8A8") {
      static_int8(require(module_ + "deq_scale"));
    } else {
      const StoredTensor& scales = require(name_ + "_scale");
      const bool is_4_bit = declared_.has_int4() && scales_per_row(scales) > 1;
      values_are(is_4_bit ? declared_.int4_dtype() : DType::kInt8, shape_,
                 is_4_bit ? CodeLayout::kSignedBytes : CodeLayout::kRows);
      scales_are(scales, is_4_bit);
      skip_static_inputs();
    }
    for (const char* suffix : {"_offset", "_zero_point"}) fix(name_ + suffix, Content::kZeros);
    fix(name_ + "_g_idx", Content::kGroupIndices);
  }

  // `quant_bias` is the bias, which is stored too, and the correction for `input_offset`.
  void static_int8(const StoredTensor& product) {
    values_are(DType::kInt8, shape_);
    const StoredTensor& input_scale = require(module_ + "input_scale");
    if (!is_float(input_scale)) refuse_dtype(input_scale, "BF16, F16 or F32");
    if (element_count(input_scale.shape) != 1) refuse_shape(input_scale, "expected [1]");
    take_(module_ + "quant_bias");
    skip_static_inputs();
    if (const StoredTensor* scales = take_(name_ + "_scale")) return scales_are(*scales, false);
    if (product.dtype != "F32" && product.dtype != "I64") refuse_dtype(product, "F32 or I64");
    place_scales(product, /*grouped=*/false).divisor = input_scale;
  }

  void fp8() {
    values_are(DType::kFp8, shape_);
    // The shards of an n-gram table have one scale between them.
    if (const size_t shard = name_.rfind(".shard_"); shard != std::string::npos) {
      if (const StoredTensor* scale = take_(name_.substr(0, shard) + ".weight_scale"))
        return scales_are(*scale, /*grouped=*/false);
    }
    const StoredTensor* inverse = take_(name_ + "_scale_inv");  // a multiplier, despite its name
    const bool is_inverse = inverse != nullptr || declared_.is_block_fp8();
    const StoredTensor& scales = require(name_ + (is_inverse ? "_scale_inv" : "_scale"));
    scales.dtype == "U8" ? mx_scales_are(scales) : scales_are(scales, /*grouped=*/true);
    for (const char* suffix : {"_offset", "_zero_point"}) fix(name_ + suffix, Content::kZeros);
    take_(module_ + "input_scale");
  }

  void fp4() {
    values_are(DType::kFp4, with_cols(ceil_div(matrix_.cols, 2)));
    const StoredTensor& scales = require(name_ + "_scale");
    scales.dtype == "F8_E4M3" ? nvfp4_scales_are(scales) : mx_scales_are(scales);
  }

  // ModelOpt's global scale is a multiplier, and that of compressed-tensors a divisor.
  void nvfp4_scales_are(const StoredTensor& scales) {
    const Shape expected = with_cols(ceil_div(matrix_.cols, kNvfp4Scaling.subgroup));
    if (scales.shape != expected) refuse_shape(scales, concat("expected [", join(expected), ']'));
    const bool is_inverse = matrix_.values.name.ends_with("_packed");
    const StoredTensor& global = require(name_ + (is_inverse ? "_global_scale" : "_scale_2"));
    if (!is_float(global)) refuse_dtype(global, "BF16, F16 or F32");
    if (element_count(global.shape) != 1) refuse_shape(global, "expected [1]");
    matrix_.scaling = kNvfp4Scaling;
    matrix_.scales = {.tensor = scales, .global = global, .global_is_inverse = is_inverse};
    for (const char* name : {"input_scale", "input_global_scale"}) take_(module_ + name);
  }

  void packed_integers() {
    if (matrix_.values.dtype != "I32") refuse_dtype(matrix_.values, "I32 or U8");
    const StoredTensor* zero_points = take_(name_ + "_zero_point");
    const bool is_asymmetric = zero_points != nullptr && declared_.has_zero_points();
    if (const Shape bytes = with_cols(ceil_div(matrix_.cols, 4));
        matrix_.values.shape == bytes && declared_.declares(DType::kGroupedInt8)) {
      values_are(DType::kGroupedInt8, bytes);
    } else {
      values_are(is_asymmetric ? DType::kInt4 : declared_.int4_dtype(),
                 with_cols(ceil_div(matrix_.cols, 8)));
    }
    scales_are(require(name_ + "_scale"), /*grouped=*/true);
    take_(name_ + "_shape");
    if (is_asymmetric || declared_.lacks_symmetric_weights()) {
      zero_points_are(require(name_ + "_zero_point"), 0);
    } else {
      fix(name_ + "_zero_point", Content::kMidpoints);
    }
    fix(name_ + "_g_idx", Content::kGroupIndices);
  }

  // The shape of the codes tells the two apart, and gives GPTQ's bits.
  void gptq_or_awq() {
    if (matrix_.values.dtype != "I32") refuse_dtype(matrix_.values, "I32");
    if (matrix_.cols % 8 != 0) refuse_shape(matrix_.values, "that needs a multiple of 8 inputs");
    const Shape awq = {matrix_.cols, matrix_.rows / 8};
    const Shape bytes = {matrix_.cols / 4, matrix_.rows};
    const bool is_awq = matrix_.values.shape == awq && matrix_.rows % 8 == 0;
    if (is_awq) {
      values_are(DType::kInt4, awq, CodeLayout::kOutputPacked);
    } else if (matrix_.values.shape == bytes) {
      values_are(DType::kGroupedInt8, bytes, CodeLayout::kInputMajor);
    } else {
      values_are(DType::kInt4, {matrix_.cols / 8, matrix_.rows}, CodeLayout::kInputMajor);
    }
    const StoredTensor& scales = require(module_ + "scales");
    if (!is_float(scales)) refuse_dtype(scales, "BF16, F16 or F32");
    if (scales.shape.size() != 2 || scales.shape[1] != matrix_.rows ||
        !find_group(scales.shape[0])) {
      refuse_shape(scales,
                   concat("expected [groups of 32, 64, 128, ... inputs, ", matrix_.rows, ']'));
    }
    matrix_.scaling.type = scale_type_of(scales);
    matrix_.scales = {.tensor = scales};
    if (is_awq || declared_.has_zero_points()) {
      zero_points_are(require(module_ + "qzeros"), is_awq ? 0 : declared_.gptq_zero_shortfall());
    } else {
      fix(module_ + "qzeros", Content::kGptqZeros);
    }
    fix(module_ + "g_idx", Content::kGroupIndices);
  }

  void zero_points_are(const StoredTensor& tensor, int shortfall) {
    const int64_t words = ceil_div<int64_t>(matrix_.rows * dtype_bits(matrix_.dtype), 32);
    const int64_t groups = matrix_.scaling.per_row(matrix_.cols);
    const Shape expected = matrix_.is_transposed() ? Shape{groups, words} : Shape{words, groups};
    if (tensor.dtype != "I32") refuse_dtype(tensor, "I32");
    if (tensor.shape != expected) refuse_shape(tensor, concat("expected [", join(expected), ']'));
    matrix_.zero_points = {tensor, shortfall};
    matrix_.scaling.offsets = Offsets::kZeroPoints;
    if (matrix_.scaling.group == 0) matrix_.scaling.group = round_up(matrix_.cols, kScaleBlock);
  }

  void skip_static_inputs() {
    if (take_(module_ + "input_scale") != nullptr) matrix_.remark = kStaticRemark;
    take_(module_ + "input_offset");
    take_(module_ + "input_zero_point");
  }

  Shape with_cols(int64_t cols) const {
    Shape shape = shape_;
    shape.back() = cols;
    return shape;
  }

  void values_are(DType dtype, const Shape& shape, CodeLayout layout = CodeLayout::kRows) {
    if (matrix_.values.shape != shape) {
      refuse_shape(matrix_.values, concat("config.json implies [", join(shape), ']'));
    }
    matrix_.dtype = dtype;
    matrix_.layout = layout;
  }

  static int64_t scales_per_row(const StoredTensor& scales) {
    if (scales.shape.size() == 4) return scales.shape[2];  // ModelOpt's blocks: [n, 1, k, 1]
    return scales.shape.size() < 2 ? 1 : scales.shape.back();
  }

  // Configs with a group that is no power of two have been refused.
  bool find_group(int64_t per_row) {
    for (int group = kScaleBlock; per_row != 1 && group < matrix_.cols; group *= 2) {
      if (ceil_div(matrix_.cols, group) == per_row) matrix_.scaling.group = group;
    }
    return per_row == 1 || matrix_.scaling.group > 0;
  }

  void scales_are(const StoredTensor& scales, bool grouped) {
    if (!is_float(scales)) refuse_dtype(scales, "BF16, F16 or F32");
    place_scales(scales, grouped);
  }

  void mx_scales_are(const StoredTensor& scales) {
    if (scales.dtype != "U8") refuse_dtype(scales, "U8");
    const Shape expected = with_cols(ceil_div(matrix_.cols, kScaleBlock));
    if (scales.shape != expected) refuse_shape(scales, concat("expected [", join(expected), ']'));
    place_scales(scales, /*grouped=*/true);
  }

  // A row of scales serves one row of the matrix, all of them or, in FP8, a block.
  StoredScales& place_scales(const StoredTensor& scales, bool grouped) {
    const int64_t count = element_count(scales.shape);
    const int64_t per_row = scales_per_row(scales);
    const bool blocks_fit = shape_.size() == 2 || shape_[shape_.size() - 2] % kBlockRows == 0;
    const bool is_block = matrix_.dtype == DType::kFp8 && blocks_fit &&
                          count == ceil_div<int64_t>(matrix_.rows, kBlockRows) * per_row;
    const int64_t rows_per_scale = count == matrix_.rows * per_row ? 1
                                   : count == 1                    ? matrix_.rows
                                   : is_block                      ? kBlockRows
                                                                   : 0;
    const bool has_columns = grouped ? find_group(per_row) : per_row == 1;
    const int group = matrix_.scaling.group;
    const bool is_square = rows_per_scale != kBlockRows || count == 1 ||
                           (group == 0 ? matrix_.cols <= kBlockRows : group == kBlockRows);
    if (rows_per_scale == 0 || !has_columns || !is_square) {
      refuse_shape(scales,
                   concat("expected [", matrix_.rows, ", 1]",
                          grouped ? ", or one for each group or block of the weights" : ""));
    }
    matrix_.scaling.type = scale_type_of(scales);
    return matrix_.scales.emplace(StoredScales{scales, rows_per_scale});
  }

  void fix(const std::string& name, Content content) {
    const StoredTensor* tensor = take_(name);
    if (tensor == nullptr) return;
    if (content == Content::kGroupIndices && tensor->dtype != "I32") refuse_dtype(*tensor, "I32");
    if (tensor->bytes > 4 * matrix_.rows * matrix_.cols) refuse_shape(*tensor, "that is too large");
    matrix_.fixed.push_back({*tensor, content});
  }

  const StoredTensor& require(const std::string& name) const {
    if (const StoredTensor* tensor = take_(name)) return *tensor;
    throw CheckpointError(concat("tensor ", name, " is missing from the checkpoint"));
  }

  [[noreturn]] static void refuse_dtype(const StoredTensor& tensor, const char* expected) {
    refuse_tensor(tensor, concat("has dtype ", tensor.dtype, "; expected ", expected));
  }

  [[noreturn]] static void refuse_shape(const StoredTensor& tensor, const std::string& problem) {
    refuse_tensor(tensor, concat("has shape [", join(tensor.shape), "]; ", problem));
  }

  const std::string& name_;
  const std::string module_;
  const Shape& shape_;
  const DeclaredQuantization& declared_;
  TakeTensor take_;
  StoredMatrix matrix_;
};

}  // namespace

std::vector<std::string> stored_names(const std::string& name) {
  return {name, name + "_packed", module_prefix(name) + "qweight"};
}

StoredMatrix describe_matrix(const std::string& name, const Shape& shape, bool may_be_quantized,
                             const DeclaredQuantization& declared, TakeTensor take) {
  return MatrixDescriber(name, shape, declared, take).run(may_be_quantized);
}

}  // namespace sluice
