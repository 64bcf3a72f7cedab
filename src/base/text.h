#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace sluice {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream text;
  std::string_view before;
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

// "1.5 GiB".
std::string format_bytes(int64_t bytes);

// Reads "8GiB", "1.5 GB" or "4096". KB, MB, GB and TB are powers of 1000; K, M, G and T, like KiB,
// MiB, GiB and TiB, are powers of 1024.
std::optional<int64_t> parse_bytes(std::string_view text);

// A whole number from `lowest` to 65535. Throws PlanError if the variable holds anything else.
int number_from_environment(const char* name, int lowest, int fallback);

}  // namespace sluice
