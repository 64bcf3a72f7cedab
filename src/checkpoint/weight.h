#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/scaling.h"

namespace sluice {

namespace gguf {
struct GgmlType;
}

// What a weight is for, which guides the plan in choosing its precision.
enum class Role {
  kEmbedding,
  kAttention,
  kDeltaNet,
  kDeltaGates,
  kDenseFfn,
  kRouter,
  kExperts,
  kSharedExpert,
  kHead,
  kHyperConnection,
  kIndexer,
  kPle,
  kNgramTable,
  kVector,  // norms, biases and the like, always used as floats
};

std::string_view role_name(Role role);

// How much to ask for at once of a matrix that `is_transposed`.
inline constexpr int64_t kTransposedReadBytes = 512 << 10;

// Rows of values as they are stored. Any thread may read.
class RowSource {
 public:
  virtual ~RowSource() = default;
  // Fills values [count, cols] and, if they are quantised, scales [count, scales per row].
  virtual void read(int64_t first_row, int count, void* values, float* scales) const = 0;
  // Starts the disk on rows that will soon be read, and does not wait.
  virtual void prefetch(int64_t /*first_row*/, int /*count*/) const {}
};

// A described matrix [rows, cols], one row per output. Nothing is read until it is asked for.
struct Weight {
  std::string name;
  Role role = Role::kVector;
  int rows = 0;
  int cols = 0;
  DType stored = DType::kBf16;
  Scaling stored_scaling;
  int stored_rotation = 0;
  bool is_transposed = false;  // each row is a column in its file, as in GPTQ and AWQ
  const gguf::GgmlType* ggml_type = nullptr;  // the blocks that `stored` is read from, if any
  std::string_view remark;  // a literal, for the plan: how its use differs from its writer's
  // The plan sets these two. If `rotation` is not 0, each row has been through `rotate_blocks` with
  // that block, and so must each input be.
  DType format = DType::kBf16;  // what the device computes with
  int rotation = 0;
  std::shared_ptr<const RowSource> source;
  uint64_t files_version = 0;          // see `version_of_files`
  std::shared_ptr<const Weight> bias;  // [1, rows], or null
  float offset = 0;                    // added by `read_floats`: 1 for a zero-centred norm

  bool present() const { return rows > 0; }
  int64_t size() const { return int64_t{rows} * cols; }
  Scaling scaling_in(DType dtype) const;
  Scaling scaling() const { return scaling_in(format); }
  int64_t bytes(DType dtype) const;  // scales included

  // Fills values [count, cols] in `format` and, if that is quantised, scales by `scaling`.
  void read(int first_row, int count, void* values, float* scales) const;
  // All of it, dequantised and not rotated.
  std::vector<float> read_floats() const;

  // `run` rows from `first`, then as many from `first + stride`, and so on: `runs` times.
  Weight strided_rows(int first, int run, int stride, int runs) const;
  Weight slice_rows(int first, int count) const { return strided_rows(first, count, count, 1); }
  // Row i is row `order[i]`. The bias follows.
  Weight gather_rows(const std::vector<int>& order) const;
  // The same for runs of `run` columns. A quantised weight becomes BF16 unless the runs are whole
  // blocks.
  Weight gather_cols(const std::vector<int>& order, int run) const;
  // In BF16, unless it is stored as other floats.
  Weight slice_cols(int first, int count) const;
  // Each `count` rows of floats become one.
  Weight join_rows(int count) const;
  // Reads all of it now, as it is stored.
  Weight in_memory() const;
};

}  // namespace sluice
