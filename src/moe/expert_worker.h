#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace sluice {

struct ExpertRow {
  int32_t input = 0;  // a rank's own tokens come first, and then those that it has accepted
  uint16_t* result = nullptr;  // BF16, unweighted
};

// Rows for one expert. The shared expert's number follows the routed ones'.
struct ExpertBatch {
  int expert = 0;
  std::span<const ExpertRow> rows;
};

// A rank's experts of one layer, as the exchange sees them.
class ExpertWorker {
 public:
  virtual ~ExpertWorker() = default;

  virtual int max_batch_rows() const = 0;
  // Enough to keep its threads busy.
  virtual int batches_at_once() const = 0;

  // Takes wire rows, `stride` bytes apart, as consecutive inputs.
  virtual void accept(int first_input, int count, const std::byte* rows, size_t stride) const = 0;
  // It may reorder the batches.
  virtual void compute(std::span<ExpertBatch> batches) const = 0;
};

}  // namespace sluice
