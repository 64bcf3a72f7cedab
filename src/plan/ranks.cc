#include "plan/ranks.h"

#include "base/text.h"
#include "sluice/error.h"
#include "spec/partition.h"

namespace sluice {
namespace {

void check_count(const Device& device, const char* option, int ranks) {
  const int limit = device.profile.exchange.max_ranks;
  if (ranks < 1 || ranks > limit) {
    throw PlanError(concat(option, " is ", ranks, "; on ", device.profile.label,
                           " it must be from 1 to ", limit));
  }
  if (device.sharing_ranks == 0 && ranks > device.visible) {
    throw PlanError(concat(option, " is ", ranks, ", but each rank needs a device and ",
                           device.profile.name, " sees ", device.visible, "; see ",
                           device.profile.visibility_hint, ", or use mpirun for more hosts"));
  }
}

}  // namespace

void check_ranks(const Device& device, int ranks) { check_count(device, "ep_size", ranks); }

RankLayout requested_ranks(const Device& device, const EngineOptions& options) {
  const int tp_size = options.tp_size.value_or(1);
  const int ranks = options.ep_size.value_or(tp_size);
  check_count(device, "tp_size", tp_size);
  check_ranks(device, ranks);
  if (ranks % tp_size != 0) {
    throw PlanError(concat("tp_size is ", tp_size, ", and must divide the number of ranks, ", ranks,
                           "; without ep_size, it is that number"));
  }
  const char* unset = options.tp_size ? "as many as tp_size" : "one rank unless asked";
  return {ranks, tp_size, options.ep_size ? "as requested" : unset,
          options.tp_size ? "as requested" : "each rank has its own sequences unless asked"};
}

RankLayout plan_ranks(const ModelSpec& spec, const Device& device, const EngineOptions& options) {
  const int nodes = device.numa_nodes;
  // `threads` and a placement are meant for a number of ranks that the user has in mind.
  const bool is_open =
      !options.ep_size && !options.tp_size && !options.threads && !options.expert_placement;
  if (is_open && nodes > 1 &&
      nodes <= std::min(max_tp_size(spec), device.profile.exchange.max_ranks)) {
    return {nodes, nodes, concat("one rank for each of the host's ", nodes, " NUMA nodes"),
            "all ranks share each sequence, so that it has the memory bandwidth of every node"};
  }

  RankLayout layout = requested_ranks(device, options);
  if (layout.tp_size > max_tp_size(spec)) {
    throw PlanError(concat("tp_size is ", layout.tp_size, ", but the model has a matrix of only ",
                           max_tp_size(spec), " outputs"));
  }
  if (spec.count(FeedForward::kMoe) == 0 && layout.ranks > layout.tp_size) {
    throw PlanError(concat("the model has no routed experts to spread over ", layout.ranks,
                           " ranks; leave ep_size unset, and let them share each sequence with "
                           "--tp-size ",
                           layout.ranks));
  }
  if (layout.tp_size > 1 && spec.attention.qk_norm == QkNorm::kWholeProjection)
    layout.tp_reason += "; the model normalises all heads together, so each rank has them all";
  return layout;
}

}  // namespace sluice
