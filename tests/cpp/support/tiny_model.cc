#include "support/tiny_model.h"

#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "base/numbers.h"
#include "base/text.h"

namespace sluice::test {

std::string tiny_config(int context) {
  return concat(R"({
    "model_type": "qwen3_5_moe", "hidden_size": 70,
    "num_hidden_layers": 3, "mtp_num_hidden_layers": 1, "full_attention_interval": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 26,
    "linear_num_key_heads": 3, "linear_num_value_heads": 6,
    "linear_key_head_dim": 19, "linear_value_head_dim": 13,
    "num_experts": 11, "num_experts_per_tok": 3,
    "moe_intermediate_size": 37, "shared_expert_intermediate_size": 67,
    "vocab_size": )",
                kTinyVocabulary, R"(, "max_position_embeddings": )", context, '}');
}

std::vector<Token> random_tokens(int length, uint64_t seed) {
  std::vector<Token> tokens(length);
  uint64_t state = mix_bits(seed) + length;
  for (Token& token : tokens) token = static_cast<Token>(mix_bits(state++) % kTinyVocabulary);
  return tokens;
}

Request sampled_request(std::vector<Token> prompt, int max_tokens) {
  Request request;
  request.params.temperature = 2;
  request.params.seed = prompt.size();
  request.params.max_tokens = max_tokens;
  request.prompt = std::move(prompt);
  return request;
}

EngineOptions TinyModel::options() {
  EngineOptions options;
  options.threads = 1;
  options.max_num_seqs = 256;  // so that a step can score a whole prompt
  options.max_num_batched_tokens = 256;
  options.cache_memory = "48MiB";  // with AVX-512, the padded state slots alone take 29
  return options;
}

Plan TinyModel::plan(const std::string& quantize) {
  EngineOptions chosen = options();
  chosen.quantize = quantize;
  return make_plan(random_checkpoint(tiny_config()), cpu::find_device(), chosen);
}

TinyModel::TinyModel(const Plan& plan, const cpu::Kernels& kernels)
    : TinyModel(plan, cpu::make_backend(plan, kernels)) {}

TinyModel::TinyModel(const Plan& plan, Backend backend)
    : core_(plan, std::make_unique<Executor>(random_checkpoint(tiny_config()), plan,
                                             std::move(backend))) {}

const Sequence& TinyModel::generate(Request request) {
  return enqueue(core_.factory.for_generation(std::move(request)));
}

const Sequence& TinyModel::score(std::vector<Token> tokens) {
  return enqueue(core_.factory.for_scoring(std::move(tokens), scores_.emplace_back()));
}

const Sequence& TinyModel::enqueue(std::unique_ptr<Sequence> sequence) {
  core_.scheduler.add(*sequence);
  return *sequences_.emplace_back(std::move(sequence));
}

void TinyModel::step() {
  core_.iterate();
  core_.scheduler.free_finished();
}

void TinyModel::finish() {
  while (!core_.scheduler.idle()) step();
}

std::vector<float> TinyModel::logits(std::vector<Token> tokens) {
  score(std::move(tokens));
  finish();
  return scores_.back();
}

}  // namespace sluice::test
