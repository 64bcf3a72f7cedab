#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

namespace sluice {

using Json = nlohmann::json;

// The safetensors format's own limit for a header; it serves for every JSON file of a model.
inline constexpr int64_t kMaxJsonBytes = 100'000'000;

bool is_integer_within(const Json& value, int lowest, int highest);

// Both throw CheckpointError unless the text is one JSON object.
Json parse_json_object(std::string_view text, const std::string& origin);
Json read_json_object(const std::filesystem::path& file);

// Typed access to an object's fields. Errors name the file and the field; null counts as absent.
class Fields {
 public:
  Fields(const Json& object, std::string where) : object_(&object), where_(std::move(where)) {}

  const Json& json() const { return *object_; }
  bool has(const std::string& key) const { return find(key) != nullptr; }
  const Json* find(const std::string& key) const;

  // Each of these throws if the field is absent and has no default.
  int integer(const std::string& key, int lowest, int highest,
              std::optional<int> fallback = {}) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  Fields object(const std::string& key) const;
  // One non-negative integer, a list of them, or nothing.
  std::vector<int> indices(const std::string& key) const;

  // Throws "FILE: KEY is VALUE; `problem`".
  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const;

 private:
  const Json* object_;
  std::string where_;  // "config.json: text_config."
};

}  // namespace sluice
