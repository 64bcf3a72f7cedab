#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace sluice {

// Hands out the numbers of KV pages or of state slots. The one freed last is reused first, so
// memory that was never needed is never touched.
class IndexPool {
 public:
  explicit IndexPool(int size) : free_(size) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int available() const { return static_cast<int>(free_.size()); }

  int32_t take() {
    const int32_t index = free_.back();
    free_.pop_back();
    return index;
  }

  void release(int32_t index) { free_.push_back(index); }

 private:
  std::vector<int32_t> free_;
};

}  // namespace sluice
