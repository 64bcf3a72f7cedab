#pragma once

// `dispatch_ffn_combine` on its own, for programs with their own model code. It runs on the CPU.

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/error.h"
#include "sluice/export.h"

namespace sluice {

enum class ElementType { kBf16, kF16, kF32, kInt8, kInt32, kInt64 };

// The caller's memory. It is read only during the call that is given it.
struct TensorView {
  const void* data = nullptr;
  ElementType type = ElementType::kF32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides{};  // in elements; empty means row-major with no gaps
};

// [outputs, inputs]. INT8 values have a float scale for each output.
struct MatrixView {
  TensorView values;
  std::optional<TensorView> scales{};
};

// down(silu(gate(x)) * up(x)).
struct FfnView {
  MatrixView gate, up, down;
};

struct MoeLayerView {
  int experts = 0;  // on all ranks together
  int top_k = 0;
  FfnView routed;  // with a leading axis of all the experts, or of `local_experts` alone
  std::optional<FfnView> shared{};
};

// This rank's tokens, of which there may be none.
struct MoeTokens {
  TensorView hidden;                           // [tokens, hidden size]
  TensorView expert_ids;                       // [tokens, top_k]; -1 is skipped
  TensorView weights;                          // [tokens, top_k]
  std::optional<TensorView> shared_weights{};  // [tokens]; unset means 1
};

// These mean what they do in EngineOptions.
struct MoeOptions {
  std::optional<int> threads;
  std::string quantize = "none";
  std::string moe = "auto";
  std::string dispatch_mode = "auto";
  std::string dispatch_dtype = "auto";
  int max_num_batched_tokens = 4096;  // a call with more takes several passes
};

struct ExpertRange {
  int begin = 0;
  int end = 0;
};

class MoeOperator;

// One rank of a group that shares out the experts of any number of layers. Every rank makes the
// same calls in the same order. Bad arguments on any rank are a RequestError on all of them, and
// leave the group usable. A lost rank is a DeviceError, now and in every later call.
class SLUICE_API MoeGroup {
 public:
  // A group of one.
  explicit MoeGroup(const MoeOptions& options = {});
  // Waits for the processes or threads of this user and host that give the same name.
  static MoeGroup join(const std::string& name, int rank, int size, const MoeOptions& options = {},
                       std::chrono::milliseconds timeout = std::chrono::minutes(1));
  // Takes MPI_Comm_c2f(communicator), from Open MPI started with MPI_THREAD_MULTIPLE. Destroy the
  // group before MPI_Finalize.
  static MoeGroup join_mpi(int communicator, const MoeOptions& options = {});

  MoeGroup(MoeGroup&&) noexcept;
  MoeGroup& operator=(MoeGroup&&) noexcept;
  ~MoeGroup();

  int rank() const;
  int size() const;
  // Those of a layer's experts that this rank holds. It does not involve the other ranks.
  ExpertRange local_experts(int experts) const;

  // Copies this rank's part of a layer, for the life of the group. Returns the layer's number.
  // All the layers of a group have one shape.
  int pack(const MoeLayerView& layer);
  // Sets `out` [tokens, hidden size] to the weighted sum of each token's experts.
  void dispatch_ffn_combine(int layer, const MoeTokens& tokens, std::span<float> out);
  // Takes the place of a call that this rank cannot make, and throws RequestError on every rank.
  void refuse(const std::string& reason);

 private:
  explicit MoeGroup(std::unique_ptr<MoeOperator> joined);
  std::unique_ptr<MoeOperator> operator_;
};

}  // namespace sluice
