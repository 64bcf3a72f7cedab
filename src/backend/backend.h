#pragma once

#include <functional>
#include <memory>

#include "backend/collectives.h"
#include "backend/op_times.h"
#include "backend/ops.h"
#include "backend/stream_ops.h"
#include "base/thread_pool.h"
#include "moe/exchange_log.h"
#include "spec/dispatch.h"

namespace sluice {

struct MoeInputs {
  const Buffer& rows;
  const Routing& routing;
  // A projection, if that expert was not loaded. The CPU takes any device's, and reads it last.
  const Buffer* shared_results = nullptr;
};

// With experts on disk: how often a layer's step needed an expert, and how often it was read.
struct ExpertCacheStats {
  int64_t uses = 0;
  int64_t reads = 0;
};

// The routed and shared experts, and the exchange that takes tokens to them.
class ExpertBackend {
 public:
  virtual ~ExpertBackend() = default;

  // Reads only the experts that this rank holds. The shared one may be left out of `weights`, and
  // then each call must be given its results.
  virtual Owned<Experts> load(const MoeSpec& spec, const MoeWeights& weights,
                              const Placement& placement) = 0;
  // The branch is the weighted sum of each token's experts. The input is rounded to BF16; each
  // expert's row is rounded to BF16; rows are weighted and summed in FP32 in the routing's order.
  // Every rank calls it, even with no rows.
  virtual void dispatch_ffn_combine(const ForwardBatch& batch, const Experts& experts,
                                    const MoeInputs& inputs, const ResidualAdd& add) = 0;
  // Throws DeviceError if work that has finished on the device waited for a rank in vain.
  virtual void check_ranks() const {}
  // Gives up access to the other ranks' memory. All ranks call it together, after their last step.
  virtual void disconnect() {}
  // After a rank is lost: forgets the exchange that was under way. Unless the device
  // `outlives_peers`, the other ranks' processes have ended, and only destruction may follow.
  virtual void abandon_exchange() {}
  virtual ExpertCacheStats cache_stats() const { return {}; }
};

// Takes from a step's logits what the step asks for.
class Sampler {
 public:
  virtual ~Sampler() = default;

  // While loading.
  virtual void reserve(int vocab_size, int max_outputs) = 0;
  // It may overwrite the logits, and may only queue the work. Where the profile `runs_ahead`, one
  // more step may be submitted before this one is collected, unless this one returns logits.
  virtual void submit(Buffer& logits, const Step& step) = 0;
  // Waits for the oldest step. The samples last until the next call of either method.
  virtual Samples collect() = 0;
};

// The best rates that a device reaches on loops that do nothing else. A multiply-add is two ops.
struct DeviceRates {
  double bytes_per_second = 0;
  double int8_ops_per_second = 0;
  double float_ops_per_second = 0;
};

// The parts of one rank's device. One thread calls them at a time.
struct Backend {
  const Backend& of_experts() const { return host ? *host : *this; }

  std::shared_ptr<void> context;  // what the parts share, so it outlives them
  std::unique_ptr<CacheStore> cache;
  std::unique_ptr<Ops> ops;
  std::unique_ptr<Sampler> sampler;
  std::unique_ptr<ExpertBackend> experts;
  std::unique_ptr<Collectives> collectives = {};  // null unless `tp_size` is above 1
  std::unique_ptr<StreamOps> streams = {};        // null if the device lacks those ops
  std::unique_ptr<Backend> host = {};  // the CPU, if it runs the routers and routed experts

  // For benchmarks. The rates take a second or two, and the others are null if work is queued.
  std::function<DeviceRates()> measure_rates = {};
  const ByOp<double>* op_seconds = nullptr;
  ExchangeLog* exchange_log = nullptr;
  ThreadPool* pool = nullptr;
};

}  // namespace sluice
