#include "diagnostics/draft_logits.h"

#include <array>
#include <numeric>

#include "backend/devices.h"
#include "model/decoder.h"

namespace sluice {

std::vector<float> draft_logits(const std::filesystem::path& model, const EngineOptions& options,
                                const std::vector<Token>& tokens) {
  Checkpoint checkpoint = open_checkpoint(model, Weights::kRequired, options.hf_overrides);
  const Plan plan = make_plan(checkpoint, find_device(options.device), options);
  const int rows = static_cast<int>(tokens.size()) - 1;
  if (!plan.speculation.uses_head || rows < 1 || rows > plan.limits.max_batched_tokens)
    throw PlanError("it takes an MTP head, and tokens that fit one step");
  const std::unique_ptr<Backend> backend = make_backend(plan);
  Decoder decoder(*backend, checkpoint, plan);

  std::vector<int32_t> counting(rows);
  std::iota(counting.begin(), counting.end(), 0);
  const std::array<StateWrite, 1> writes = {{{.position = rows - 1}}};
  Step step;
  step.tokens.assign(tokens.begin(), tokens.end() - 1);
  step.positions = step.carried_rows = counting;
  step.sequences = {{.rows = rows,
                     .pages = std::span(counting).first((rows - 1) / kPageTokens + 1),
                     .state_writes = writes}};
  step.output_rows = {rows - 1};
  step.most_rows = rows;
  decoder.forward(step);

  step.pass = Pass::kFirstDraft;
  step.tokens.assign(tokens.begin() + 1, tokens.end());
  std::vector<float> logits(checkpoint.spec.vocab_size);
  backend->read(decoder.forward(step), 0, logits);
  return logits;
}

}  // namespace sluice
