#pragma once

#include <span>
#include <vector>

#include "backend/cuda/experts.h"
#include "backend/cuda/nccl_group.h"
#include "comm/transport.h"

namespace sluice::cuda {

// The unfused path, for ranks that cannot reach each other's memory. Every rank learns all the
// routes, so each knows what it will receive, and only those rows travel. The host waits for the
// routes in every layer.
class NcclExchange {
 public:
  NcclExchange(const Context& context, Transport& transport, const MoeSpec& spec, int hidden_size);

  // As `WindowExchange::dispatch_ffn`.
  Branch dispatch_ffn(const CudaExperts& experts, const EncodedRows& in, int rows,
                      int max_rank_rows, Choices choices, float scale);

 private:
  // Numbers of rows, one run for each other rank.
  struct Runs {
    void clear();
    void end_run() { ends.push_back(static_cast<int>(rows.size())); }

    std::vector<int> rows;
    std::vector<int> ends;
    const int* on_device = nullptr;
  };

  void lay_out(BumpAllocator& allocator);
  void share_routes(Choices choices, int rows, int max_rank_rows);
  void list_round(const CudaExperts& experts, int first_row, int end_row, int max_rank_rows);
  void upload_lists();
  // Sends the listed rows of `from`. Those that arrive are packed into `to`.
  void all_to_all(const Runs& sent, const void* from, const Runs& received, void* to,
                  size_t row_bytes);

  const Context& context_;
  int rank_;
  int ranks_;
  int active_experts_;
  int hidden_size_;
  int rows_per_round_;

  std::vector<int> routes_;  // [ranks, the step's most rows, active_experts]
  Runs tokens_out_;          // of this rank's tokens
  Runs tokens_in_;           // of the senders' tokens
  Runs results_out_;         // of the remote tokens' entries
  Runs results_in_;          // of this rank's entries
  std::vector<int> remote_experts_;
  std::vector<int> lists_;

  DeviceMemory memory_;
  int* device_routes_ = nullptr;
  int* device_lists_ = nullptr;  // `remote_experts_` first
  EncodedRows remote_rows_;
  Rows<Bf16> results_;
  Rows<Bf16> remote_results_;  // and then, the results that arrive
  char* send_buffer_ = nullptr;
  // Last, so that it goes first: its kernels may be waiting for a dead rank.
  NcclGroup group_;
};

}  // namespace sluice::cuda
