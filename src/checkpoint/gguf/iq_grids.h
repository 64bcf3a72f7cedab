#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace sluice::gguf {

// The IQ1 to IQ3 types store indices of points. A point is eight weights with three levels each or,
// in IQ3, four weights with eight levels.
using Grid = std::vector<std::array<uint8_t, 8>>;

struct IqGrids {
  Grid iq1_s, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s;
};

const IqGrids& iq_grids();

}  // namespace sluice::gguf
