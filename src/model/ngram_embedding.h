#pragma once

#include <vector>

#include "backend/handles.h"
#include "checkpoint/model_weights.h"

namespace sluice {

// Looks up one layer's n-gram embeddings on the host. A step's rows follow from its tokens alone,
// so the disk can fetch them while earlier layers run.
class NgramEmbedding {
 public:
  NgramEmbedding(const PleSpec& spec, const PleWeights& weights, bool in_memory, int max_rows);

  void prefetch(const Step& step);
  // For the step of the latest `prefetch`.
  void write(Buffer& out);

 private:
  PleSpec spec_;
  NgramHash hash_;
  std::vector<Weight> shards_;
  std::vector<int32_t> table_rows_;  // [the step's rows, heads]
  std::vector<float> embeddings_;    // [the step's rows, embed_dim]
  std::vector<float> codes_;         // of one row of the table, as it is stored
  std::vector<float> scales_;
};

}  // namespace sluice
