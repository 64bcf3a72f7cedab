#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "sluice/options.h"
#include "spec/model_spec.h"

namespace sluice {

// Which rows of one layer's n-gram table a token takes. Each head has a range of the table to
// itself, whose length is a prime.
struct NgramHash {
  // Fills a row for each head. `tokens` is the longest n-gram, the latest token first.
  void find_rows(std::span<const Token> tokens, std::span<int32_t> rows) const;

  // With its padding.
  int table_rows(const PleSpec& spec) const;
  // Throws CheckpointError unless every head lies within the table.
  void check(const std::string& table, int rows) const;

  std::vector<int64_t> multipliers;  // for each place in an n-gram
  std::vector<int64_t> head_rows;
  std::vector<int64_t> head_offsets;
};

// What transformers derives for PLE layer number `index`.
NgramHash implied_ngram_hash(const PleSpec& spec, int vocab_size, int index);

}  // namespace sluice
