#pragma once

#include <algorithm>

namespace sluice {

// The steps during which a rank died while it computed one part of a sequence. They tell a request
// that kills ranks from those that merely ran beside it, or when a rank died of something else.
class LostSteps {
 public:
  // The step had the sequence's positions from `first` to `end`. Returns whether the sequence is to
  // blame. `was_killed` is weaker evidence than a crash: the cause may be a lack of memory, or an
  // operator.
  bool add(int first, int end, bool ran_alone, bool was_killed) {
    if (count_ == 0 || first >= end_) {
      *this = {};
      first_ = first;
      end_ = end;
    }
    if (end <= first_) return false;  // it has come through these positions before
    first_ = std::max(first_, first);
    end_ = std::min(end_, end);
    ++count_;
    if (!ran_alone) return false;
    ++alone_;
    const bool was_always_alone = alone_ == count_;
    return was_always_alone ? alone_ >= 2 : was_killed ? alone_ >= 3 : count_ >= 3;
  }
  void note_computed(int tokens) {
    if (tokens >= end_) count_ = 0;
  }
  // Then it must run alone until it has passed those positions.
  bool is_suspect() const { return count_ >= 2; }

 private:
  int first_ = 0;  // the positions that all those steps had
  int end_ = 0;
  int count_ = 0;
  int alone_ = 0;  // of those steps, the ones that had no other sequence
};

}  // namespace sluice
