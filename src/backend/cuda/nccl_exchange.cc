#include "backend/cuda/nccl_exchange.h"

#include <algorithm>

#include "backend/cuda/kernels/exchange.h"
#include "base/text.h"
#include "comm/messages.h"
#include "sluice/error.h"

namespace sluice::cuda {
namespace {

void check_nccl(Nccl::Result result, const char* doing) {
  if (result == 0) return;
  throw DeviceError(concat("NCCL failed while ", doing, ": ", nccl().get_error_string(result),
                           "; NCCL_DEBUG=WARN tells more"));
}

// Sends and receives that start together.
class Parcels {
 public:
  Parcels(Nccl::Group group, cudaStream_t stream) : group_(group), stream_(stream) {
    check_nccl(nccl().group_start(), "starting an exchange");
  }

  void send(int peer, const void* from, size_t bytes) const {
    if (bytes > 0)
      check_nccl(nccl().send(from, bytes, Nccl::kBytes, peer, group_, stream_), "sending");
  }
  void receive(int peer, void* to, size_t bytes) const {
    if (bytes > 0)
      check_nccl(nccl().recv(to, bytes, Nccl::kBytes, peer, group_, stream_), "receiving");
  }
  static void post() { check_nccl(nccl().group_end(), "exchanging rows"); }

 private:
  Nccl::Group group_;
  cudaStream_t stream_;
};

}  // namespace

void NcclExchange::Runs::clear() {
  rows.clear();
  ends.assign(1, 0);
}

NcclExchange::NcclExchange(const Context& context, Transport& transport, const MoeSpec& spec,
                           int hidden_size)
    : context_(context),
      rank_(transport.rank()),
      ranks_(transport.size()),
      slots_(spec.slots()),
      hidden_size_(hidden_size),
      rows_per_round_(context.limits().max_batched_tokens / ranks_) {
  Carver size;
  carve(size);
  memory_ = context.zeroed(size.used());
  Carver carver(memory_.data());
  carve(carver);

  // Hearing from every rank first also keeps NCCL from waiting for one that has failed.
  Nccl::Id id = {};
  const Nccl& library = nccl();
  if (rank_ == 0) check_nccl(library.get_unique_id(&id), "opening a group");
  id = gather_from_all(transport, id).front();
  Nccl::Group group = nullptr;
  check_nccl(library.comm_init_rank(&group, ranks_, id, rank_), "joining the group");
  group_.reset(group);
}

void NcclExchange::carve(Carver& carver) {
  const int rows = context_.limits().max_batched_tokens;
  const size_t entries = size_t{1} * rows * slots_;
  const size_t values = entries * padded_cols(hidden_size_);
  device_routes_ = carver.take<int>(entries * ranks_);
  device_lists_ = carver.take<int>(3 * entries + rows);
  guests_ = carve_encoded_rows(carver, rows, hidden_size_);
  results_ = {carver.take<Bf16>(values), hidden_size_};
  guest_results_ = {carver.take<Bf16>(values), hidden_size_};
  outbox_ = carver.take<char>(values * sizeof(Bf16));
}

void NcclExchange::share_routes(Choices choices, int rows, int most_rows) {
  cudaStream_t stream = context_.gpu().stream;
  const size_t entries = size_t{1} * most_rows * slots_;
  int* own = device_routes_ + rank_ * entries;
  check(cudaMemsetAsync(own, -1, entries * sizeof(int), stream), "clearing routes");
  if (rows > 0) {
    check(cudaMemcpyAsync(own, choices.experts, sizeof(int) * rows * slots_,
                          cudaMemcpyDeviceToDevice, stream),
          "copying routes");
  }
  const Parcels parcels(group_.get(), stream);
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    parcels.send(peer, own, entries * sizeof(int));
    parcels.receive(peer, device_routes_ + peer * entries, entries * sizeof(int));
  }
  Parcels::post();
  routes_.resize(entries * ranks_);
  context_.copy(routes_.data(), device_routes_, routes_.size() * sizeof(int));
}

void NcclExchange::list_round(const CudaExperts& experts, int first_row, int end_row,
                              int most_rows) {
  const auto route = [&](int from, int to, int row, int slot) {
    const int expert = routes_[(size_t{1} * from * most_rows + row) * slots_ + slot];
    return from != to && expert >= 0 && experts.owner_seen_from(from, expert) == to ? expert : -1;
  };
  for (Runs* runs : {&tokens_out_, &tokens_in_, &results_out_, &results_in_}) runs->clear();
  guest_experts_.clear();
  for (int peer = 0; peer < ranks_; ++peer) {
    for (int row = first_row; row < end_row; ++row) {
      const size_t awaited = results_in_.rows.size();
      const size_t owed = results_out_.rows.size();
      for (int slot = 0; slot < slots_; ++slot) {
        if (route(rank_, peer, row, slot) >= 0) results_in_.rows.push_back(row * slots_ + slot);
        const int expert = route(peer, rank_, row, slot);
        if (expert >= 0) results_out_.rows.push_back(static_cast<int>(guest_experts_.size()));
        guest_experts_.push_back(expert);
      }
      if (results_in_.rows.size() > awaited) tokens_out_.rows.push_back(row);
      if (results_out_.rows.size() > owed) tokens_in_.rows.push_back(row);
      guest_experts_.resize(tokens_in_.rows.size() * slots_);
    }
    for (Runs* runs : {&tokens_out_, &tokens_in_, &results_out_, &results_in_}) runs->end_run();
  }
}

void NcclExchange::upload_lists() {
  lists_ = guest_experts_;
  for (Runs* runs : {&tokens_out_, &results_out_, &results_in_}) {
    runs->on_device = device_lists_ + lists_.size();
    lists_.insert(lists_.end(), runs->rows.begin(), runs->rows.end());
  }
  context_.copy(device_lists_, lists_.data(), lists_.size() * sizeof(int));
}

void NcclExchange::trade(const Runs& sent, const void* from, const Runs& received, void* to,
                         size_t row_bytes) {
  move_rows(context_.gpu(), {.count = sent.ends.back(),
                             .row_bytes = static_cast<int>(row_bytes),
                             .from = from,
                             .from_rows = sent.on_device,
                             .to = outbox_});
  const Parcels parcels(group_.get(), context_.gpu().stream);
  for (int peer = 0; peer < ranks_; ++peer) {
    parcels.send(peer, outbox_ + sent.ends[peer] * row_bytes,
                 (sent.ends[peer + 1] - sent.ends[peer]) * row_bytes);
    parcels.receive(peer, static_cast<char*>(to) + received.ends[peer] * row_bytes,
                    (received.ends[peer + 1] - received.ends[peer]) * row_bytes);
  }
  Parcels::post();
}

Branch NcclExchange::dispatch_ffn(const CudaExperts& experts, const EncodedRows& in, int rows,
                                  int most_rows, Choices choices, float scale) {
  const size_t cols = padded_cols(hidden_size_);
  share_routes(choices, rows, most_rows);
  for (int first_row = 0; first_row < most_rows; first_row += rows_per_round_) {
    list_round(experts, first_row, std::min(first_row + rows_per_round_, most_rows), most_rows);
    upload_lists();
    if (experts.takes_values())
      trade(tokens_out_, in.values.data, tokens_in_, guests_.values.data, cols * sizeof(Bf16));
    if (experts.takes_codes()) {
      trade(tokens_out_, in.codes.data, tokens_in_, guests_.codes.data, cols);
      trade(tokens_out_, in.scales, tokens_in_, guests_.scales, sizeof(float));
    }

    if (first_row == 0) experts.compute_own(in, rows, choices, results_.data);
    experts.compute_own(guests_, tokens_in_.ends.back(), {.experts = device_lists_},
                        guest_results_.data);

    trade(results_out_, guest_results_.data, results_in_, guest_results_.data, cols * sizeof(Bf16));
    move_rows(context_.gpu(), {.count = results_in_.ends.back(),
                               .row_bytes = static_cast<int>(cols * sizeof(Bf16)),
                               .from = guest_results_.data,
                               .to = results_.data,
                               .to_rows = results_in_.on_device});
  }
  return {.expert_rows = results_, .choices = choices, .scale = scale};
}

}  // namespace sluice::cuda
