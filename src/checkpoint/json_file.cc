#include "checkpoint/json_file.h"

#include <cmath>
#include <fstream>
#include <limits>
#include <system_error>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int kMaxNesting = 64;
constexpr size_t kMaxQuotedLength = 80;

bool nests_within(const Json& value, int levels) {
  if (!value.is_structured()) return true;
  if (levels == 0) return false;
  for (const Json& child : value) {
    if (!nests_within(child, levels - 1)) return false;
  }
  return true;
}

}  // namespace

bool is_integer_within(const Json& value, int lowest, int highest) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::floor(number) && number >= lowest && number <= highest;
}

Json parse_json_object(std::string_view text, const std::string& origin) {
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.KIND] CAUSE"
    throw CheckpointError(
        concat(origin, " is not valid JSON:", message.substr(message.find(']') + 1, 240)));
  }
  if (!value.is_object()) throw CheckpointError(concat(origin, " is not a JSON object"));
  if (!nests_within(value, kMaxNesting)) {
    throw CheckpointError(concat(origin, " nests deeper than ", kMaxNesting, " levels"));
  }
  return value;
}

Json read_json_object(const std::filesystem::path& file) {
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(file, error));
  if (error) throw CheckpointError(concat("cannot read ", file.string(), ": ", error.message()));
  if (size > kMaxJsonBytes) {
    throw CheckpointError(concat(file.string(), " is larger than ", kMaxJsonBytes, " bytes"));
  }
  std::string text(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(text.data(), size)) {
    throw CheckpointError(
        concat("cannot read ", file.string(), ": ", std::generic_category().message(errno)));
  }
  return parse_json_object(text, file.string());
}

const Json* Fields::find(const std::string& key) const {
  const auto field = object_->find(key);
  return field == object_->end() || field->is_null() ? nullptr : &*field;
}

int Fields::integer(const std::string& key, int lowest, int highest,
                    std::optional<int> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !is_integer_within(*value, lowest, highest)) {
    refuse(key, concat("expected a whole number from ", lowest, " to ", highest));
  }
  return value->get<int>();
}

double Fields::number(const std::string& key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number() ||
      std::abs(value->get<double>()) > std::numeric_limits<float>::max()) {
    refuse(key, "expected a number");
  }
  return value->get<double>();
}

double Fields::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (has(key) && value <= 0) refuse(key, "expected a positive number");
  return value;
}

bool Fields::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "expected true or false");
  return value->get<bool>();
}

std::string Fields::text(const std::string& key, std::optional<std::string> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_string()) refuse(key, "expected a string");
  return value->get<std::string>();
}

Fields Fields::object(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_object()) refuse(key, "expected an object");
  return {*value, concat(where_, key, '.')};
}

std::vector<int> Fields::indices(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  std::vector<int> indices;
  for (const Json& item : value->is_array() ? *value : Json::array({*value})) {
    if (!is_integer_within(item, 0, std::numeric_limits<int>::max())) {
      refuse(key, "expected whole numbers from 0 up");
    }
    indices.push_back(item.get<int>());
  }
  return indices;
}

void Fields::refuse(const std::string& key, std::string_view problem) const {
  const Json* value = find(key);
  std::string quoted = value == nullptr ? "missing"
                                        : value->dump(-1, ' ', /*ensure_ascii=*/true,
                                                      Json::error_handler_t::replace);
  if (quoted.size() > kMaxQuotedLength) quoted = quoted.substr(0, kMaxQuotedLength) + "...";
  throw CheckpointError(concat(where_, key, " is ", quoted, "; ", problem));
}

}  // namespace sluice
