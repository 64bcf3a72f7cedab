// Many cores and several NUMA nodes, made up.

#include <map>
#include <mutex>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/packing.h"
#include "base/host.h"
#include "base/text.h"
#include "diagnostics/shapes.h"
#include "support/files.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

using test::TinyModel;

// No machine has these CPUs, so pinning fails and leaves the threads where they are.
NumaNodes made_up_nodes(int count) {
  NumaNodes nodes;
  for (int node = 0; node < count; ++node) nodes.push_back({8000 + node});
  return nodes;
}

const cpu::Kernels& best_kernels() { return *cpu::isa_named(cpu::find_device().isa).kernels; }

TEST(Topology, CountsHyperthreadsAsOneCore) {
  const test::ScratchFolder root;
  root.write("sys/devices/system/cpu/online", "0-5\n");
  for (int cpu = 0; cpu < 6; ++cpu) {
    root.write(concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
               concat(cpu % 3, ',', cpu % 3 + 3, '\n'));
  }
  EXPECT_EQ(host_cores(root.path()), 3);
  for (unsigned cpu = 0; cpu < std::thread::hardware_concurrency(); ++cpu)
    root.write(concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"), "0\n");
  EXPECT_EQ(usable_cpus(root.path()), 1);
}

TEST(Topology, EachNodeRunsItsOwnTasksAndIdleOnesHelp) {
  ThreadPool pool(7, made_up_nodes(3));
  ASSERT_EQ(pool.nodes(), 3);
  for (int job = 0; job < 50; ++job) {
    std::vector<int> nodes(6, -1);
    pool.run_on_own_nodes(6, [&](int task, int thread) { nodes[task] = pool.node_of(thread); });
    ASSERT_THAT(nodes, testing::ElementsAre(0, 0, 1, 1, 2, 2));
  }
  // Node 0 has three threads and all of these tasks, which end only if more than that meet.
  std::atomic<int> inside = 0;
  pool.run(15, [&](int task, int) {
    if (task >= 5) return;
    for (++inside; inside < 5;) std::this_thread::yield();
  });
  EXPECT_EQ(ThreadPool(3, made_up_nodes(2)).nodes(), 1);
}

// The thread that reads a row is the one that first touches its panel.
class WatchedRows : public RowSource {
 public:
  void read(int64_t first_row, int count, void* values, float* /*scales*/) const override {
    std::fill_n(static_cast<uint16_t*>(values), count * kCols, 0);
    const std::lock_guard lock(mutex_);
    readers[first_row] = std::this_thread::get_id();
  }

  static constexpr int kCols = 32;
  mutable std::map<int64_t, std::thread::id> readers;

 private:
  mutable std::mutex mutex_;
};

TEST(Topology, ANodesThreadsPackItsPanelsIntoMemoryOfTheirOwn) {
  cpu::Context context(best_kernels(), 4, {}, made_up_nodes(2));
  const auto source = std::make_shared<WatchedRows>();
  Weight weight;
  weight.rows = 10 * context.kernels.panel_width;
  weight.cols = WatchedRows::kCols;
  weight.source = source;
  const std::vector<cpu::PackedMatrix> matrices = cpu::pack(context, std::array{weight, weight});

  std::array<std::set<std::thread::id>, 2> threads;
  for (const auto& [row, thread] : source->readers)
    threads.at(2 * row / weight.rows).insert(thread);
  for (const std::thread::id thread : threads[0]) EXPECT_FALSE(threads[1].contains(thread));
  for (const int first : {0, 5})
    EXPECT_EQ(matrices[1].data[first], matrices[0].data[first] + 5 * matrices[0].panel_bytes);
}

TEST(BigMachine, GivesTheSameBitsAsOneThread) {
  const auto run = [](int threads, int nodes) {
    Plan plan = TinyModel::plan("w8a8");
    plan.threads = threads;
    TinyModel model(plan, cpu::make_backend(plan, best_kernels(), nullptr, made_up_nodes(nodes)));
    Request request = test::sampled_request(test::random_tokens(300), 4);
    request.params.logprobs = 3;
    const Sequence& sequence = model.generate(request);
    model.finish();
    std::vector<float> record = model.logits(test::random_tokens(270));
    for (const TokenLogprob& entry : sequence.output_logprobs.entries)
      record.push_back(entry.logprob);
    return record;
  };
  const std::vector<float> alone = run(1, 1);
  for (const auto& [threads, nodes] : {std::pair(4, 2), {7, 3}, {24, 1}, {16, 4}})
    EXPECT_TRUE(test::same_bits(run(threads, nodes), alone)) << threads << " on " << nodes;
}

// Counts the kernel calls that could run side by side.
std::atomic<int> calls = 0;

TEST(BigMachine, OneStreamOfThe35bHasWorkFor64Cores) {
  cpu::Kernels counting = best_kernels();
  counting.gemm = [](const cpu::Gemm&) { ++calls; };
  counting.sum_splits = [](const cpu::Gemm&, int, int) { ++calls; };
  counting.merge_splits = [](const cpu::Gemm&) {};
  counting.attend_segments = [](const cpu::AttentionTile&, int, int) { ++calls; };
  counting.merge_segments = [](const cpu::AttentionTile&) {};
  counting.delta_recur = [](const cpu::DeltaRun&, int) { ++calls; };

  const Checkpoint checkpoint = shaped_checkpoint("qwen3.5-35b-a3b", 4);
  const ModelSpec& spec = checkpoint.spec;
  const std::vector<LayerWeights>& layers = checkpoint.weights.layers;
  EngineOptions options;
  options.threads = 64;
  const Limits limits = {4096, 1, 1, 1, /*kv_pages=*/64, /*state_slots=*/1};
  const auto backend =
      cpu::make_backend(plan_without_model(cpu::find_device(), options, limits), counting);
  const auto attention =
      backend.ops->load_attention(spec.attention, layers[3].attention, *backend.cache);
  const auto delta = backend.ops->load_gated_delta(spec.delta, layers[0].delta, *backend.cache);
  const auto router = backend.ops->load_router(spec.moe, layers[0].moe);
  const auto routing = backend.ops->make_routing(spec.moe);
  const auto in = backend.ops->make_buffer(BufferKind::kProjection, spec.widest_projection());
  const auto out = backend.ops->make_buffer(BufferKind::kProjection, spec.widest_projection());
  in->write(spec.widest_projection(), std::vector<float>(spec.widest_projection()));

  const std::vector<int32_t> pages(64);
  const std::array<StateWrite, 1> writes = {{{4095, 0}}};
  Step step;
  step.add_sequence(std::array{0}, 4095, pages, 0, writes);
  step.sequences[0].has_initial_state = false;
  const auto calls_of = [&](sluice::Ops::Forward op) {
    calls = 0;
    backend.ops->run(step, nullptr, op);
    return calls.load();
  };
  EXPECT_GE(calls_of([&](const ForwardBatch& batch) {
              backend.ops->attention(batch, *attention, *in, false, *out);
            }),
            64);
  EXPECT_GE(calls_of([&](const ForwardBatch& batch) {
              backend.ops->gated_delta(batch, *delta, *in, *out);
            }),
            64);
  EXPECT_GE(calls_of([&](const ForwardBatch& batch) {
              backend.ops->route(batch, *router, *in, *routing);
            }),
            64);
  for (const Weight& matrix : {layers[0].delta.z, layers[0].delta.out, layers[3].attention.out}) {
    const auto linear = backend.ops->load_linear(std::array{matrix});
    EXPECT_GE(calls_of([&](const ForwardBatch& batch) {
                backend.ops->linear(batch, *linear, *in, 1, *out);
              }),
              64);
  }
}

}  // namespace
}  // namespace sluice
