#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/expert_rows.h"
#include "core/matrix.h"
#include "core/operator.h"

namespace stand_in {
namespace {

constexpr int64_t kAssistWordsPerRow = 128;

// The attributes that dispatch and combine share.
struct Exchange {
  const char* group_name;
  int64_t ranks;
  int64_t rank;
  int64_t experts;
  const char* tensor_group_name;
  int64_t tensor_ranks;
  int64_t tensor_rank;
  int64_t shard_type;
  int64_t shared_experts;
  int64_t shared_ranks;
  int64_t global_batch;
  const char* algorithm;

  int64_t local_experts() const { return experts / ranks; }
  int64_t most_tokens(const Tensor& ids) const {
    return global_batch ? global_batch / ranks : ids[0];
  }
  int64_t most_rows(const Tensor& ids) const {
    return most_tokens(ids) * ranks * std::min(local_experts(), ids[1]);
  }
  int64_t window_bytes(const Tensor& ids, int64_t hidden) const;
  void check_chip(int64_t tokens, int64_t hidden, const Tensor& tensor_counts) const;
  std::shared_ptr<Group> check(const Tensor& ids, const Tensor& rows, const Tensor& assist,
                               const Tensor& counts, const Tensor& tensor_counts) const;
};

int64_t Exchange::window_bytes(const Tensor& ids, int64_t hidden) const {
  if (chip() == Chip::kA2) return 4 * most_rows(ids) * hidden + 4 * kMebibyte;
  const int64_t outward = local_experts() * ranks * round_up(round_up(2 * hidden, 32) + 64, 512);
  const int64_t homeward = (ids[1] + shared_experts) * round_up(2 * hidden, 512);
  return 2 * most_tokens(ids) * (outward + homeward);
}

void Exchange::check_chip(int64_t tokens, int64_t hidden, const Tensor& tensor_counts) const {
  const bool default_algorithm = algorithm == nullptr || *algorithm == 0;
  if (chip() == Chip::kA2) {
    MODELLED(default_algorithm || std::strcmp(algorithm, "fullmesh") == 0);
    REQUIRE_TILING(ranks <= 8 || ranks == 16 || ranks == 32 || ranks == 64);
    REQUIRE_TILING(tokens <= 256 && experts <= 512 && hidden <= 7168 && hidden % 32 == 0);
    return;
  }
  REQUIRE_TILING(default_algorithm && tokens <= 512 && experts <= 1024);
  REQUIRE_TILING(hidden >= 1024 && hidden <= 8192);
  REQUIRE_TILING(chip() == Chip::kA5 || tensor_counts.is(kInt32, {tensor_ranks}));
}

std::shared_ptr<Group> Exchange::check(const Tensor& ids, const Tensor& rows, const Tensor& assist,
                                       const Tensor& counts, const Tensor& tensor_counts) const {
  REQUIRE_GIVEN(tensor_group_name != nullptr);
  auto group = Group::named(group_name);
  group->reserve_for("dispatch and combine");
  MODELLED(tensor_ranks <= 1 && shared_experts <= 1 && shared_ranks == 0);
  REQUIRE_TILING(tensor_ranks >= 0 && tensor_rank == 0 && shard_type == 0);
  REQUIRE_TILING(ranks >= 2 && ranks == group->ranks() && rank == group->rank());
  REQUIRE_TILING(experts > 0 && experts % ranks == 0 && rows.rank() == 2 && rows[1] > 0);
  REQUIRE_TILING(ids.type == kInt32 && ids.rank() == 2 && ids.count() > 0);
  REQUIRE_TILING(ids[1] <= 16 && ids[1] <= experts);
  REQUIRE_TILING(global_batch % ranks == 0 && ids[0] <= most_tokens(ids));
  check_chip(most_tokens(ids), rows[1], tensor_counts);
  REQUIRE_TILING(rows[0] >= most_rows(ids) && counts.is(kInt32, {counts[0]}) &&
                 counts[0] >= experts);
  REQUIRE_TILING(assist.is(kInt32, {assist[0]}) &&
                 assist[0] >= kAssistWordsPerRow * most_rows(ids));
  const int64_t needed = window_bytes(ids, rows[1]);
  if (needed > group->window_bytes())
    fail(kOperatorTiling, "HCCL_BUFFSIZE must be at least %ld", divide_up(needed, kMebibyte));
  return group;
}

void check_choices(const Ints& ids, int64_t k, int64_t experts) {
  for (auto id = ids.begin(); id != ids.end(); ++id) {
    const auto token_start = id - (id - ids.begin()) % k;
    const bool repeats_an_expert = std::find(token_start, id, *id) != id;
    RELY_ON(*id >= 0 && *id < experts && !repeats_an_expert);
  }
}

// What is opaque to the caller is here: in `assist`, the rows' sources and then their choices; in
// every entry of `received`, how many rows there are.
Work dispatch(In x, In ids, Null, Null, MaybeIn /*weights*/, const char* group_name, int64_t ranks,
              int64_t rank, int64_t experts, const char* tensor_group_name, int64_t tensor_ranks,
              int64_t tensor_rank, int64_t shard_type, int64_t shared_experts, int64_t shared_ranks,
              int64_t quant_mode, int64_t global_batch, int64_t count_type, const char* algorithm,
              Out rows, MaybeOut scales, Out assist, Out counts, Out received, Out tensor_counts,
              MaybeOut /*expanded_weights*/) {
  const Exchange exchange{group_name,        ranks,        rank,         experts,
                          tensor_group_name, tensor_ranks, tensor_rank,  shard_type,
                          shared_experts,    shared_ranks, global_batch, algorithm};
  const auto group = exchange.check(ids, rows, assist, received, tensor_counts);
  REQUIRE_TILING(is_half(x.type) && x.shape == Shape{ids[0], rows[1]});
  REQUIRE_TILING(counts.is(kInt64, {exchange.local_experts()}) &&
                 (count_type == 0 || count_type == 1));
  if (quant_mode == 0) {
    REQUIRE_TILING(rows.type == x.type);
  } else {
    REQUIRE_TILING(quant_mode == 2 || chip() == Chip::kA5);
    MODELLED(quant_mode == 2);
    REQUIRE_TILING(rows.type == kInt8 ||
                   (chip() == Chip::kA5 && rows.is_any({kFp8E4M3, kFp8E5M2})));
    REQUIRE_GIVEN(scales);
    REQUIRE_TILING(scales.is(kF32, {scales[0]}) && scales[0] >= exchange.most_rows(ids));
  }
  log_event(text("dispatched.%s", name_of(rows.type)));
  const std::string purpose =
      text("dispatch of %ld tokens each as %s", exchange.most_tokens(ids), name_of(rows.type));
  return {group, [=] {
            const Ints chosen = ids.ints();
            check_choices(chosen, ids[1], experts);
            ExpertRows arrived = dispatch_rows(*group, purpose, x, chosen, counts[0]);
            const int64_t total = std::ssize(arrived.sources);
            for (const Tensor& output : {Tensor(rows), Tensor(scales), Tensor(assist)})
              if (output) output.fill_with_poison();
            if (quant_mode != 0) scales.slice(0, 0, total).store(quantize_rows(arrived.rows, x[1]));
            rows.slice(0, 0, total).store(arrived.rows);
            assist.slice(0, 0, total).store(arrived.sources);
            assist.slice(0, total, total).store(arrived.choices);
            received.store(Ints(received[0], total));
            if (count_type == 0)
              std::partial_sum(arrived.counts.begin(), arrived.counts.end(),
                               arrived.counts.begin());
            counts.store(arrived.counts);
          }};
}

Work combine(In rows, In ids, In assist, In received, In weights, MaybeIn tensor_counts, Null, Null,
             Null, Null, MaybeIn /*expanded_weights*/, Null, const char* group_name, int64_t ranks,
             int64_t rank, int64_t experts, const char* tensor_group_name, int64_t tensor_ranks,
             int64_t tensor_rank, int64_t shard_type, int64_t shared_experts, int64_t shared_ranks,
             int64_t global_batch, int64_t out_type, int64_t quant_mode,
             int64_t /*group_list_type*/, const char* algorithm, Out out) {
  const Exchange exchange{group_name,        ranks,        rank,         experts,
                          tensor_group_name, tensor_ranks, tensor_rank,  shard_type,
                          shared_experts,    shared_ranks, global_batch, algorithm};
  const auto group = exchange.check(ids, rows, assist, received, tensor_counts);
  MODELLED(out_type == 0 && quant_mode == 0);
  REQUIRE_TILING(is_half(rows.type) && weights.is(kF32, ids.shape));
  REQUIRE_TILING(out.is(rows.type, {ids[0], rows[1]}) && out.contiguous());
  const std::string purpose = text("combine of %ld tokens each, %s rows of %ld",
                                   exchange.most_tokens(ids), name_of(rows.type), rows[1]);
  return {group, [=] {
            const int64_t total = received.ints()[0];
            const ExpertRows results{.rows = rows.slice(0, 0, total).floats(),
                                     .sources = assist.slice(0, 0, total).ints(),
                                     .choices = assist.slice(0, total, total).ints(),
                                     .counts = {}};
            const int64_t returned = combine_rows(*group, purpose, results, weights.floats(), out);
            RELY_ON(returned == ids.count());
          }};
}

}  // namespace

CANN_OPERATOR(aclnnMoeDistributeDispatchV2, dispatch);
CANN_OPERATOR(aclnnMoeDistributeCombineV2, combine);

}  // namespace stand_in
