#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "engine/engine_core.h"

namespace sluice::test {

inline constexpr int kTinyVocabulary = 131;

// A hybrid MoE model's config.json, in which no size is a multiple of 4.
std::string tiny_config(int context = 509);

std::vector<Token> random_tokens(int length, uint64_t seed = 0);

// Hot enough that the last bits of the logits decide some draws.
Request sampled_request(std::vector<Token> prompt, int max_tokens);

// The tiny model in a engine core that the test drives.
class TinyModel {
 public:
  static EngineOptions options();
  // The plan for the CPU, which a test may adjust.
  static Plan plan(const std::string& quantize = "none");

  TinyModel(const Plan& plan, const cpu::Kernels& kernels);
  TinyModel(const Plan& plan, Backend backend);

  // Each queues a sequence, which lasts as long as the model.
  const Sequence& generate(Request request);
  const Sequence& score(std::vector<Token> tokens);

  void step();
  // Steps until every sequence has finished.
  void finish();
  std::vector<float> logits(std::vector<Token> tokens);
  EngineStats stats() const { return core_.scheduler.stats(); }

 private:
  const Sequence& enqueue(std::unique_ptr<Sequence> sequence);

  EngineCore core_;
  std::vector<std::unique_ptr<Sequence>> sequences_;
  std::deque<std::vector<float>> scores_;
};

}  // namespace sluice::test
