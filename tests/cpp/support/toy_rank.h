#pragma once

#include <memory>
#include <vector>

#include "scheduler/rank_scheduler.h"
#include "scheduler/sequence_factory.h"

namespace sluice::test {

// A scheduler with a stand-in for the model, whose pages and states hold hashes of the prefixes
// that they were computed from. A step fails the test if it reads any that is not its own prefix's.
class ToyRank {
 public:
  static constexpr int kVocabulary = 1000;
  static constexpr Token kMessageEnd = 990;
  static constexpr Token kThink = 991;
  static constexpr Token kPoison = 999;  // computing it fails the sequence and spoils its page

  // With no prefix cache, and a slot for each sequence.
  static Limits limits(int sequences, int batched_tokens, int pages);
  static Limits caching_limits(int sequences, int batched_tokens, int pages, int snapshots);

  explicit ToyRank(const Limits& limits);

  // The sequence lasts as long as the rank.
  Sequence& add(std::vector<Token> prompt, int max_tokens);
  // Returns the rows of each sequence in the step.
  std::vector<int> step(int paced_rows = 1 << 20);
  void finish();
  const Sequence& run(std::vector<Token> prompt, int max_tokens = 1);

  bool idle() const { return scheduler_.idle(); }
  EngineStats stats() const;

 private:
  void check_writes_are_private() const;
  void compute(const StepSequence& part, const ScheduledSequence& scheduled);
  uint64_t& cell(const StepSequence& part, int position);

  Limits limits_;
  SequenceFactory factory_;
  RankScheduler scheduler_;
  Step step_;
  std::vector<std::unique_ptr<Sequence>> sequences_;
  std::vector<uint64_t> cells_;  // [pages, kPageTokens]
  std::vector<uint64_t> states_;
};

}  // namespace sluice::test
