#include "backend/ascend/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <map>

#include "backend/ascend/row_ops.h"

namespace sluice::ascend {
namespace {

using Requests = std::span<const SamplingMetadata>;

// Bounds the scratch memory, which is some 40 bytes a logit.
constexpr size_t kDrawnRows = 16;

// A logit x becomes max(x, 0) / penalty + min(x, 0) * penalty + shift.
struct Adjustment {
  float penalty = 1;
  float shift = 0;
};

std::map<Token, Adjustment> adjustments(const SamplingMetadata& request) {
  std::map<Token, Adjustment> changed;
  if (request.has_penalties()) {
    if (request.repetition_penalty != 1) {
      for (const Token token : request.history) changed[token].penalty = request.repetition_penalty;
    }
    std::map<Token, float> counts;
    for (const Token token : request.history.subspan(request.prompt_length)) ++counts[token];
    for (const auto& [token, count] : counts)
      changed[token].shift = -(request.presence_penalty + request.frequency_penalty * count);
  }
  for (const TokenBias& bias : request.biases) changed[bias.token].shift += bias.bias;
  return changed;
}

void apply_penalties_and_biases(Context& context, const Tensor& logits, Requests requests) {
  std::vector<int32_t> places;
  std::vector<float> if_positive, if_negative, shifts;
  for (size_t row = 0; row < requests.size(); ++row) {
    for (const auto& [token, change] : adjustments(requests[row])) {
      places.push_back(static_cast<int32_t>(row * logits.dims[1]) + token);
      if_positive.push_back(1 / change.penalty);
      if_negative.push_back(change.penalty);
      shifts.push_back(change.shift);
    }
  }
  if (places.empty()) return;
  const Tensor where = context.table(places);
  const Tensor values = select_rows(context, logits.flat(), where);
  const Tensor negative = context.scratch_like(values);
  context.launch(aclnn::kClamp, values, {-FLT_MAX}, {0}, negative);
  context.launch(aclnn::kClamp, values, {0}, {FLT_MAX}, values);
  multiply(context, values, context.table(if_positive));
  multiply(context, negative, context.table(if_negative));
  accumulate(context, negative, 1, values);
  accumulate(context, context.table(shifts), 1, values);
  context.launch(aclnn::kScatterRows, logits.flat(), where.split(0, where.size()), values);
}

void apply_mask(Context& context, const Tensor& row, std::span<const uint32_t> allowed) {
  const Context::Scope scope(context);
  std::vector<int8_t> forbidden(row.size());
  for (size_t token = 0; token < forbidden.size(); ++token)
    forbidden[token] = static_cast<int8_t>(~allowed[token / 32] >> token % 32 & 1);
  const Tensor flags = context.table(Type::kInt8, row.dims, forbidden.data());
  accumulate(context, converted(context, flags, Type::kF32), kForbidden, row);
}

// Draws from some rows of logits.
class RandomSampler {
 public:
  RandomSampler(Context& context, Requests requests) : context_(context), requests_(requests) {}

  void draw(const Tensor& logits, const Tensor& tokens) const {
    const Tensor weights = weigh(logits);
    if (std::ranges::any_of(requests_, cuts_by_rank)) keep_best(logits, weights);
    // A weight equal to min_p is kept.
    const Tensor alive = greater(weights, column([](const SamplingMetadata& request) {
                                   return request.min_p * (1 - FLT_EPSILON);
                                 }));
    multiply(context_, weights, alive);

    // The first living token past the draw. A parallel sum may step at a dead token, or end short
    // of the draw; neither can choose a dead one.
    const Tensor sums = running_sums(weights);
    const Tensor score = greater(
        sums, share_of_total(sums, [](const SamplingMetadata& request) { return request.draw; }));
    multiply(context_, score, alive);
    accumulate(context_, alive, 1, score);
    context_.launch(aclnn::kArgMax, score, 1, false, tokens);
  }

 private:
  using Field = FunctionRef<float(const SamplingMetadata&)>;

  static bool cuts_by_rank(const SamplingMetadata& request) {
    return request.temperature > 0 && (request.top_k > 0 || request.top_p < 1);
  }

  Tensor column(Field field) const {
    std::vector<float> values;
    values.reserve(requests_.size());
    for (const SamplingMetadata& request : requests_) values.push_back(field(request));
    return context_.table(values).split(0, std::ssize(values));
  }

  // 1 or 0.
  Tensor greater(const Tensor& a, const Tensor& b) const {
    Tensor out = context_.scratch(Type::kF32, {a.dims[0], std::max(a.dims[1], b.dims[1])});
    context_.launch(aclnn::kGreater, a, b, out);
    return out;
  }

  Tensor running_sums(const Tensor& x) const {
    Tensor sums = context_.scratch_like(x);
    context_.launch(aclnn::kCumsum, x, 1, Type::kF32, sums);
    return sums;
  }

  Tensor share_of_total(const Tensor& sums, Field share) const {
    Tensor amounts = column(share);
    multiply(context_, amounts, sums.cols(sums.dims[1] - 1, 1));
    return amounts;
  }

  // exp((logit - best) / temperature).
  Tensor weigh(const Tensor& logits) const {
    const Tensor best = context_.scratch(Type::kF32, {logits.dims[0], 1});
    Tensor weights = context_.scratch_like(logits);
    context_.launch(aclnn::kMax, logits, {1}, true, best);
    context_.launch(aclnn::kAdd, logits, best, {-1}, weights);
    multiply(context_, weights, column([](const SamplingMetadata& request) {
               return 1 / std::max(request.temperature, FLT_MIN);
             }));
    context_.launch(aclnn::kExp, weights, weights);
    return weights;
  }

  // Zeroes the weights that top-k and top-p leave out.
  void keep_best(const Tensor& logits, const Tensor& weights) const {
    const Tensor sorted = context_.scratch_like(logits);
    const Tensor order = context_.scratch(Type::kInt64, logits.dims);
    context_.launch(aclnn::kSort, logits, true, 1, true, sorted, order);
    const Tensor ranked = weigh(sorted);

    // No token past the largest top-k can stay.
    int64_t width = 1;
    const int64_t vocabulary = logits.dims[1];
    const auto kept = [&](const SamplingMetadata& request) {
      return request.top_k > 0 ? std::min<int64_t>(request.top_k, vocabulary) : vocabulary;
    };
    for (const SamplingMetadata& request : requests_) {
      if (request.temperature > 0) width = std::max(width, kept(request));
    }
    std::vector<float> ranks(width);
    for (size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank] = static_cast<float>(rank);
    const Tensor best = greater(
        column([&](const SamplingMetadata& request) { return static_cast<float>(kept(request)); }),
        context_.table(ranks).split(0, 1));
    multiply(context_, best, ranked.cols(0, width));

    const Tensor before = running_sums(best);
    const Tensor enough = share_of_total(before, [](const SamplingMetadata& request) {
      return request.top_p < 1 ? request.top_p : 2;
    });
    accumulate(context_, best, -1, before);
    multiply(context_, best, greater(enough, before));
    context_.clear(sorted);
    context_.launch(aclnn::kScatter, sorted, 1, order.cols(0, width), best, 0, weights);
  }

  Context& context_;
  Requests requests_;
};

bool draws(const SamplingMetadata& request) { return request.temperature > 0; }

// Empty if the launches depend on more than the requests' settings.
GraphCache::Key graph_key(const Tensor& logits, Requests requests) {
  GraphCache::Key key = {static_cast<int64_t>(logits.address())};
  for (const SamplingMetadata& request : requests) {
    if (request.has_penalties() || !request.biases.empty() || !request.allowed.empty()) return {};
    key.insert(key.end(), {draws(request), request.top_k, request.top_p < 1});
  }
  return key;
}

void find_answers(Context& context, const Tensor& logits, Requests requests,
                  const Tensor& answers) {
  const int64_t rows = logits.dims[0];
  Tensor sums = answers.rows(2 * rows, rows);
  sums.type = Type::kF32;
  context.launch(aclnn::kSum, logits, {1}, false, Type::kF32, sums);

  apply_penalties_and_biases(context, logits, requests);
  for (int row = 0; row < rows; ++row) {
    if (!requests[row].allowed.empty())
      apply_mask(context, logits.rows(row, 1), requests[row].allowed);
  }
  context.launch(aclnn::kArgMax, logits, 1, false, answers.rows(0, rows));
  for (size_t first = 0; first < requests.size(); first += kDrawnRows) {
    const Requests some = requests.subspan(first, std::min(kDrawnRows, requests.size() - first));
    if (std::ranges::none_of(some, draws)) continue;
    const Context::Scope piece(context);
    RandomSampler(context, some)
        .draw(logits.rows(first, std::ssize(some)), answers.rows(rows + first, std::ssize(some)));
  }
}

}  // namespace

void sample_rows(Context& context, GraphCache& graphs, const Tensor& logits, Requests requests,
                 std::span<Token> tokens) {
  const Context::Scope scope(context);
  const int64_t rows = logits.dims[0];
  // Each row's best token, drawn token, and the bits of its sum.
  const Tensor answers = context.scratch(Type::kInt32, {3 * rows});
  GraphCache::Key key = graph_key(logits, requests);
  // The tables follow those of the step.
  if (!key.empty())
    key.push_back(static_cast<int64_t>(context.table(Type::kInt32, {0}, nullptr).address()));
  graphs.run(key, [&] { find_answers(context, logits, requests, answers); });

  std::vector<int32_t> answered(answers.size());
  context.download(answers, answered.data());
  for (int row = 0; row < rows; ++row) {
    const bool finite = std::isfinite(std::bit_cast<float>(answered[2 * rows + row]));
    tokens[row] = finite ? answered[draws(requests[row]) ? rows + row : row] : kNoToken;
  }
}

}  // namespace sluice::ascend
