#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <span>

namespace sluice::test {

// Finite, and equal down to the sign of zero.
inline testing::AssertionResult same_bits(std::span<const float> actual,
                                          std::span<const float> expected) {
  if (actual.empty() || actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!std::isfinite(actual[i]) || actual[i] != expected[i] ||
        std::signbit(actual[i]) != std::signbit(expected[i])) {
      return testing::AssertionFailure()
             << "value " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

// Matches a callable that throws this error, with the regular expression in its message.
template <typename Error>
auto refuses(const char* cause) {
  return testing::ThrowsMessage<Error>(testing::ContainsRegex(cause));
}

}  // namespace sluice::test
