// sluice_draft_logits MODEL DEVICE TOKEN...
// Prints the MTP head's logits for the token after these, one a line, for the Python tests.

#include <array>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <numeric>

#include "backend/devices.h"
#include "model/decoder.h"

namespace sluice {
namespace {

std::vector<float> draft_logits(const char* model, const char* device,
                                std::span<const Token> tokens) {
  EngineOptions options;
  options.device = device;
  options.num_speculative_tokens = 1;
  Checkpoint checkpoint = open_checkpoint(model, Weights::kRequired, {});
  Plan plan = make_plan(checkpoint, find_device(device), options);
  if (std::getenv("WITH_4_BIT_HEAD") == nullptr) plan.speculation.output_head.reset();
  Backend backend = make_backend(plan);
  Decoder decoder(backend, checkpoint, plan);

  const int rows = static_cast<int>(tokens.size()) - 1;
  Step step;
  step.hidden_rows.resize(rows);
  std::iota(step.hidden_rows.begin(), step.hidden_rows.end(), 0);
  const auto pages = std::span(step.hidden_rows).first((rows - 1) / kPageTokens + 1);
  step.add_sequence(tokens.first(rows), 0, pages, 0, std::array{StateWrite{rows - 1, 0}});
  step.output_rows = {rows - 1};
  decoder.forward(step);

  step.pass = Pass::kFirstDraft;
  step.tokens.assign(tokens.begin() + 1, tokens.end());
  std::vector<float> logits(plan.vocab_size);
  decoder.forward(step).read(0, logits);
  return logits;
}

}  // namespace
}  // namespace sluice

int main(int count, char** arguments) try {
  std::vector<sluice::Token> tokens;
  for (int index = 3; index < count; ++index) tokens.push_back(std::stoi(arguments[index]));
  if (tokens.size() < 2) throw std::invalid_argument("it takes a model, a device and two tokens");
  for (const float logit : sluice::draft_logits(arguments[1], arguments[2], tokens))
    std::cout << std::setprecision(9) << logit << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
