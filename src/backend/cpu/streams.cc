#include "backend/cpu/streams.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/linear.h"
#include "backend/cpu/ple.h"

namespace sluice::cpu {
namespace {

// A hyper-connection takes this many rows from its norm to its mix while they are in the cache.
constexpr int kMixedRows = kMaxGemmRows;

// For each row: the normed streams, their gates, and the two sides of the low-rank activation.
size_t mix_floats(const HyperConnectionSpec& spec) {
  return 2 * (spec.width() + spec.rank) + spec.streams;
}

std::vector<Weight> down_parts(const InputWeights& weights) {
  return weights.inject.present() ? std::vector{weights.down, weights.inject}
                                  : std::vector{weights.down};
}

class CpuHyperConnection : public HyperConnection {
 public:
  CpuHyperConnection(Context& context, const HyperConnectionSpec& spec, const InputWeights& weights)
      : context_(context),
        spec_(spec),
        norm_(weights.norm.read_floats()),
        ones_(spec.rank, 1),
        down_(context, down_parts(weights)),
        up_(context, {&weights.up, 1}) {}

  void mix(Range rows, const CpuBuffer& streams, const CpuBuffer& injection, const CpuBuffer& mixed,
           float* workspace) const {
    const Kernels& kernels = context_.kernels;
    const int size = spec_.hidden_size;
    const size_t width = spec_.width();
    const float share = 1 / static_cast<float>(spec_.streams);
    float* const normed = workspace;
    float* const gates = normed + rows.size * width;
    float* const activated = gates + rows.size * width;
    float* const low = activated + rows.size * spec_.rank;

    context_.for_each_row(rows.size, [&](int row, int) {
      for (size_t at = 0; at < width; at += size) {
        kernels.rms_norm(streams.row(rows.first + row) + at, &norm_[at], size, spec_.norm_eps,
                         normed + row * width + at);
      }
    });
    down_.apply(normed, rows.size, Epilogue::kStore, share, low);
    for (int row = 0; row < rows.size; ++row) {
      const float* values = low + row * down_.outputs();
      kernels.swiglu(values, ones_.data(), spec_.rank, activated + row * spec_.rank);
      std::transform(values + spec_.rank, values + down_.outputs(), injection.row(rows.first + row),
                     [](float x) { return 2 / (1 + std::exp(-x)); });
    }
    up_.apply(activated, rows.size, Epilogue::kStore, 1, gates);
    context_.for_each_row(rows.size, [&](int row, int) {
      float* out = mixed.row(rows.first + row);
      for (size_t at = 0; at < width; at += size)
        kernels.sigmoid_gate(gates + row * width + at, normed + row * width + at, size, at > 0,
                             out);
      for (int i = 0; i < size; ++i) out[i] *= share;
    });
  }

 private:
  Context& context_;
  HyperConnectionSpec spec_;
  std::vector<float> norm_;
  std::vector<float> ones_;
  CpuLinear down_;  // and any `inject`
  CpuLinear up_;
};

class CpuStreamOps : public StreamOps {
 public:
  explicit CpuStreamOps(Context& context) : context_(context) {}

  Owned<HyperConnection> load_hyper_connection(const HyperConnectionSpec& spec,
                                               const InputWeights& weights) override {
    workspace_.reserve(stream_workspace_bytes(spec, context_.limits.max_batched_tokens));
    return std::make_unique<CpuHyperConnection>(context_, spec, weights);
  }

  Owned<Ple> load_ple(const HyperConnectionSpec& streams, const PleSpec& spec,
                      const PleWeights& weights, CacheStore& cache) override {
    return std::make_unique<CpuPle>(context_, streams, spec, weights, cache);
  }

  void expand(const ForwardBatch& batch, int count, Buffer& branch,
              const Streams& streams) override {
    const Stopwatch timing = context_.time(Op::kStreams);
    const int size = own(branch).cols;
    own(streams.values).cols = count * size;
    own(streams.injection).cols = count;
    context_.for_each_row(batch.rows, [&](int row, int) {
      for (int stream = 0; stream < count; ++stream)
        std::copy_n(own(branch).row(row), size, own(streams.values).row(row) + stream * size);
      std::fill_n(own(branch).row(row), size, 0);
    });
  }

  void combine(const ForwardBatch& batch, Buffer& branch, const Streams& streams) override {
    const Stopwatch timing = context_.time(Op::kStreams);
    const int size = own(branch).cols;
    const CpuBuffer& injection = own(streams.injection);
    context_.for_each_row(batch.rows, [&](int row, int) {
      for (int stream = 0; stream < injection.cols; ++stream) {
        context_.kernels.add_scaled(own(branch).row(row), injection.row(row)[stream], size,
                                    own(streams.values).row(row) + stream * size);
      }
      std::fill_n(own(branch).row(row), size, 0);
    });
  }

  void mix(const ForwardBatch& batch, const HyperConnection& layer, const Streams& streams,
           Buffer& mixed) override {
    const Stopwatch timing = context_.time(Op::kStreams);
    own(mixed).cols = own(streams.values).cols / own(streams.injection).cols;
    const int parts = ceil_div(batch.rows, kMixedRows);
    for (int part = 0; part < parts; ++part) {
      static_cast<const CpuHyperConnection&>(layer).mix(Range::part_of(batch.rows, parts, part),
                                                        own(streams.values), own(streams.injection),
                                                        own(mixed), workspace_.data<float>());
    }
  }

  void copy_input(const ForwardBatch& batch, const Buffer& mixed, int first_row,
                  Buffer& out) override {
    const Stopwatch timing = context_.time(Op::kStreams);
    CpuBuffer& to = own(out);
    to.cols = own(mixed).cols;
    const int rows = batch.rows_of(to.kind);
    context_.for_each_row(rows, [&](int row, int) {
      const float* values =
          own(mixed).row(rows < batch.rows ? batch.step.output_rows[row] : first_row + row);
      std::copy_n(values, to.cols, to.row(row));
      if (to.kind == BufferKind::kExpertInput)
        context_.kernels.round_to_bf16(values, to.cols, to.row(row));
    });
  }

  void project(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
               const Streams& streams) override {
    const Stopwatch timing = context_.time(Op::kLinear);
    const size_t size = own(linear).outputs();
    own(streams.values).cols = own(in).cols;
    const int count = own(streams.injection).cols = own(in).cols / own(linear).outputs();
    std::fill_n(own(streams.injection).row(0), batch.rows * count, 1);
    const int most = context_.limits.max_batched_tokens;
    for (int first = 0; first < batch.rows * count; first += most) {
      own(linear).apply(own(in).row(0) + first * size, std::min(most, batch.rows * count - first),
                        Epilogue::kStore, 1, own(streams.values).row(0) + first * size);
    }
  }

  void ple(const ForwardBatch& batch, Ple& layer, Buffer& projected,
           const Streams& streams) override {
    const Stopwatch timing = context_.time(Op::kStreams);
    static_cast<CpuPle&>(layer).apply(batch.step, own(projected), own(streams.values));
  }

 private:
  Context& context_;
  Block workspace_;
};

}  // namespace

std::unique_ptr<StreamOps> make_stream_ops(Context& context) {
  return std::make_unique<CpuStreamOps>(context);
}

size_t stream_workspace_bytes(const HyperConnectionSpec& spec, int max_rows) {
  return sizeof(float) * std::min(max_rows, kMixedRows) * mix_floats(spec);
}

}  // namespace sluice::cpu
