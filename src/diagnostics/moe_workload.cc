#include "diagnostics/moe_workload.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/text.h"
#include "checkpoint/random_tensors.h"

namespace sluice {

RandomExperts::RandomExperts(const MoeSpec& spec, int hidden_size, DType format) : format_(format) {
  view_.experts = spec.experts;
  view_.top_k = spec.top_k;
  view_.routed = add_ffn(spec.experts, spec.width, hidden_size);
  if (spec.shared_width > 0) view_.shared = add_ffn(0, spec.shared_width, hidden_size);
}

FfnView RandomExperts::add_ffn(int stack, int width, int hidden_size) {
  return {add_matrix(stack, width, hidden_size), add_matrix(stack, width, hidden_size),
          add_matrix(stack, hidden_size, width)};
}

MatrixView RandomExperts::add_matrix(int stack, int rows, int cols) {
  Weight weight = random_weight(concat("matrix ", values_.size()), Role::kExperts, rows + stack,
                                cols, DType::kBf16, 1 / std::sqrt(static_cast<float>(cols)));
  weight.format = format_;
  void* values = values_.emplace_back(weight.size()).data();
  float* scales = scales_.emplace_back(weight.rows).data();
  weight.read(0, weight.rows, values, scales);

  const bool is_int8 = format_ == DType::kInt8;
  const ElementType type = is_int8 ? ElementType::kInt8 : ElementType::kBf16;
  MatrixView matrix{{values, type, {rows, cols}}, TensorView{scales, ElementType::kF32, {rows}}};
  if (stack > 0) {
    matrix = {{values, type, {stack, rows, cols}, {cols, cols, 1}},
              TensorView{scales, ElementType::kF32, {stack, rows}, {1, 1}}};
  }
  if (!is_int8) matrix.scales.reset();
  return matrix;
}

RandomTokens::RandomTokens(const MoeSpec& spec, int hidden_size, int tokens, double skew)
    : top_k_(spec.top_k),
      hidden_size_(hidden_size),
      hidden_(static_cast<size_t>(tokens) * hidden_size),
      weights_(static_cast<size_t>(tokens) * spec.top_k, 1.0F / static_cast<float>(spec.top_k)) {
  std::mt19937 random(tokens);
  std::normal_distribution<float> activation;
  std::ranges::generate(hidden_, [&] { return float_to_bf16(activation(random)); });

  // Adding Gumbel noise to log-probabilities and taking the best samples without replacement.
  std::extreme_value_distribution<double> noise;
  std::vector<std::pair<double, int32_t>> scores(spec.experts);
  for (int token = 0; token < tokens; ++token) {
    for (int expert = 0; expert < spec.experts; ++expert) {
      scores[expert] = {noise(random) - skew * std::log(expert + 1), expert};
    }
    std::ranges::partial_sort(scores, scores.begin() + top_k_, std::greater());
    for (int k = 0; k < top_k_; ++k) ids_.push_back(scores[k].second);
  }
}

MoeTokens RandomTokens::view(int first, int count) const {
  const size_t row = first;
  return {{hidden_.data() + row * hidden_size_, ElementType::kBf16, {count, hidden_size_}},
          {ids_.data() + row * top_k_, ElementType::kInt32, {count, top_k_}},
          {weights_.data() + row * top_k_, ElementType::kF32, {count, top_k_}}};
}

}  // namespace sluice
