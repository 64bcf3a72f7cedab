#include "checkpoint/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sluice {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Moves `frequency` towards frequency / factor, by `share` from 0 to 1.
float stretched(float frequency, double factor, double share) {
  return static_cast<float>(std::lerp(frequency, frequency / factor, std::clamp(share, 0.0, 1.0)));
}

const char* rope_type_key(const Fields& rope) {
  return rope.has("rope_type") ? "rope_type" : "type";
}

// As in transformers, a value beside the rope object outranks the one in it.
double trained_context(const Fields& config, int max_positions) {
  constexpr const char* kKey = "original_max_position_embeddings";
  return config.positive(kKey, rope_parameters(config).positive(kKey, max_positions));
}

void apply_llama3(const Fields& rope, double context, AttentionSpec& attention) {
  const double factor = rope.positive("factor");
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  for (float& frequency : attention.rope_frequencies) {
    const double turns = context * frequency / kTurn;
    frequency = stretched(frequency, factor, (high - turns) / (high - low));
  }
}

void apply_yarn(const Fields& rope, double theta, double context, int max_positions,
                AttentionSpec& attention) {
  // vLLM reads these, and transformers does not.
  for (const char* key : {"attn_factor", "extrapolation_factor"}) {
    if (rope.number(key, 1) != 1) rope.refuse(key, "that is not implemented");
  }
  const double factor = rope.positive("factor", max_positions / context);
  const auto pairs = static_cast<double>(attention.rope_frequencies.size());

  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(context / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(rope.positive("beta_fast", 32));
  double last = pair_that_turns(rope.positive("beta_slow", 1));
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = first == last ? 0.001 : last - first;
  for (int pair = 0; float& frequency : attention.rope_frequencies) {
    frequency = stretched(frequency, factor, (pair++ - first) / ramp);
  }

  const auto gain = [&](double strength) {
    return factor <= 1 ? 1 : 0.1 * strength * std::log(factor) + 1;
  };
  const double mscale = rope.number("mscale", 0);
  const double mscale_all_dim = rope.number("mscale_all_dim", 0);
  const double implied =
      mscale != 0 && mscale_all_dim != 0 ? gain(mscale) / gain(mscale_all_dim) : gain(1);
  attention.rope_scale = static_cast<float>(rope.positive("attention_factor", implied));
}

}  // namespace

Fields rope_parameters(const Fields& config) {
  static const Json kNone = Json::object();
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!config.has(key) || *config.find(key) == kNone) continue;
    const Fields rope = config.object(key);
    return rope.has("full_attention") ? rope.object("full_attention") : rope;
  }
  return {kNone, ""};
}

double stretched_context(const Fields& config, int max_positions) {
  const Fields rope = rope_parameters(config);
  if (rope.text(rope_type_key(rope), "") != "yarn") return max_positions;
  return trained_context(config, max_positions) * rope.positive("factor", 1);
}

void read_rope(const Fields& config, bool partial_rotary, int max_positions,
               AttentionSpec& attention) {
  // Newer configs hold everything in rope_parameters; older ones use rope_scaling and the top
  // level.
  const Fields rope = rope_parameters(config);
  const auto holder_of = [&](const char* key) { return rope.has(key) ? rope : config; };
  if (config.has("rope_scaling") && config.has("rope_parameters") &&
      !holder_of("rope_theta").has("rope_theta")) {
    config.refuse("rope_scaling", "it hides rope_parameters, so move its fields in there");
  }

  const double theta = holder_of("rope_theta").positive("rope_theta", 10000);
  const Fields fraction_holder = holder_of("partial_rotary_factor");
  const double fraction =
      fraction_holder.positive("partial_rotary_factor", partial_rotary ? 0.25 : 1);
  if (fraction > 1 || (fraction < 1 && !partial_rotary)) {
    fraction_holder.refuse("partial_rotary_factor", "that is not implemented for this model type");
  }
  const auto turned = static_cast<int>(attention.head_dim * fraction);
  if (turned % 2 != 0) config.refuse("head_dim", "the part that RoPE turns must be even");

  // In float, as transformers has them: at long positions their last bit shows.
  for (int i = 0; i < turned; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(turned);
    attention.rope_frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  const char* type_key = rope_type_key(rope);
  const std::string type = rope.text(type_key, "default");
  const std::string older_type = rope.text("type", type);
  if (older_type != type && older_type != "default" && older_type != "mrope") {
    rope.refuse("type", "rope_type says otherwise, so keep one of the two");
  }
  if (!rope.has(type_key) && rope.number("factor", 1) != 1) {
    rope.refuse("factor", "it needs a rope_type, such as yarn");
  }
  const double context = trained_context(config, max_positions);
  if (type == "linear") {
    const double factor = rope.positive("factor");
    for (float& frequency : attention.rope_frequencies) frequency = stretched(frequency, factor, 1);
  } else if (type == "llama3") {
    apply_llama3(rope, context, attention);
  } else if (type == "yarn") {
    apply_yarn(rope, theta, context, max_positions, attention);
  } else if (type != "default") {
    rope.refuse(type_key, "only default, linear, llama3 and yarn are implemented");
  }
}

// The axes take turns, until height and width have had their sections.
void read_rope_axes(const Fields& config, AttentionSpec& attention) {
  const Fields rope = rope_parameters(config);
  const std::vector<int> sections =
      rope.has("mrope_section") ? rope.indices("mrope_section") : std::vector{11, 11, 10};
  if (sections.size() < 3) rope.refuse("mrope_section", "expected three numbers");
  for (int pair = 0; pair < std::ssize(attention.rope_frequencies); ++pair)
    attention.rope_axes.push_back(pair / 3 < sections[pair % 3] ? pair % 3 : 0);
}

}  // namespace sluice
