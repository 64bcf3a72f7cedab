#include "convert/export.h"

#include <algorithm>
#include <utility>

#include "base/hadamard.h"
#include "base/int4.h"
#include "base/text.h"
#include "checkpoint/stored_rows.h"
#include "checkpoint/tensor_names.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int64_t kPieceValues = 2 << 20;

// Notes each whole tensor that the model takes.
class TakenTensors : public TensorProvider {
 public:
  explicit TakenTensors(StoredTensors& source) : source_(source) {}

  bool has(const std::string& name) const override { return source_.has(name); }
  Weight take(const std::string& name, const Shape& shape, Role role) override {
    return taken.emplace_back(source_.take(name, shape, role), shape).first;
  }

  std::vector<int64_t> take_integers(const std::string& name, int count) override {
    return source_.take_integers(name, count);
  }

  std::vector<std::pair<Weight, Shape>> taken;

 private:
  StoredTensors& source_;
};

[[noreturn]] void refuse_4_bits(const std::string& tensor) {
  throw PlanError(concat("tensor ", tensor,
                         " is already in 4 bits, and rounding it again would only lose accuracy; "
                         "run this checkpoint as it is, or convert the BF16 release"));
}

// Other engines expect these in floats. So do the draft head and the vision tower, whose own
// quantisation their releases leave out too.
bool stays_float(const Weight& weight) {
  return weight.role == Role::kEmbedding || weight.role == Role::kHead ||
         weight.role == Role::kHyperConnection || weight.role == Role::kPle ||
         is_in_draft_head(weight.name);
}

// It is copied as it is, with its scale and its hash.
bool is_of_ngram_table(const std::string& name) {
  return name.find(".ple_embedding.") != std::string::npos;
}

// For the module of this weight in any layer, under whatever prefix an engine gives the model.
std::string module_pattern(const std::string& name) {
  const size_t layer = name.find("layers.");
  const size_t start = name.find('.', layer + sizeof("layers.") - 1);
  std::string pattern = "re:.*";
  for (const char c : name.substr(start, name.rfind('.') - start))
    pattern += c == '.' ? "\\." : std::string(1, c);
  return pattern + '$';
}

// The prefix and the names of the modules that vLLM reads in place of a stack of experts.
std::pair<std::string, std::vector<std::string>> expert_modules(const std::string& stack) {
  const std::string prefix = stack.substr(0, stack.rfind('.') + 1);
  if (stack.ends_with("gate_up_proj")) return {prefix, {"gate_proj", "up_proj"}};
  if (stack.ends_with("down_proj")) return {prefix, {"down_proj"}};
  const std::string granite =
      stack.substr(0, stack.find("block_sparse_moe.")) + "block_sparse_moe.experts.";
  if (stack.ends_with("input_linear.weight")) return {granite, {"w1", "w3"}};
  return {granite, {"w2"}};
}

Json config_group(int bits, const std::string& target) {
  Json group = Json::parse(R"({
    "format": "int-quantized",
    "weights": {"type": "int", "symmetric": true, "dynamic": false, "strategy": "channel"},
    "input_activations":
        {"type": "int", "symmetric": true, "dynamic": true, "strategy": "token", "num_bits": 8}})");
  group["targets"].push_back(target);
  group["weights"]["num_bits"] = bits;
  if (bits == 4) {
    // vLLM takes packed 4-bit weights only as weight-only.
    group["format"] = "pack-quantized";
    group["input_activations"] = nullptr;
    group["weights"]["strategy"] = "group";
    group["weights"]["group_size"] = kInt4Scaling.group;
  }
  return group;
}

}  // namespace

Export::Export(const ModelSpec& spec, StoredTensors& source, Quantize quantize, bool rotate)
    : quantize_(quantize),
      ignored_{"lm_head", "re:.*\\.lm_head$", "re:.*visual\\..*", "re:.*mtp\\..*"} {
  TakenTensors model(source);
  describe_weights(spec, model);
  source.check_all_taken();
  if (spec.count(FeedForward::kMoe) == 0) quantize_ = Quantize::kW8a8;
  if (spec.hyper.streams > 0) ignored_.insert({"re:.*hyper_connection.*", "re:.*\\.ple\\..*"});
  for (const auto& [weight, shape] : model.taken) {
    if (!is_of_ngram_table(weight.name)) add(weight, shape, source);
  }

  // Outside the model, what the source quantised goes back to floats: the new config ignores it.
  for (const auto& [name, tensor] : source.index()) {
    if (source.is_taken(name) || tensor.shape.size() < 2 || tensor.bytes == 0) continue;
    const bool is_weight = name.ends_with(".weight") || name.ends_with("_proj");
    if (name.ends_with("_packed") || name.ends_with(".qweight") ||
        (is_weight && tensor.dtype == "U8"))
      refuse_4_bits(name);
    if (is_weight && !is_float(tensor))
      add(source.take(name, tensor.shape, Role::kHead), tensor.shape, source);
  }
  for (const auto& [name, tensor] : source.index()) {
    if (!source.is_taken(name) || is_of_ngram_table(name)) add_copy(name, tensor);
  }
  if (rotate) rotate_quantized();
}

void Export::add(Weight weight, const Shape& shape, const StoredTensors& source) {
  if (is_4_bit(weight.stored)) refuse_4_bits(weight.name);
  // Asked of floats, so that a small matrix is left out even where the source quantised it.
  Weight floats;
  floats.role = weight.role;
  weight.format = stays_float(weight) ? DType::kBf16 : quantized_format(floats, quantize_);
  weight.rotation = 0;
  if (is_quantized(weight.format)) {
    return shape.size() == 3 ? add_stacked_experts(weight, shape) : add_converted(weight, shape);
  }
  if (weight.role != Role::kVector && !stays_float(weight))
    ignored_.insert(module_pattern(weight.name));
  is_quantized(weight.stored) ? add_converted(weight, shape)
                              : add_copy(weight.name, source.index().at(weight.name));
}

// Quantised releases have a module for each expert's gate, up and down.
void Export::add_stacked_experts(const Weight& stack, const Shape& shape) {
  const auto [prefix, parts] = expert_modules(stack.name);
  const auto rows = static_cast<int>(shape[1] / std::ssize(parts));
  for (int index = 0; index < stack.rows / rows; ++index) {
    Weight part = stack.slice_rows(index * rows, rows);
    part.name = concat(prefix, index / parts.size(), '.', parts[index % parts.size()], ".weight");
    add_converted(part, {rows, stack.cols});
  }
}

void Export::add_converted(const Weight& weight, const Shape& shape) {
  items_.push_back({.tensor = tensors_.size(), .weight = weight});
  const auto add_tensor = [&](const char* suffix, const char* dtype, int64_t cols, int size) {
    Shape stored = shape;
    stored.back() = cols;
    tensors_.push_back({weight.name + suffix, dtype, stored, weight.rows * cols * size});
  };
  if (weight.format == DType::kBf16) return add_tensor("", "BF16", weight.cols, 2);
  if (weight.format == DType::kInt8) {
    add_tensor("", "I8", weight.cols, 1);
    return add_tensor("_scale", "F32", 1, 4);
  }
  if (weight.cols % kInt4Scaling.group != 0) {
    throw PlanError(concat("tensor ", weight.name, " has ", weight.cols,
                           " inputs, and a W4A8 checkpoint needs a multiple of ",
                           kInt4Scaling.group, "; use --to w8a8, or --quantize w4a8 on loading"));
  }
  add_tensor("_packed", "I32", weight.cols / 8, 4);
  add_tensor("_scale", "BF16", weight.cols / kInt4Scaling.group, 2);
  tensors_.push_back({weight.name + "_shape", "I64", {std::ssize(shape)}, 8 * std::ssize(shape)});
}

void Export::add_copy(const std::string& name, const StoredTensor& tensor) {
  items_.push_back({.tensor = tensors_.size(), .weight = {}, .copied = &tensor});
  tensors_.push_back({name, tensor.dtype, tensor.shape, tensor.bytes});
}

// The config has room for one block size, so it must suit every matrix.
void Export::rotate_quantized() {
  rotation_ = kLargestRotation;
  for (const Item& item : items_) {
    if (!is_quantized(item.weight.format)) continue;
    rotation_ = std::min(rotation_, rotation_block(item.weight.cols));
    if (rotation_ > 0) continue;
    throw PlanError(concat("tensor ", item.weight.name, " has ", item.weight.cols,
                           " inputs, and --rotate needs a multiple of 32"));
  }
  for (Item& item : items_) {
    if (is_quantized(item.weight.format)) item.weight.rotation = rotation_;
  }
}

Json Export::quantization_config() const {
  Json config;
  config["quant_method"] = "compressed-tensors";
  config["quantization_status"] = "compressed";
  config["format"] = quantize_ == Quantize::kW4a8 ? "mixed-precision" : "int-quantized";
  for (const std::string& pattern : ignored_) config["ignore"].push_back(pattern);
  config["config_groups"]["group_0"] = config_group(8, "Linear");
  if (quantize_ == Quantize::kW4a8) {
    config[kInt8InputsField] = true;
    config["config_groups"]["group_1"] =
        config_group(4, R"(re:.*\.experts\.\d+\.((gate|up|down)_proj|w[123])$)");
  }
  if (rotation_ == 0) return config;
  Json scheme = Json::parse(R"({"type": "hadamard", "randomize": false, "apply": [
    {"targets": ["Linear"], "location": "input", "inverse": false},
    {"targets": ["Linear"], "location": "weight_input", "inverse": true}]})");
  scheme["head_dim"] = rotation_;
  for (Json& step : scheme["apply"]) step["ignore"] = config["ignore"];
  config["transform_config"]["config_groups"]["v"] = scheme;
  return config;
}

std::vector<Export::Piece> Export::pieces() const {
  std::vector<Piece> pieces;
  for (size_t index = 0; index < items_.size(); ++index) {
    const Item& item = items_[index];
    const bool copies = item.copied != nullptr;
    const int64_t total = copies ? item.copied->bytes : item.weight.rows;
    const int64_t step = ceil_div<int64_t>(kPieceValues, copies ? 1 : item.weight.cols);
    const int64_t unit_bytes = copies ? 1 : item.weight.bytes(item.weight.format) / total;
    for (int64_t first = 0; first < total; first += step) {
      const int64_t count = std::min(step, total - first);
      pieces.push_back({index, first, count, count * unit_bytes});
    }
  }
  return pieces;
}

void Export::write(const Piece& piece, const ShardWriter& shards) const {
  const Item& item = items_[piece.item];
  const Weight& weight = item.weight;
  const int64_t stride = item.copied != nullptr ? 1 : row_bytes(weight.format, weight.cols);
  std::vector<std::byte> values(piece.count * stride);
  const Scaling scaling = weight.format == DType::kW4a8 ? kInt4Scaling : Scaling();
  std::vector<float> scales;
  if (item.copied != nullptr) {
    item.copied->shard->read(item.copied->offset + piece.first, piece.count, values.data());
  } else {
    scales.resize(piece.count * scaling.per_row(weight.cols));
    weight.read(static_cast<int>(piece.first), static_cast<int>(piece.count), values.data(),
                scales.data());
  }
  shards.write(item.tensor, piece.first * stride, values.data(), std::ssize(values));
  if (!is_quantized(weight.format)) return;

  const int64_t scale_stride = scaling.bytes_per_row(weight.cols);
  values.resize(piece.count * scale_stride);
  encode_scales(scaling.type, scales.data(), std::ssize(scales), values.data());
  shards.write(item.tensor + 1, piece.first * scale_stride, values.data(), std::ssize(values));
  if (weight.format != DType::kW4a8 || piece.first > 0) return;

  Shape shape = tensors_[item.tensor].shape;
  shape.back() = weight.cols;
  shards.write(item.tensor + 2, 0, shape.data(), 8 * std::ssize(shape));
}

}  // namespace sluice
