#include "plan/advice.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/text.h"
#include "plan/ranks.h"
#include "spec/partition.h"

namespace sluice {
namespace {

// Options, and the flags by which they differ from the user's.
struct Change {
  template <typename Field, typename Value>
  Change with(const char* flag, Field EngineOptions::*field, const Value& value) const {
    Change next = *this;
    next.options.*field = value;
    next.flags.push_back(concat(flag, ' ', value));
    return next;
  }

  EngineOptions options;
  std::vector<std::string> flags = {};
  std::vector<std::string> dropped = {};
};

using Changes = std::vector<Change>;  // of one kind, the mildest first

Changes halvings(const Change& from, const char* flag, std::optional<int> EngineOptions::*field,
                 int value, int least) {
  Changes changes;
  while ((value /= 2) >= least) changes.push_back(from.with(flag, field, value));
  return changes;
}

Changes smaller_caches(const Change& from) {
  Changes changes;
  const int64_t asked = parse_bytes(from.options.cache_memory.value_or("0")).value_or(0);
  for (int64_t mib = asked >> 21; mib > 0; mib /= 2) {
    const std::string size = mib % 1024 == 0 ? concat(mib / 1024, "GiB") : concat(mib, "MiB");
    changes.push_back(from.with("--cache-memory", &EngineOptions::cache_memory, size));
  }
  return changes;
}

// Leaves to the plan every size that the user has set.
Change without_sizes(Change change) {
  const auto drop = [&](const char* flag, auto& option) {
    if (option) change.dropped.emplace_back(flag);
    option.reset();
  };
  EngineOptions& options = change.options;
  drop("--cache-memory", options.cache_memory);
  drop("--gpu-memory-utilization", options.gpu_memory_utilization);
  drop("--max-model-len", options.max_model_len);
  drop("--max-num-seqs", options.max_num_seqs);
  drop("--max-num-batched-tokens", options.max_num_batched_tokens);
  drop("--max-image-pixels", options.max_image_pixels);
  if (options.num_speculative_tokens > 0)
    drop("--num-speculative-tokens", options.num_speculative_tokens);
  return change;
}

class Adviser {
 public:
  Adviser(const Checkpoint& checkpoint, const Device& device,
          FunctionRef<Fit(const EngineOptions&)> try_plan)
      : checkpoint_(checkpoint), device_(device), try_plan_(try_plan) {}

  void try_each_alone(const Change& from) {
    const EngineOptions& options = from.options;
    keep_first(smaller_caches(from));
    keep_first(halvings(from, "--max-model-len", &EngineOptions::max_model_len,
                        options.max_model_len.value_or(0), 256));
    keep_first(halvings(from, "--max-num-seqs", &EngineOptions::max_num_seqs,
                        options.max_num_seqs.value_or(0), 1));
    keep_first(halvings(
        from, "--max-num-batched-tokens", &EngineOptions::max_num_batched_tokens,
        options.max_num_batched_tokens.value_or(device_.profile.default_batched_tokens), 128));
    if (const Change plain = without_sizes(from); found_.empty() && !plain.dropped.empty())
      keep_first({plain});
    keep_first(quantizations(from));
    try_ranks(from);
  }

  void try_together(const Change& from) {
    const Changes smaller = quantizations(without_sizes(from));
    keep_first(smaller);
    if (found_.empty()) try_ranks(without_sizes(from));
    if (found_.empty() && !smaller.empty()) try_ranks(smaller.back());
  }

  const std::vector<std::string>& found() const { return found_; }

 private:
  Changes quantizations(const Change& from) const {
    Changes changes;
    if (from.options.quantize == "none")
      changes.push_back(from.with("--quantize", &EngineOptions::quantize, "w8a8"));
    if (from.options.quantize != "w4a8" && device_.profile.takes(DType::kW4a8))
      changes.push_back(from.with("--quantize", &EngineOptions::quantize, "w4a8"));
    return changes;
  }

  void try_ranks(const Change& from) {
    if (device_.sharing_ranks > 0) return;  // the launcher has chosen
    const ModelSpec& spec = checkpoint_.spec;
    const RankLayout layout = plan_ranks(spec, device_, from.options);
    const auto sharing = [&](int ranks) {
      const Change shared = from.with("--tp-size", &EngineOptions::tp_size, ranks);
      return from.options.ep_size ? shared.with("--ep-size", &EngineOptions::ep_size, ranks)
                                  : shared;
    };
    if (device_.profile.uses_host_memory) {
      if (layout.ranks > 1) keep_first({sharing(layout.ranks), sharing(1)});
      return;
    }
    const int most = std::min(device_.profile.exchange.max_ranks, device_.visible);
    Changes shared;
    for (int ranks = std::max(2, layout.tp_size + 1); ranks <= std::min(most, max_tp_size(spec));
         ++ranks)
      shared.push_back(sharing(ranks));
    keep_first(shared);
    Changes spread;
    for (int ranks = layout.ranks + layout.tp_size; ranks <= std::min(most, spec.moe.experts);
         ranks += layout.tp_size)
      spread.push_back(from.with("--ep-size", &EngineOptions::ep_size, ranks));
    keep_first(spread);
  }

  // A plan takes a while, and whatever lacks memory rules out all that is milder. So this gallops,
  // and then goes on one by one from the last that was found lacking.
  void keep_first(const Changes& changes) {
    size_t first = 0;
    for (size_t stride = 1; first < changes.size();) {
      const size_t probe = std::min(first + stride, changes.size()) - 1;
      const Fit fit = try_plan_(changes[probe].options);
      if (fit == Fit::kLacksMemory || (fit == Fit::kRefused && probe == first)) {
        first = probe + 1;
        stride *= 2;
      } else if (probe > first) {
        stride = 1;
      } else {
        const Change& change = changes[probe];
        std::vector<std::string> clauses;
        if (!change.flags.empty()) clauses.push_back("with " + join(change.flags, " "));
        if (!change.dropped.empty()) clauses.push_back("without " + join(change.dropped, " "));
        return found_.push_back(join(clauses, " and "));
      }
    }
  }

  const Checkpoint& checkpoint_;
  const Device& device_;
  FunctionRef<Fit(const EngineOptions&)> try_plan_;
  std::vector<std::string> found_;
};

}  // namespace

std::string advise(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options,
                   FunctionRef<Fit(const EngineOptions&)> try_plan) {
  Adviser adviser(checkpoint, device, try_plan);
  adviser.try_each_alone({options});
  if (adviser.found().empty()) adviser.try_together({options});
  return adviser.found().empty() ? "" : "It would fit " + join(adviser.found(), "; or ");
}

}  // namespace sluice
