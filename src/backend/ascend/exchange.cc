#include "backend/ascend/exchange.h"

#include <algorithm>
#include <numeric>

#include "base/numbers.h"

namespace sluice::ascend {
namespace {

constexpr int kAsCounts = 1;

std::vector<int32_t> counting_up(int64_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

// Who sends how many rows to whom, from every rank's count for every seat.
struct Traffic {
  Traffic(const std::vector<int64_t>& counts, int rank, int ranks, int seats)
      : sent(ranks), received(ranks), seat_counts(seats) {
    const auto count = [&](int from, int to, int seat) {
      return counts[(int64_t{from} * ranks + to) * seats + seat];
    };
    for (int peer = 0; peer < ranks; ++peer) {
      for (int seat = 0; seat < seats; ++seat) {
        sent[peer] += count(rank, peer, seat);
        received[peer] += count(peer, rank, seat);
        seat_counts[seat] += count(peer, rank, seat);
      }
    }
    std::vector<int32_t> next_of_seat(seats);
    std::exclusive_scan(seat_counts.begin(), seat_counts.end(), next_of_seat.begin(), 0);
    for (int peer = 0; peer < ranks; ++peer) {
      for (int seat = 0; seat < seats; ++seat) {
        for (int64_t left = count(peer, rank, seat); left > 0; --left)
          sorted_row.push_back(next_of_seat[seat]++);
      }
    }
    arrived_row.resize(sorted_row.size());
    for (int row = 0; row < std::ssize(sorted_row); ++row) arrived_row[sorted_row[row]] = row;
  }

  std::vector<uint64_t> sent, received;  // by rank
  std::vector<int64_t> seat_counts;
  // Rows arrive in order of rank and are needed in order of seat. Each is the other's inverse.
  std::vector<int32_t> sorted_row, arrived_row;
};

}  // namespace

Exchange::Exchange(Context& context, Transport* transport)
    : context_(context),
      rank_(transport != nullptr ? transport->rank() : 0),
      ranks_(transport != nullptr ? transport->size() : 1) {
  const std::optional<MoePlan>& moe = context.plan().moe;
  if (ranks_ == 1 || !moe) return;
  const bool dispatches = moe->mode != DispatchMode::kNormal && !moe->gathers_small_steps;
  if (moe->fused || dispatches)
    for_operators_ = std::make_unique<Communicator>(context, *transport);
  if (!moe->fused && !(dispatches && moe->mode))
    for_collectives_ = std::make_unique<Communicator>(context, *transport);
}

void Exchange::run(const AscendExperts& experts, const Tensor& x, const AscendRouting& routing,
                   int most_rows, float scale, const Tensor& residual) {
  const int64_t rows = x.dims[0];
  const Context::Scope whole(context_);
  const Tensor inputs = widened(context_, x, experts.row_width());
  const auto add_rows = [&](const Tensor& sums, int64_t first, int64_t count) {
    accumulate(context_, sums.rows(0, count).cols(0, x.dims[1]), scale,
               residual.rows(first, count));
  };
  const auto round_of = [&](int64_t first, int64_t count, int64_t most, bool int8_wire) {
    const Tensor chosen = routing.experts.rows(first, count);
    return Round{experts,
                 inputs.rows(first, count),
                 count > 0 ? experts.seats_of(chosen) : chosen,
                 routing.weights.rows(first, count),
                 most,
                 int8_wire};
  };
  const std::optional<MoePlan>& moe = context_.plan().moe;
  if (ranks_ == 1 || !moe) {
    if (rows > 0) add_rows(alone(round_of(0, rows, rows, false)), 0, rows);
    return;
  }

  const DispatchMode mode = moe->mode_for(most_rows);
  const bool low_latency = !moe->fused && mode == DispatchMode::kLowLatency;
  const int64_t round_rows = low_latency ? moe->low_latency_rows : moe->round_rows;
  auto way = moe->fused ? &Exchange::fused : &Exchange::all_to_all;
  if (low_latency)
    way = moe->gathers_small_steps ? &Exchange::gather_all : &Exchange::dispatch_and_combine;
  for (int64_t first = 0; first < most_rows; first += round_rows) {
    const Context::Scope scope(context_);
    const int64_t count = std::clamp<int64_t>(rows - first, 0, round_rows);
    const Round round = round_of(first, count, std::min(round_rows, most_rows - first),
                                 moe->wire_for(mode) == WireFormat::kInt8);
    const Tensor sums = (this->*way)(padded(round, std::max<int64_t>(count, 1)));
    if (count > 0) add_rows(sums, first, count);
  }
}

// Added rows are zero, and go with no weight to the first seats.
Exchange::Round Exchange::padded(const Round& round, int64_t rows) {
  if (round.rows() == rows) return round;
  std::vector<int32_t> seats(rows * round.top_k());
  for (size_t pair = 0; pair < seats.size(); ++pair)
    seats[pair] = static_cast<int32_t>(pair % round.top_k());
  Round longer = round;
  longer.x = context_.scratch(round.x.type, {rows, round.x.dims[1]});
  longer.seats = context_.table(seats).split(0, rows);
  longer.weights = context_.scratch(Type::kF32, longer.seats.dims);
  context_.clear(longer.x);
  context_.clear(longer.weights);
  if (round.rows() > 0) {
    context_.copy_bytes(round.x, longer.x);
    context_.copy_bytes(round.seats, longer.seats);
    context_.copy_bytes(round.weights, longer.weights);
  }
  return longer;
}

// Even if every token of every rank chooses all that it can of this rank's experts.
int64_t Exchange::most_arrivals(const Round& round) const {
  return ranks_ * round.most_rows * std::min<int64_t>(round.top_k(), round.experts.seats());
}

Exchange::Sorted Exchange::sort_by_seat(const Round& round, int first_seat, int seats,
                                        bool quantizes) {
  const int64_t pairs = round.seats.size();
  const Tensor scales = context_.scratch(Type::kF32, {pairs});
  Sorted sorted = {
      {context_.scratch(quantizes ? Type::kInt8 : round.x.type, {pairs, round.x.dims[1]}),
       quantizes ? scales : Tensor()},
      context_.scratch(Type::kInt32, {pairs}),
      context_.scratch(Type::kInt64, {seats})};
  context_.launch(aclnn::kInitRouting, round.x, round.seats, {}, {}, pairs, 0,
                  ranks_ * round.experts.seats(), 0, kAsCounts, true, quantizes ? 1 : -1,
                  {first_seat, first_seat + seats}, 0, sorted.rows.values, sorted.row_of_pair,
                  sorted.counts, scales);
  return sorted;
}

Tensor Exchange::weighted_sum(const Tensor& results, const Tensor& row_of_pair,
                              const Tensor& weights) {
  Tensor sums = context_.scratch(results.type, {weights.dims[0], results.dims[1]});
  context_.launch(aclnn::kUnpermute, results, row_of_pair, weights, false, {}, sums);
  return sums;
}

Tensor Exchange::alone(const Round& round) {
  const AscendExperts& experts = round.experts;
  const Sorted sorted = sort_by_seat(round, 0, experts.seats(), experts.gate_up().is_int8());
  return weighted_sum(experts.apply(sorted.rows, sorted.counts), sorted.row_of_pair, round.weights);
}

Tensor Exchange::fused(const Round& round) {
  const AscendExperts::Stack& first = round.experts.gate_up();
  const AscendExperts::Stack& second = round.experts.down();
  // The operator drops rows past this without a word. It also lays out its workspace by it, with
  // no alignment of its own.
  const int64_t capacity = round_up<int64_t>(most_arrivals(round), 128);
  const Tensor counts = context_.scratch(Type::kInt32, {round.experts.seats()});
  Tensor sums = context_.scratch_like(round.x);
  if (first.is_int8()) {
    context_.launch(aclnn::kFusedInt8, round.x, {first.values}, {second.values}, round.seats,
                    {first.scales}, {second.scales}, round.weights, {}, for_operators_->name(),
                    capacity, 0, sums, counts);
  } else {
    const aclnn::List no_scales = {context_.scratch(Type::kInt64, {0})};
    context_.launch(aclnn::kFusedHalf, round.x, {first.values}, {second.values}, round.seats,
                    no_scales, no_scales, round.weights, for_operators_->name(), capacity, sums,
                    counts);
  }
  return sums;
}

Tensor Exchange::dispatch_and_combine(const Round& round) {
  // With an INT8 output this mode is INT8 on every chip. It is the output's type that makes it FP8.
  constexpr int kPerTokenQuantization = 2;
  const bool full_mesh = context_.plan().device.capabilities.exchange.full_mesh;
  const char* algorithm = full_mesh ? "fullmesh" : nullptr;
  const char* group = for_operators_->name();
  const int64_t all_seats = int64_t{ranks_} * round.experts.seats();
  const int64_t global_rows = ranks_ * round.most_rows;
  const int64_t room = most_arrivals(round);
  const int64_t host_notes = full_mesh ? 2 * global_rows * round.top_k() * ceil_div(ranks_, 8) : 0;

  const Tensor arrived =
      context_.scratch(round.int8_wire ? Type::kInt8 : round.x.type, {room, round.x.dims[1]});
  const Tensor scales = context_.scratch(Type::kF32, {room});
  const Tensor counts = context_.scratch(Type::kInt64, {round.experts.seats()});
  // Only Combine may read these.
  const Tensor origins = context_.scratch(Type::kInt32, {128 * room});
  const Tensor rank_counts = context_.scratch(Type::kInt32, {all_seats + host_notes});
  const Tensor arrived_weights = context_.scratch_like(scales);
  // There is no tensor parallelism. A2 wants that said with 0, and the others with 1 and a count.
  const int tensor_ranks = full_mesh ? 0 : 1;
  const Tensor tensor_counts = context_.scratch(Type::kInt32, {1});
  context_.launch(aclnn::kDispatch, round.x, round.seats, {}, {},
                  full_mesh ? round.weights : Tensor(), group, ranks_, rank_, all_seats, "",
                  tensor_ranks, 0, 0, 0, 0, round.int8_wire ? kPerTokenQuantization : 0,
                  global_rows, kAsCounts, algorithm, arrived, scales, origins, counts, rank_counts,
                  tensor_counts, arrived_weights);
  const Tensor results =
      round.experts.apply({arrived, round.int8_wire ? scales : Tensor()}, counts);
  Tensor sums = context_.scratch_like(round.x);
  context_.launch(aclnn::kCombine, results, round.seats, origins, rank_counts, round.weights,
                  full_mesh ? Tensor() : tensor_counts, {}, {}, {}, {},
                  full_mesh ? arrived_weights : Tensor(), {}, group, ranks_, rank_, all_seats, "",
                  tensor_ranks, 0, 0, 0, 0, global_rows, 0, 0, 0, algorithm, sums);
  return sums;
}

// Every rank sees all tokens, and returns its own experts' share of each sum.
Tensor Exchange::gather_all(const Round& own) {
  Communicator& group = *for_collectives_;
  const Round mine = padded(own, own.most_rows);
  Round all = mine;
  all.x = group.all_gather(mine.x);
  all.seats = group.all_gather(mine.seats);
  all.weights = group.all_gather(mine.weights);
  const int seats = own.experts.seats();
  const Sorted sorted = sort_by_seat(all, rank_ * seats, seats, own.experts.gate_up().is_int8());
  const Tensor results = own.experts.apply(sorted.rows, sorted.counts);

  // Pairs of other ranks have row -1, and there must be a zero: junk times no weight may be NaN.
  const int64_t pairs = all.seats.size();
  const Tensor after_zero = context_.scratch(results.type, {1 + pairs, results.dims[1]});
  context_.clear(after_zero.rows(0, 1));
  context_.copy_bytes(results, after_zero.rows(1, pairs));
  const Tensor numbers = context_.table(counting_up(pairs + 1));
  const Tensor shifted = context_.scratch_like(sorted.row_of_pair);
  context_.launch(aclnn::kAdd, sorted.row_of_pair, numbers.rows(1, 1), {1, Type::kInt32}, shifted);
  const Tensor shares =
      weighted_sum(select_rows(context_, after_zero, shifted), numbers.rows(0, pairs), all.weights);

  const std::vector<uint64_t> each(ranks_, own.most_rows);
  Tensor sums = context_.scratch(Type::kF32, mine.x.dims);
  context_.launch(aclnn::kSum, group.all_to_all(shares, each, each).split(0, ranks_), {0}, false,
                  Type::kF32, sums);
  return sums;
}

// HCCL takes its sizes on the host, so this waits once for the counts.
Tensor Exchange::all_to_all(const Round& round) {
  Communicator& group = *for_collectives_;
  const int seats = round.experts.seats();
  const Sorted sorted = sort_by_seat(round, 0, ranks_ * seats, round.int8_wire);
  const Tensor all_counts = group.all_gather(sorted.counts);
  std::vector<int64_t> counts(all_counts.size());
  context_.download(all_counts, counts.data());
  const Traffic traffic(counts, rank_, ranks_, seats);

  const auto send = [&](const Tensor& rows) {
    return rows.present() ? group.all_to_all(rows, traffic.sent, traffic.received) : rows;
  };
  Rows arrived = {send(sorted.rows.values), send(sorted.rows.scales)};
  Tensor results = context_.scratch(round.x.type, {1, round.x.dims[1]});
  if (!traffic.sorted_row.empty()) {
    const Tensor order = context_.table(traffic.arrived_row);
    arrived.values = select_rows(context_, arrived.values, order);
    if (round.int8_wire) arrived.scales = select_rows(context_, arrived.scales, order);
    const Tensor seat_counts = context_.table(Type::kInt64, {seats}, traffic.seat_counts.data());
    results = select_rows(context_, round.experts.apply(arrived, seat_counts),
                          context_.table(traffic.sorted_row));
  }
  return weighted_sum(group.all_to_all(results, traffic.received, traffic.sent), sorted.row_of_pair,
                      round.weights);
}

}  // namespace sluice::ascend
