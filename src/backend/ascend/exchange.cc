#include "backend/ascend/exchange.h"

#include <algorithm>
#include <numeric>

#include "backend/ascend/profile.h"
#include "base/numbers.h"
#include "moe/rounds.h"

namespace sluice::ascend {
namespace {

constexpr int kAsCounts = 1;

std::vector<int32_t> counting_up(int64_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

// Who sends how many rows to whom, from every rank's count for every physical expert.
struct AllToAllPlan {
  AllToAllPlan(const std::vector<int64_t>& counts, int rank, int ranks, int local_experts)
      : sent(ranks), received(ranks), expert_counts(local_experts) {
    const auto count = [&](int from, int to, int expert) {
      return counts[(int64_t{from} * ranks + to) * local_experts + expert];
    };
    for (int peer = 0; peer < ranks; ++peer) {
      for (int expert = 0; expert < local_experts; ++expert) {
        sent[peer] += count(rank, peer, expert);
        received[peer] += count(peer, rank, expert);
        expert_counts[expert] += count(peer, rank, expert);
      }
    }
    std::vector<int32_t> next_of_expert(local_experts);
    std::exclusive_scan(expert_counts.begin(), expert_counts.end(), next_of_expert.begin(), 0);
    for (int peer = 0; peer < ranks; ++peer) {
      for (int expert = 0; expert < local_experts; ++expert) {
        for (int64_t left = count(peer, rank, expert); left > 0; --left)
          sorted_row.push_back(next_of_expert[expert]++);
      }
    }
    arrived_row.resize(sorted_row.size());
    for (int row = 0; row < std::ssize(sorted_row); ++row) arrived_row[sorted_row[row]] = row;
  }

  std::vector<uint64_t> sent, received;  // by rank
  std::vector<int64_t> expert_counts;
  // Rows arrive in order of rank and are needed in order of physical expert. Each is the other's
  // inverse.
  std::vector<int32_t> sorted_row, arrived_row;
};

}  // namespace

Exchange::Exchange(Context& context, Transport* transport)
    : context_(context),
      rank_(transport != nullptr ? transport->rank() : 0),
      ranks_(transport != nullptr ? transport->size() : 1) {
  const std::optional<MoePlan>& moe = context.plan().moe;
  if (transport == nullptr || ranks_ == 1 || !moe || moe->fused) return;
  const bool dispatches = moe->mode != DispatchMode::kNormal && !moe->gathers_small_steps;
  if (dispatches) for_operators_ = std::make_unique<Communicator>(context, *transport);
  if (!dispatches || !moe->mode)
    for_collectives_ = std::make_unique<Communicator>(context, *transport);
}

void Exchange::run(const AscendExperts& experts, const Tensor& x, const AscendRouting& routing,
                   int max_rank_rows, float scale, const Tensor& residual) {
  const int64_t rows = x.dims[0];
  const Context::Scope whole(context_);
  const Tensor inputs = widened(context_, x, experts.row_width());
  const auto add_rows = [&](const Tensor& sums, int64_t first, int64_t count) {
    accumulate(context_, sums.rows(0, count).cols(0, x.dims[1]), scale,
               residual.rows(first, count));
  };
  const auto call_of = [&](int64_t first, int64_t count, int64_t limit, bool int8_wire) {
    const Tensor chosen = routing.experts.rows(first, count);
    return Call{experts,
                inputs.rows(first, count),
                count > 0 ? experts.physical_ids(chosen) : chosen,
                routing.weights.rows(first, count),
                limit,
                int8_wire};
  };
  const std::optional<MoePlan>& moe = context_.plan().moe;
  if (ranks_ == 1 || !moe) {
    if (rows > 0) add_rows(alone(call_of(0, rows, rows, false)), 0, rows);
    return;
  }

  const DispatchMode mode = moe->mode_for(max_rank_rows);
  const bool low_latency = mode == DispatchMode::kLowLatency;
  const int round_rows = low_latency ? moe->low_latency_rows : moe->round_rows;
  auto way = &Exchange::all_to_all;
  if (low_latency)
    way = moe->gathers_small_steps ? &Exchange::gather_all : &Exchange::dispatch_and_combine;
  for_each_round(static_cast<int>(rows), max_rank_rows, round_rows, [&](const Round& round) {
    const Context::Scope scope(context_);
    const Call call = call_of(round.first_row, round.rows, round.max_rank_rows,
                              moe->wire_for(mode) == WireFormat::kInt8);
    const Tensor sums = (this->*way)(padded(call, std::max(round.rows, 1)));
    if (round.rows > 0) add_rows(sums, round.first_row, round.rows);
  });
}

// Added rows are zero, and go with no weight to the first physical experts.
Exchange::Call Exchange::padded(const Call& call, int64_t rows) {
  if (call.rows() == rows) return call;
  std::vector<int32_t> expert_ids(rows * call.top_k());
  for (size_t pair = 0; pair < expert_ids.size(); ++pair)
    expert_ids[pair] = static_cast<int32_t>(pair % call.top_k());
  Call longer = call;
  longer.x = context_.scratch(call.x.type, {rows, call.x.dims[1]});
  longer.expert_ids = context_.table(expert_ids).split(0, rows);
  longer.weights = context_.scratch(Type::kF32, longer.expert_ids.dims);
  context_.clear(longer.x);
  context_.clear(longer.weights);
  if (call.rows() > 0) {
    context_.copy_bytes(call.x, longer.x);
    context_.copy_bytes(call.expert_ids, longer.expert_ids);
    context_.copy_bytes(call.weights, longer.weights);
  }
  return longer;
}

// Even if every token of every rank chooses all that it can of this rank's experts.
int64_t Exchange::max_arrivals(const Call& call) const {
  return ranks_ * call.max_rank_rows *
         std::min<int64_t>(call.top_k(), call.experts.local_experts());
}

Exchange::Sorted Exchange::sort_by_expert(const Call& call, int first_expert, int local_experts,
                                          bool quantizes) {
  const int64_t pairs = call.expert_ids.size();
  const Tensor scales = context_.scratch(Type::kF32, {pairs});
  Sorted sorted = {
      {context_.scratch(quantizes ? Type::kInt8 : call.x.type, {pairs, call.x.dims[1]}),
       quantizes ? scales : Tensor()},
      context_.scratch(Type::kInt32, {pairs}),
      context_.scratch(Type::kInt64, {local_experts})};
  context_.launch(aclnn::kInitRouting, call.x, call.expert_ids, {}, {}, pairs, 0,
                  ranks_ * call.experts.local_experts(), 0, kAsCounts, true, quantizes ? 1 : -1,
                  {first_expert, first_expert + local_experts}, 0, sorted.rows.values,
                  sorted.row_of_pair, sorted.counts, scales);
  return sorted;
}

Tensor Exchange::weighted_sum(const Tensor& results, const Tensor& row_of_pair,
                              const Tensor& weights) {
  Tensor sums = context_.scratch(results.type, {weights.dims[0], results.dims[1]});
  context_.launch(aclnn::kUnpermute, results, row_of_pair, weights, false, {}, sums);
  return sums;
}

Tensor Exchange::alone(const Call& call) {
  const AscendExperts& experts = call.experts;
  const Sorted sorted =
      sort_by_expert(call, 0, experts.local_experts(), experts.gate_up().is_int8());
  return weighted_sum(experts.apply(sorted.rows, sorted.counts), sorted.row_of_pair, call.weights);
}

Tensor Exchange::dispatch_and_combine(const Call& call) {
  // With an INT8 output this mode is INT8 on every chip. It is the output's type that makes it FP8.
  constexpr int kPerTokenQuantization = 2;
  const bool full_mesh = uses_full_mesh(context_.plan().device.isa);
  const char* algorithm = full_mesh ? "fullmesh" : nullptr;
  const char* group = for_operators_->name();
  const int64_t physical_experts = int64_t{ranks_} * call.experts.local_experts();
  const int64_t global_rows = ranks_ * call.max_rank_rows;
  const int64_t room = max_arrivals(call);
  const int64_t host_notes = full_mesh ? 2 * global_rows * call.top_k() * ceil_div(ranks_, 8) : 0;

  const Tensor arrived =
      context_.scratch(call.int8_wire ? Type::kInt8 : call.x.type, {room, call.x.dims[1]});
  const Tensor scales = context_.scratch(Type::kF32, {room});
  const Tensor counts = context_.scratch(Type::kInt64, {call.experts.local_experts()});
  // Only Combine may read these.
  const Tensor origins = context_.scratch(Type::kInt32, {128 * room});
  const Tensor rank_counts = context_.scratch(Type::kInt32, {physical_experts + host_notes});
  const Tensor arrived_weights = context_.scratch_like(scales);
  // There is no tensor parallelism. A2 wants that said with 0, and the others with 1 and a count.
  const int tensor_ranks = full_mesh ? 0 : 1;
  const Tensor tensor_counts = context_.scratch(Type::kInt32, {1});
  context_.launch(aclnn::kDispatch, call.x, call.expert_ids, {}, {},
                  full_mesh ? call.weights : Tensor(), group, ranks_, rank_, physical_experts, "",
                  tensor_ranks, 0, 0, 0, 0, call.int8_wire ? kPerTokenQuantization : 0, global_rows,
                  kAsCounts, algorithm, arrived, scales, origins, counts, rank_counts,
                  tensor_counts, arrived_weights);
  const Tensor results = call.experts.apply({arrived, call.int8_wire ? scales : Tensor()}, counts);
  Tensor sums = context_.scratch_like(call.x);
  context_.launch(aclnn::kCombine, results, call.expert_ids, origins, rank_counts, call.weights,
                  full_mesh ? Tensor() : tensor_counts, {}, {}, {}, {},
                  full_mesh ? arrived_weights : Tensor(), {}, group, ranks_, rank_,
                  physical_experts, "", tensor_ranks, 0, 0, 0, 0, global_rows, 0, 0, 0, algorithm,
                  sums);
  return sums;
}

// Every rank sees all tokens, and returns its own experts' share of each sum.
Tensor Exchange::gather_all(const Call& own) {
  Communicator& group = *for_collectives_;
  const Call mine = padded(own, own.max_rank_rows);
  Call all = mine;
  all.x = group.all_gather(mine.x);
  all.expert_ids = group.all_gather(mine.expert_ids);
  all.weights = group.all_gather(mine.weights);
  const int local_experts = own.experts.local_experts();
  const Sorted sorted =
      sort_by_expert(all, rank_ * local_experts, local_experts, own.experts.gate_up().is_int8());
  const Tensor results = own.experts.apply(sorted.rows, sorted.counts);

  // Pairs of other ranks have row -1, and there must be a zero: junk times no weight may be NaN.
  const int64_t pairs = all.expert_ids.size();
  const Tensor after_zero = context_.scratch(results.type, {1 + pairs, results.dims[1]});
  context_.clear(after_zero.rows(0, 1));
  context_.copy_bytes(results, after_zero.rows(1, pairs));
  const Tensor numbers = context_.table(counting_up(pairs + 1));
  const Tensor shifted = context_.scratch_like(sorted.row_of_pair);
  context_.launch(aclnn::kAdd, sorted.row_of_pair, numbers.rows(1, 1), {1, Type::kInt32}, shifted);
  const Tensor shares =
      weighted_sum(select_rows(context_, after_zero, shifted), numbers.rows(0, pairs), all.weights);

  const std::vector<uint64_t> each(ranks_, own.max_rank_rows);
  Tensor sums = context_.scratch(Type::kF32, mine.x.dims);
  context_.launch(aclnn::kSum, group.all_to_all(shares, each, each).split(0, ranks_), {0}, false,
                  Type::kF32, sums);
  return sums;
}

// HCCL takes its sizes on the host, so this waits once for the counts.
Tensor Exchange::all_to_all(const Call& call) {
  Communicator& group = *for_collectives_;
  const int local_experts = call.experts.local_experts();
  const Sorted sorted = sort_by_expert(call, 0, ranks_ * local_experts, call.int8_wire);
  const Tensor all_counts = group.all_gather(sorted.counts);
  std::vector<int64_t> counts(all_counts.size());
  context_.download(all_counts, counts.data());
  const AllToAllPlan transfers(counts, rank_, ranks_, local_experts);

  const auto send = [&](const Tensor& rows) {
    return rows.present() ? group.all_to_all(rows, transfers.sent, transfers.received) : rows;
  };
  Rows arrived = {send(sorted.rows.values), send(sorted.rows.scales)};
  Tensor results = context_.scratch(call.x.type, {1, call.x.dims[1]});
  if (!transfers.sorted_row.empty()) {
    const Tensor order = context_.table(transfers.arrived_row);
    arrived.values = select_rows(context_, arrived.values, order);
    if (call.int8_wire) arrived.scales = select_rows(context_, arrived.scales, order);
    const Tensor expert_counts =
        context_.table(Type::kInt64, {local_experts}, transfers.expert_counts.data());
    results = select_rows(context_, call.experts.apply(arrived, expert_counts),
                          context_.table(transfers.sorted_row));
  }
  return weighted_sum(group.all_to_all(results, transfers.received, transfers.sent),
                      sorted.row_of_pair, call.weights);
}

}  // namespace sluice::ascend
