#pragma once

#include <span>

#include "backend/handles.h"
#include "spec/partition.h"

namespace sluice {

// The rectangle of an activation that one rank has. It may be empty.
struct Piece {
  int64_t size() const { return int64_t{rows.size} * cols.size; }

  Range rows;
  Range cols;
};

// An activation whose pieces, one for each rank of a group, cover it exactly.
struct Gather {
  int rows = 0;
  int cols = 0;
  std::span<const Piece> pieces;
  bool only_to_first = false;  // the other ranks' result may be left undefined
};

// What a device adds to `Ops` for tensor parallelism. Each op may be queued, and none but `add`
// changes a value. Both buffers of a copy are of one kind.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Within the group.
  virtual int rank() const = 0;
  // Every rank of the group calls it. `own` holds this rank's piece, and is exactly as wide.
  virtual void all_gather(const Gather& gather, const Buffer& own, Buffer& whole) = 0;
  // To the first rows of `to`. Neither is the input of a matrix.
  virtual void copy_rows(const Buffer& from, Range rows, Buffer& to) = 0;
  // The branch is a residual, and the scale must be 1.
  virtual void add(const ForwardBatch& batch, const Buffer& branch, const ResidualAdd& add) = 0;
};

}  // namespace sluice
