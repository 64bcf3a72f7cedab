#pragma once

#include <algorithm>

namespace sluice {

// One rank's part of a round of the exchange.
struct Round {
  int first_row;
  int rows;           // 0 once this rank has run out
  int max_rank_rows;  // of any rank
};

// Cuts a batch into rounds of up to `round_rows` rows a rank, which bounds the memory for rows that
// arrive. Every rank takes part in every round, since others may need its experts.
template <typename Visit>
void for_each_round(int rows, int max_rank_rows, int round_rows, Visit visit) {
  const int end = std::max(rows, max_rank_rows);
  for (int first = 0; first < end; first += round_rows)
    visit(Round{first, std::clamp(rows - first, 0, round_rows), std::min(round_rows, end - first)});
}

}  // namespace sluice
