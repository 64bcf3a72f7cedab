#include "checkpoint/config_overrides.h"

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/rope_config.h"

namespace sluice {
namespace {

// Two names for one object, and the fields of it that may also stand beside it.
constexpr std::array kRopeObjects = {"rope_scaling", "rope_parameters"};
constexpr std::array kRopeBasics = {"rope_theta", "partial_rotary_factor"};

bool is_rope_object(const std::string& key) { return std::ranges::count(kRopeObjects, key) > 0; }

// `rope_type` outranks its older name, so an old value of it must not outlive a new `type`.
Json with_rope_type(Json rope) {
  if (rope.contains("type") && !rope.contains("rope_type")) rope["rope_type"] = rope["type"];
  rope.erase("type");
  return rope;
}

void set_rope(Json rope, Json& text) {
  text.erase("rope_scaling");
  text["rope_parameters"] = std::move(rope);
}

void merge_setting(const std::string& key, const Json& value, Json& text) {
  if (is_rope_object(key) && value.is_object()) {
    Json rope = with_rope_type(rope_parameters(Fields(text, "")).json());
    rope.update(with_rope_type(value));
    set_rope(std::move(rope), text);
  } else if (value.is_object() && text.contains(key) && text[key].is_object()) {
    text[key].update(value, /*merge_objects=*/true);
  } else {
    replace_setting(key, value, text);
  }
}

}  // namespace

void replace_setting(const std::string& key, const Json& value, Json& text) {
  const Json old_rope = rope_parameters(Fields(text, "")).json();
  if (is_rope_object(key) && (value.is_object() || value.is_null())) {
    // A new kind of scaling keeps the frequencies that it scales.
    Json rope = value.is_null() ? Json::object() : value;
    for (const char* basic : kRopeBasics) {
      if (old_rope.contains(basic)) rope.emplace(basic, old_rope[basic]);
    }
    set_rope(std::move(rope), text);
    return;
  }
  text[key] = value;
  if (old_rope.contains(key) && std::ranges::count(kRopeBasics, key) > 0) {
    Json rope = old_rope;
    rope[key] = value;
    set_rope(std::move(rope), text);
  }
}

void apply_hf_overrides(const Json& overrides, Json& config) {
  const bool nested = config.contains("text_config") && config["text_config"].is_object();
  Json& text = nested ? config["text_config"] : config;
  // A copy of the old value at the top would contradict the new one.
  const auto erase_at_top = [&](const std::string& key) {
    if (!nested || key == "model_type" || key == "text_config") return;
    config.erase(key);
    if (!is_rope_object(key)) return;
    for (const char* other : kRopeObjects) config.erase(other);
  };
  for (const auto& [key, value] : overrides.items()) {
    if (key == "model_type") {
      config[key] = value;
    } else if (key == "text_config") {
      const Fields settings = Fields(overrides, "hf_overrides: ").object(key);
      for (const auto& setting : settings.json().items()) {
        merge_setting(setting.key(), setting.value(), text);
        erase_at_top(setting.key());
      }
    } else {
      replace_setting(key, value, text);
      erase_at_top(key);
    }
  }
}

}  // namespace sluice
