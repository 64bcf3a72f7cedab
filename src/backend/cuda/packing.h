#pragma once

#include <vector>

#include "backend/cuda/context.h"
#include "base/thread_pool.h"

namespace sluice::cuda {

// Weights of one format and width that become one matrix.
struct MatrixSource {
  std::vector<const Weight*> parts;
  bool interleaved = false;  // a row of each part in turn, instead of one part after another
  int granule = 1;           // rows of zeros are added up to a multiple of this
};

struct PackedMatrices {
  DeviceMemory tiles;
  DeviceMemory vectors;
  std::vector<MatrixView> views;
};

// Reads, converts and tiles weights on the host's threads, a few megabytes at a time.
class Packer {
 public:
  Packer(const Context& context, int threads);

  PackedMatrices pack(const std::vector<MatrixSource>& sources);

 private:
  const Context& context_;
  ThreadPool pool_;
  std::vector<PinnedMemory> staging_;  // per thread
};

}  // namespace sluice::cuda
