#include "backend/cuda/nccl_exchange.h"

#include <algorithm>

#include "backend/cuda/kernels/exchange.h"
#include "moe/rounds.h"

namespace sluice::cuda {

void NcclExchange::Runs::clear() {
  rows.clear();
  ends.assign(1, 0);
}

NcclExchange::NcclExchange(const Context& context, Transport& transport, const MoeSpec& spec,
                           int hidden_size)
    : context_(context),
      rank_(transport.rank()),
      ranks_(transport.size()),
      active_experts_(spec.active_experts()),
      hidden_size_(hidden_size),
      rows_per_round_(context.limits().max_batched_tokens / ranks_),
      group_(transport, context.gpu().stream) {
  BumpAllocator size;
  lay_out(size);
  memory_ = context.zeroed(size.used());
  BumpAllocator allocator(memory_.data());
  lay_out(allocator);
}

void NcclExchange::lay_out(BumpAllocator& allocator) {
  const int rows = context_.limits().max_batched_tokens;
  const size_t entries = size_t{1} * rows * active_experts_;
  const size_t values = entries * padded_cols(hidden_size_);
  device_routes_ = allocator.take<int>(entries * ranks_);
  device_lists_ = allocator.take<int>(3 * entries + rows);
  remote_rows_ = lay_out_encoded_rows(allocator, rows, hidden_size_);
  results_ = {allocator.take<Bf16>(values), hidden_size_};
  remote_results_ = {allocator.take<Bf16>(values), hidden_size_};
  send_buffer_ = allocator.take<char>(values * sizeof(Bf16));
}

void NcclExchange::share_routes(Choices choices, int rows, int max_rank_rows) {
  cudaStream_t stream = context_.gpu().stream;
  const size_t entries = size_t{1} * max_rank_rows * active_experts_;
  int* own = device_routes_ + rank_ * entries;
  check(cudaMemsetAsync(own, -1, entries * sizeof(int), stream), "clearing routes");
  if (rows > 0) {
    check(cudaMemcpyAsync(own, choices.experts, sizeof(int) * rows * active_experts_,
                          cudaMemcpyDeviceToDevice, stream),
          "copying routes");
  }
  group_.exchange([&] {
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      group_.send(peer, own, entries * sizeof(int));
      group_.receive(peer, device_routes_ + peer * entries, entries * sizeof(int));
    }
  });
  routes_.resize(entries * ranks_);
  context_.copy(routes_.data(), device_routes_, routes_.size() * sizeof(int));
}

void NcclExchange::list_round(const CudaExperts& experts, int first_row, int end_row,
                              int max_rank_rows) {
  const auto route = [&](int from, int to, int row, int k) {
    const int expert = routes_[(size_t{1} * from * max_rank_rows + row) * active_experts_ + k];
    return from != to && expert >= 0 && experts.owner_seen_from(from, expert) == to ? expert : -1;
  };
  for (Runs* runs : {&tokens_out_, &tokens_in_, &results_out_, &results_in_}) runs->clear();
  remote_experts_.clear();
  for (int peer = 0; peer < ranks_; ++peer) {
    for (int row = first_row; row < end_row; ++row) {
      const size_t awaited = results_in_.rows.size();
      const size_t outgoing = results_out_.rows.size();
      for (int k = 0; k < active_experts_; ++k) {
        if (route(rank_, peer, row, k) >= 0) results_in_.rows.push_back(row * active_experts_ + k);
        const int expert = route(peer, rank_, row, k);
        if (expert >= 0) results_out_.rows.push_back(static_cast<int>(remote_experts_.size()));
        remote_experts_.push_back(expert);
      }
      if (results_in_.rows.size() > awaited) tokens_out_.rows.push_back(row);
      if (results_out_.rows.size() > outgoing) tokens_in_.rows.push_back(row);
      remote_experts_.resize(tokens_in_.rows.size() * active_experts_);
    }
    for (Runs* runs : {&tokens_out_, &tokens_in_, &results_out_, &results_in_}) runs->end_run();
  }
}

void NcclExchange::upload_lists() {
  lists_ = remote_experts_;
  for (Runs* runs : {&tokens_out_, &results_out_, &results_in_}) {
    runs->on_device = device_lists_ + lists_.size();
    lists_.insert(lists_.end(), runs->rows.begin(), runs->rows.end());
  }
  context_.copy(device_lists_, lists_.data(), lists_.size() * sizeof(int));
}

void NcclExchange::all_to_all(const Runs& sent, const void* from, const Runs& received, void* to,
                              size_t row_bytes) {
  move_rows(context_.gpu(), {.count = sent.ends.back(),
                             .row_bytes = static_cast<int>(row_bytes),
                             .from = from,
                             .from_rows = sent.on_device,
                             .to = send_buffer_});
  group_.exchange([&] {
    for (int peer = 0; peer < ranks_; ++peer) {
      group_.send(peer, send_buffer_ + sent.ends[peer] * row_bytes,
                  (sent.ends[peer + 1] - sent.ends[peer]) * row_bytes);
      group_.receive(peer, static_cast<char*>(to) + received.ends[peer] * row_bytes,
                     (received.ends[peer + 1] - received.ends[peer]) * row_bytes);
    }
  });
}

Branch NcclExchange::dispatch_ffn(const CudaExperts& experts, const EncodedRows& in, int rows,
                                  int max_rank_rows, Choices choices, float scale) {
  const size_t cols = padded_cols(hidden_size_);
  share_routes(choices, rows, max_rank_rows);
  for_each_round(rows, max_rank_rows, rows_per_round_, [&](const Round& round) {
    list_round(experts, round.first_row, round.first_row + round.max_rank_rows, max_rank_rows);
    upload_lists();
    if (experts.takes_values())
      all_to_all(tokens_out_, in.values.data, tokens_in_, remote_rows_.values.data,
                 cols * sizeof(Bf16));
    if (experts.takes_codes()) {
      all_to_all(tokens_out_, in.codes.data, tokens_in_, remote_rows_.codes.data, cols);
      all_to_all(tokens_out_, in.scales, tokens_in_, remote_rows_.scales, sizeof(float));
    }

    if (round.first_row == 0) experts.compute_own(in, rows, choices, results_.data);
    experts.compute_own(remote_rows_, tokens_in_.ends.back(), {.experts = device_lists_},
                        remote_results_.data);

    all_to_all(results_out_, remote_results_.data, results_in_, remote_results_.data,
               cols * sizeof(Bf16));
    move_rows(context_.gpu(), {.count = results_in_.ends.back(),
                               .row_bytes = static_cast<int>(cols * sizeof(Bf16)),
                               .from = remote_results_.data,
                               .to = results_.data,
                               .to_rows = results_in_.on_device});
  });
  return {.expert_rows = results_, .choices = choices, .scale = scale};
}

}  // namespace sluice::cuda
