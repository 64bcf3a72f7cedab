#include "checkpoint/generation_config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/text.h"
#include "checkpoint/model_config.h"

namespace sluice {
namespace {

constexpr int kLargestInt = std::numeric_limits<int>::max();
constexpr float kSuppressingBias = -100;

// What the model cards advise for each family's default mode. Qwen3.5's also advise a presence
// penalty, which its own generation_config.json leaves out.
struct SamplingAdvice {
  std::string_view type;
  float temperature;
  float top_p;
  int top_k;
};

constexpr std::array<SamplingAdvice, 5> kSamplingAdvice = {{
    {"qwen3_5_moe", 1, 0.95F, 20},
    {"qwen3_5", 1, 0.95F, 20},
    {"qwen3_next", 0.7F, 0.8F, 20},
    {"qwen3_moe", 0.6F, 0.95F, 20},
    {"qwen3", 0.6F, 0.95F, 20},
}};

// Settings of transformers' GenerationConfig that change the output and are not applied here, each
// with the value at which it does nothing.
constexpr const char* kUnappliedSettings = R"({
  "bad_words_ids": [], "begin_suppress_tokens": [], "constraints": [], "dola_layers": null,
  "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "epsilon_cutoff": 0,
  "eta_cutoff": 0, "exponential_decay_length_penalty": null, "force_words_ids": [],
  "forced_bos_token_id": null, "forced_decoder_ids": [], "forced_eos_token_id": null,
  "guidance_scale": 1, "max_length": 20, "max_time": null, "min_length": 0, "min_new_tokens": 0,
  "no_repeat_ngram_size": 0, "num_beam_groups": 1, "num_beams": 1, "num_return_sequences": 1,
  "penalty_alpha": 0, "sequence_bias": [], "stop_strings": [], "token_healing": false,
  "top_h": null, "typical_p": 1, "watermarking_config": null})";

void add_end_tokens(const Fields& fields, SamplingParams& defaults) {
  for (const int token : fields.indices("eos_token_id")) defaults.stop_token_ids.push_back(token);
}

void read_sampling_settings(const Fields& settings, int vocab_size, SamplingParams& defaults) {
  const auto read = [&](const char* key, double lowest, double highest) -> std::optional<float> {
    if (!settings.has(key)) return std::nullopt;
    const double value = settings.number(key);
    if (value < lowest || value > highest) {
      settings.refuse(key, concat("expected a number from ", lowest, " to ", highest));
    }
    return static_cast<float>(value);
  };
  defaults.temperature = read("temperature", 0, 100);
  defaults.top_p = read("top_p", 1e-9, 1);
  defaults.min_p = read("min_p", 0, 1);
  defaults.repetition_penalty = read("repetition_penalty", 0.01, 100);
  defaults.presence_penalty = read("presence_penalty", -100, 100);
  defaults.frequency_penalty = read("frequency_penalty", -100, 100);
  if (settings.has("top_k")) defaults.top_k = settings.integer("top_k", -1, kLargestInt);
  if (settings.has("max_new_tokens")) {
    defaults.max_tokens = settings.integer("max_new_tokens", 1, kLargestInt);
  }
  for (const int token : settings.indices("suppress_tokens")) {
    if (token < vocab_size) defaults.logit_bias[token] = kSuppressingBias;
  }
}

void warn_of_unapplied(const Fields& settings, const std::string& file, Checkpoint& checkpoint) {
  const Json unapplied = Json::parse(kUnappliedSettings);
  for (const auto& [key, neutral] : unapplied.items()) {
    if (!settings.has(key) || *settings.find(key) == neutral) continue;
    if (key == "max_length" && settings.has("max_new_tokens")) continue;  // which overrides it
    checkpoint.warnings.push_back(concat(file, " sets ", key, ", which is not applied"));
  }
}

// Where the settings are from.
struct Source {
  const char* name;
  const char* lack;  // what to say if none of them is about sampling
  bool implies_greedy;
};

constexpr Source kOwnFile = {"generation_config.json",
                             "generation_config.json says nothing about sampling", true};
constexpr Source kModelConfig = {"config.json", "there is no generation_config.json", false};
constexpr Source kGguf = {"the GGUF file", "the GGUF file says nothing about sampling", false};

// Sets the temperature, which says whether to sample at all, and returns the reason.
std::string resolve_temperature(const Fields& settings, const Source& source,
                                const std::string& type, SamplingParams& defaults) {
  const bool shapes = defaults.temperature || defaults.top_k || defaults.top_p || defaults.min_p;
  if (shapes || settings.has("do_sample")) {
    const bool samples = settings.flag("do_sample", true);
    defaults.temperature = samples ? defaults.temperature.value_or(1) : 0;
    return concat(samples ? "as " : "greedy, as ", source.name, " says");
  }
  const auto advice = std::ranges::find(kSamplingAdvice, type, &SamplingAdvice::type);
  if (advice == kSamplingAdvice.end()) {
    defaults.temperature = source.implies_greedy ? 0 : 1;
    return concat(source.lack, source.implies_greedy
                                   ? ", which means greedy to transformers"
                                   : ", so it samples from the model's own distribution");
  }
  defaults.temperature = advice->temperature;
  defaults.top_p = advice->top_p;
  defaults.top_k = advice->top_k;
  return concat(source.lack, ", so it samples as Qwen's model cards advise");
}

void apply_generation_config(const Fields& settings, const Source& source, const Fields& config,
                             Checkpoint& checkpoint) {
  SamplingParams& defaults = checkpoint.sampling_defaults;
  read_sampling_settings(settings, checkpoint.spec.vocab_size, defaults);
  checkpoint.sampling_reason =
      resolve_temperature(settings, source, checkpoint.spec.type, defaults);
  for (const Fields& holder : {config, text_config(config), settings}) {
    add_end_tokens(holder, defaults);
  }
  warn_of_unapplied(settings, source.name, checkpoint);
}

}  // namespace

void read_generation_config(const std::filesystem::path& folder, const Fields& config,
                            Checkpoint& checkpoint) {
  const std::filesystem::path file = folder / "generation_config.json";
  const bool has_file = std::filesystem::exists(std::filesystem::symlink_status(file));
  Json json = has_file ? read_json_object(file) : config.json();
  if (!has_file && !config.flag("do_sample", false)) {
    // Older transformers wrote its own defaults into config.json, and they say nothing of the
    // model.
    for (const char* key : {"do_sample", "temperature", "top_k", "top_p"}) json.erase(key);
  }
  const std::filesystem::path origin = has_file ? file : folder / "config.json";
  apply_generation_config(Fields(json, origin.string() + ": "), has_file ? kOwnFile : kModelConfig,
                          config, checkpoint);
}

void read_gguf_sampling(const Fields& settings, const Fields& config, Checkpoint& checkpoint) {
  apply_generation_config(settings, kGguf, config, checkpoint);
}

}  // namespace sluice
