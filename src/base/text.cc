#include "base/text.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <iomanip>

#include "sluice/error.h"

namespace sluice {

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return concat(bytes, " bytes");
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return concat(std::fixed, std::setprecision(1), value, ' ', kUnits[unit]);
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  std::string compact;
  for (const unsigned char c : text) {
    if (c != ' ') compact += static_cast<char>(std::tolower(c));
  }
  double value = 0;
  const char* end = compact.data() + compact.size();
  const auto parsed = std::from_chars(compact.data(), end, value, std::chars_format::fixed);
  if (parsed.ec != std::errc()) return std::nullopt;

  const std::string_view unit(parsed.ptr, end);
  if (!unit.empty() && unit != "b") {
    const size_t prefix = std::string_view("kmgt").find(unit.front());
    const std::string_view rest = unit.substr(1);
    if (prefix == std::string_view::npos) return std::nullopt;
    if (!rest.empty() && rest != "b" && rest != "ib") return std::nullopt;
    value *= std::pow(rest == "b" ? 1000.0 : 1024.0, prefix + 1);
  }
  const bool in_range = value >= 0 && value < 0x1p62;
  return in_range ? std::optional(static_cast<int64_t>(value)) : std::nullopt;
}

int number_from_environment(const char* name, int lowest, int fallback) {
  const char* variable = std::getenv(name);
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return fallback;
  uint16_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= lowest) return value;
  throw PlanError(
      concat(name, " is \"", text, "\"; it must be a whole number from ", lowest, " to 65535"));
}

}  // namespace sluice
