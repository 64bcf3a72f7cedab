#include <cmath>

#include "base/text.h"
#include "checkpoint/random_tensors.h"
#include "checks/checks.h"
#include "checks/scenario.h"
#include "engine/engine_core.h"
#include "plan/vision.h"

namespace sluice::checks {
namespace {

VisionWeights random_tower(int out_hidden_size) {
  const VisionSpec spec = {.depth = 1,
                           .hidden_size = 144,
                           .intermediate_size = 77,
                           .heads = 2,
                           .patch_size = 4,
                           .merge_size = 2,
                           .table_side = 5,
                           .out_hidden_size = out_hidden_size,
                           .max_pixels = 40 * 32};
  RandomTensors tensors([](const std::string&, Role) { return DType::kBf16; });
  VisionWeights tower = describe_tower(spec, TowerLayout::kTransformers, tensors);
  tower.update_each([](Weight& weight) { weight.offset = weight.rows == 1 ? 1 : 0; });
  return tower;
}

Image random_image(int width, int height) {
  std::vector<uint8_t> rgb(size_t{3} * width * height);
  for (size_t i = 0; i < rgb.size(); ++i) rgb[i] = static_cast<uint8_t>(mix_bits(i));
  return {width, height, rgb};
}

class Server {
 public:
  Server(const Target& target, int drafts, EngineOptions options = {}) {
    Checkpoint checkpoint = scenario_checkpoint(Size::kTiny);
    checkpoint.vision = random_tower(checkpoint.spec.hidden_size);
    for (size_t pair = 0; pair < checkpoint.spec.attention.rope_frequencies.size(); ++pair)
      checkpoint.spec.attention.rope_axes.push_back(static_cast<int>(pair % 3));
    options.max_num_seqs = 2;
    options.max_num_batched_tokens = 128;
    options.num_speculative_tokens = drafts;
    Plan plan = make_plan(checkpoint, target.device, options);
    plan.speculation.adapts = false;
    core_ = std::make_unique<EngineCore>(
        plan, std::make_unique<Executor>(checkpoint, plan, target.make_backend(plan)));
    core_->image_encoder = std::make_unique<ImageEncoder>(target.make_backend(tower_plan(plan)),
                                                          *checkpoint.vision, plan);
  }

  std::unique_ptr<Sequence> answer(Request request) {
    auto sequence = core_->factory.for_generation(std::move(request));
    core_->scheduler.add(*sequence);
    for (; !core_->scheduler.idle(); core_->scheduler.free_finished()) core_->iterate();
    return sequence;
  }

  EngineStats stats() const { return core_->scheduler.stats(); }

 private:
  std::unique_ptr<EngineCore> core_;
};

// The tokens and logprobs of two turns. The first ends at a stop token, which with async scheduling
// shows only after the next step has begun.
std::vector<float> conversation(const Target& target, const EngineOptions& options) {
  Server server(target, /*drafts=*/0, options);
  Request request;
  request.prompt = {5, 4, 3, 2};
  request.params.logit_bias = {{1, 30}, {2, 30}, {3, 30}};
  request.params.temperature = 3;
  request.params.presence_penalty = 2;
  request.params.frequency_penalty = 3;
  request.params.seed = 1;
  request.params.max_tokens = 9;
  request.params.logprobs = 2;
  std::vector<float> results;
  for (const bool stops : {true, false}) {
    request.params.stop_token_ids.assign(stops ? 1 : 0, 3);
    request.cache_salt = stops ? 1 : 2;  // a resumed prompt would be other batches
    const auto reply = server.answer(request);
    for (const TokenLogprob& entry : reply->output_logprobs.entries)
      results.insert(results.end(), {static_cast<float>(entry.token), entry.logprob});
  }
  return results;
}

}  // namespace

void check_switches(const Target& target, const Report& report) {
  const std::vector<float> expected = conversation(target, {});
  for (const auto& [name, option] : {std::pair("enforce_eager", &EngineOptions::enforce_eager),
                                     {"overlap_launches", &EngineOptions::overlap_launches},
                                     {"async_scheduling", &EngineOptions::async_scheduling}}) {
    EngineOptions options;
    options.*option = !(options.*option);
    const bool same = conversation(target, options) == expected;
    report({concat(name, options.*option ? " on" : " off"), same,
            same ? "the same bits" : "other bits than by default"});
  }
}

// Two turns with an image, drafts and a cache hit. The CPU then scores the whole conversation from
// cold.
void check_serving(const Target& target, const Report& report) {
  Server server(target, /*drafts=*/2);
  Server cpu(real_target("cpu"), /*drafts=*/0);
  Request request;
  for (Token token = 0; token < 55; ++token) request.prompt.push_back(token * 7);
  request.images = {{35, random_image(40, 32)}};
  // With so few tokens to choose from, a random head is sometimes right.
  request.params.logit_bias = {{1, 30}, {2, 30}};
  request.params.temperature = 3;
  request.params.seed = 1;
  request.params.max_tokens = 16;
  request.params.logprobs = 0;

  double error = 0;
  int tokens = 0;
  for (int turn = 0; turn < 2; ++turn) {
    const auto reply = server.answer(request);
    request.prompt.insert(request.prompt.end(), reply->tokens.begin() + reply->prompt_length,
                          reply->tokens.end());
    Request scoring = {.prompt = request.prompt, .params = {}, .images = request.images};
    scoring.params.max_tokens = scoring.params.prompt_logprobs = 0;
    const auto scored = cpu.answer(scoring);
    auto expected = scored->prompt_logprobs.entries.begin() + reply->prompt_length - 1;
    for (const TokenLogprob& actual : reply->output_logprobs.entries) {
      error += std::abs(actual.logprob - expected++->logprob);
      ++tokens;
    }
  }
  const EngineStats stats = server.stats();
  const bool was_exercised = stats.cached_tokens > 0 && stats.accepted_tokens > 0 &&
                             stats.drafted_tokens > stats.accepted_tokens;
  report({"an image, speculation and the prefix cache",
          was_exercised && error / tokens <= kBf16Limit.logprob_error,
          concat("log-probability error ", error / tokens, ", ", stats.accepted_tokens, " of ",
                 stats.drafted_tokens, " drafts kept, ", stats.cached_tokens, " tokens cached")});
}

}  // namespace sluice::checks
