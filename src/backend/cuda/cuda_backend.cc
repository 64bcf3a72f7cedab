#include "backend/cuda/cuda_backend.h"

#include <optional>

#include "backend/cuda/all_gather.h"
#include "backend/cuda/exchange.h"
#include "backend/cuda/experts.h"
#include "backend/cuda/kernels/pieces.h"
#include "backend/cuda/kernels/probes.h"
#include "backend/cuda/mixers.h"
#include "backend/cuda/nccl_exchange.h"
#include "backend/cuda/rates.h"
#include "backend/cuda/router.h"
#include "backend/cuda/sampler.h"
#include "backend/cuda/steps.h"
#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice::cuda {
namespace {

struct CudaNorm : Norm {
  DeviceMemory weight;
  DeviceMemory bias;
  float eps = 0;
};

CudaBuffer& own(Buffer& buffer) { return static_cast<CudaBuffer&>(buffer); }
const CudaBuffer& own(const Buffer& buffer) { return static_cast<const CudaBuffer&>(buffer); }
const CudaLinear& own(const Linear& linear) { return static_cast<const CudaLinear&>(linear); }

struct CudaMetadata : Handle {
  StepView step;
};

const StepView& view_of(const ForwardBatch& batch) {
  return static_cast<const CudaMetadata*>(batch.metadata)->step;
}

NormView view_of(const Norm& norm) {
  const auto& layer = static_cast<const CudaNorm&>(norm);
  return {layer.weight.data<float>(), layer.bias.data<float>(), layer.eps};
}

// `branch` is added on the way, so it must be empty if only some rows are taken.
void apply_norm(const Gpu& gpu, const ForwardBatch& batch, const Branch& branch, const Norm& norm,
                const Buffer& residual, Buffer& out) {
  const int rows = batch.rows_of(own(out).kind());
  own(out).set_cols(own(residual).floats().cols);
  add_branch_and_norm(gpu, rows, rows < batch.rows ? view_of(batch).output_rows : nullptr, branch,
                      own(residual).floats(), view_of(norm), own(out).encoded());
}

void add_to_residual(const Gpu& gpu, const ForwardBatch& batch, const Branch& branch,
                     const ResidualAdd& add) {
  const bool fuses = add.norm != nullptr && batch.rows_of(own(*add.normed).kind()) == batch.rows;
  if (!fuses) add_branch(gpu, batch.rows, branch, own(add.residual).floats());
  if (add.norm != nullptr)
    apply_norm(gpu, batch, fuses ? branch : Branch(), *add.norm, add.residual, *add.normed);
}

struct PackingContext : Context {
  PackingContext(const Plan& plan, Transport* peers)
      : Context(plan, peers), packer(*this, plan.threads) {}

  Packer packer;
  GraphCache graphs{*this};
};

// A rank with no rows only serves the others' tokens, so most ops return at once there.
class CudaOps : public Ops {
 public:
  CudaOps(PackingContext& context, const Plan& plan)
      : context_(context),
        packer_(context.packer),
        graphs_(context.graphs),
        records_graphs_(plan.execution.graphs),
        tp_size_(plan.tp_size) {}

  Owned<Buffer> make_buffer(BufferKind kind, int max_cols) override {
    if (kind == BufferKind::kResidual)
      context_.reserve_scratch(branch_scratch_bytes(context_, max_cols));
    auto buffer = std::make_unique<CudaBuffer>(context_, kind, max_cols);
    // The widest projections are never gathered.
    if (tp_size_ > 1 && kind != BufferKind::kProjection)
      context_.reserve_scratch(AllGather::scratch_bytes(buffer->max_rows(), max_cols, tp_size_));
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<CudaRouting>(context_, spec);
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<CudaNorm>();
    norm->weight = context_.copy_of(padded_floats(weight, padded_cols(weight.cols)));
    if (weight.bias)
      norm->bias = context_.copy_of(padded_floats(*weight.bias, padded_cols(weight.cols)));
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    return std::make_unique<CudaLinear>(context_, packer_, parts);
  }

  Owned<Attention> load_attention(const AttentionSpec& spec, const AttentionWeights& weights,
                                  CacheStore& cache) override {
    return std::make_unique<CudaAttention>(context_, spec, weights, cache);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights,
                                     CacheStore& cache) override {
    return std::make_unique<CudaGatedDelta>(context_, spec, weights, cache);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<CudaRouter>(context_, packer_, spec, weights);
  }

  void run(const Step& step, const void* graph_key, Forward forward) override {
    CudaMetadata metadata;
    metadata.step = uploader_.upload(step);
    graphs_.run(records_graphs_ ? graph_key : nullptr, metadata.step, [&] {
      forward({step, step.rows(), &metadata});
    });
  }

  void embed(const ForwardBatch& batch, const Linear& table, Range tokens, float scale,
             Buffer& residual) override {
    own(residual).set_cols(own(table).inputs());
    if (batch.rows == 0) return;
    cuda::embed(gpu(), view_of(batch), own(table).first_part(), tokens, scale,
                own(residual).floats());
  }

  void norm(const ForwardBatch& batch, const Norm& norm, const Buffer& residual,
            Buffer& out) override {
    apply_norm(gpu(), batch, {}, norm, residual, out);
  }

  void gather_norm(const ForwardBatch& batch, const Norm& norm, const Buffer& from,
                   Buffer& to) override {
    own(to).set_cols(own(from).floats().cols);
    cuda::gather_norm(gpu(), view_of(batch), own(from).floats(), view_of(norm), own(to).floats());
  }

  void linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in, float scale,
              Buffer& out) override {
    if (batch.rows == 0) return;
    own(linear).apply(own(in).encoded(), batch.rows_of(own(in).kind()), scale, own(out));
  }

  void add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                  const ResidualAdd& add) override {
    Branch branch;
    if (batch.rows > 0) {
      branch = own(linear).apply_split(own(in).encoded(), batch.rows, add.scale,
                                       own(linear).splits_to_fill_device(batch.rows));
    }
    add_to_residual(gpu(), batch, branch, add);
  }

  void gelu(const ForwardBatch& batch, Gelu form, const Buffer& projected, Buffer& out) override {
    own(out).set_cols(own(projected).bf16().cols);
    cuda::gelu(gpu(), batch.rows, form == Gelu::kTanh, own(projected).bf16(), own(out).encoded());
  }

  void swiglu(const ForwardBatch& batch, Buffer& projected, Buffer& out) override {
    if (batch.rows == 0) return;
    own(out).set_cols(own(projected).bf16().cols / 2);
    cuda::swiglu(gpu(), batch.rows, own(projected).bf16(), own(out).encoded());
  }

  void attention(const ForwardBatch& batch, Attention& layer, Buffer& projected, bool only_outputs,
                 Buffer& out) override {
    if (batch.rows == 0) return;
    const bool only_stores = only_outputs && batch.step.outputs() == 0;
    static_cast<CudaAttention&>(layer).apply(view_of(batch), only_stores, own(projected), own(out));
  }

  void gated_delta(const ForwardBatch& batch, GatedDelta& layer, Buffer& projected,
                   Buffer& out) override {
    if (batch.rows == 0) return;
    static_cast<CudaGatedDelta&>(layer).apply(view_of(batch), own(projected), own(out));
  }

  void route(const ForwardBatch& batch, Router& router, const Buffer& in,
             Routing& routing) override {
    if (batch.rows == 0) return;
    static_cast<CudaRouter&>(router).route(own(in).encoded(), batch.rows,
                                           static_cast<CudaRouting&>(routing));
  }

 private:
  const Gpu& gpu() const { return context_.gpu(); }

  Context& context_;
  Packer& packer_;
  GraphCache& graphs_;
  bool records_graphs_;
  int tp_size_;
  StepUploader uploader_{context_};
};

class CudaExpertBackend : public ExpertBackend {
 public:
  CudaExpertBackend(Context& context, Packer& packer, Transport* transport, bool uses_nccl)
      : context_(context), packer_(packer), transport_(transport), uses_nccl_(uses_nccl) {}

  Owned<Experts> load(const MoeSpec& spec, const MoeWeights& weights,
                      const Placement& placement) override {
    if (transport_ != nullptr && !windows_ && !nccl_) join_ranks(spec, weights.router.cols);
    return std::make_unique<CudaExperts>(context_, packer_, spec, weights, placement,
                                         transport_ != nullptr ? transport_->rank() : 0);
  }

  void dispatch_ffn_combine(const ForwardBatch& batch, const Experts& experts,
                            const MoeInputs& inputs, const ResidualAdd& add) override {
    const auto& layer = static_cast<const CudaExperts&>(experts);
    const EncodedRows rows = own(inputs.rows).encoded();
    const Choices choices = static_cast<const CudaRouting&>(inputs.routing).choices();
    const int max_rows = batch.step.max_rank_rows;
    Branch branch;
    if (windows_) {
      branch = windows_->dispatch_ffn(layer, rows, batch.rows, max_rows, choices, add.scale);
    } else if (nccl_) {
      branch = nccl_->dispatch_ffn(layer, rows, batch.rows, max_rows, choices, add.scale);
    } else {
      branch = layer.dispatch_ffn(rows, batch.rows, choices, add.scale);
    }
    if (inputs.shared_results != nullptr)
      place_shared(batch.rows, own(*inputs.shared_results), branch);
    add_to_residual(context_.gpu(), batch, branch, add);
  }

  void check_ranks() const override {
    if (windows_) windows_->check_ranks();
  }

  void disconnect() override {
    if (windows_) windows_->disconnect(*transport_);
  }

  void abandon_exchange() override {
    if (windows_) windows_->forget_ranks();
  }

 private:
  // A token's results stand side by side, and the shared expert's is the last.
  void place_shared(int rows, const CudaBuffer& shared, const Branch& branch) const {
    const int stride = branch.expert_rows.stride();
    const int cols = branch.choices.active_experts * stride;
    place_pieces(context_.gpu(),
                 {1, {{shared.data(), 0, rows, cols - stride, branch.expert_rows.cols}}}, rows,
                 Rows<Bf16>{branch.expert_rows.data, cols});
  }

  void join_ranks(const MoeSpec& spec, int hidden_size) {
    // The host notices a dead rank sooner. This is for a GPU that hangs under a live process.
    constexpr std::chrono::minutes kTimeout(1);
    if (!uses_nccl_) {
      windows_.emplace(context_, transport_->rank(), transport_->size(), spec, hidden_size,
                       kTimeout);
      windows_->connect(*transport_);
    } else {
      nccl_.emplace(context_, *transport_, spec, hidden_size);
    }
  }

  Context& context_;
  Packer& packer_;
  Transport* transport_;  // null for one rank
  bool uses_nccl_;
  std::optional<WindowExchange> windows_;
  std::optional<NcclExchange> nccl_;
};

struct CudaCollectives : Collectives {
  CudaCollectives(PackingContext& context, Transport& transport, int tp_size)
      : gpu(context.gpu()), graphs(context.graphs), gatherer(context, transport, tp_size) {}
  CudaCollectives(const CudaCollectives&) = delete;
  CudaCollectives& operator=(const CudaCollectives&) = delete;
  ~CudaCollectives() override { graphs.clear(); }  // NCCL waits for those that hold its kernels

  int rank() const override { return gatherer.rank(); }

  void all_gather(const Gather& gather, const Buffer& part, Buffer& whole) override {
    gatherer.run(gather, own(part), own(whole));
  }

  void copy_rows(const Buffer& from, Range rows, Buffer& to) override {
    cuda::copy_rows(gpu, own(from), rows, own(to));
  }

  void add(const ForwardBatch& batch, const Buffer& branch, const ResidualAdd& add) override {
    add_to_residual(gpu, batch, {.shares = own(branch).floats(), .splits = 1}, add);
  }

  const Gpu& gpu;
  GraphCache& graphs;
  AllGather gatherer;
};

struct CudaCacheStore : CacheStore {
  explicit CudaCacheStore(const Context& shared) : context(shared) {}

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    const auto memory = std::make_shared<DeviceMemory>(context.zeroed(bytes));
    return {memory, memory->data<std::byte>()};
  }

  void copy_bytes(std::byte* to, const std::byte* from, size_t bytes,
                  Direction direction) override {
    if (direction != Direction::kOnDevice) return context.copy(to, from, bytes);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, context.gpu().stream),
          "copying within the cache");
  }

  const Context& context;
};

bool all_reach_each_other(int gpus) {
  for (int gpu = 0; gpu < gpus; ++gpu) {
    for (int peer = 0; peer < gpus; ++peer) {
      int reaches = 1;
      if (peer != gpu) check(cudaDeviceCanAccessPeer(&reaches, gpu, peer), "querying the GPUs");
      if (reaches == 0) return false;
    }
  }
  return true;
}

}  // namespace

Device find_device(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw DeviceError(concat("no usable NVIDIA GPU and driver: ", cudaGetErrorString(status)));
  }
  if (count == 1) index = 0;  // a launcher may show each rank only its own
  if (index >= count) {
    throw DeviceError(
        concat("GPU ", index, " is needed, and CUDA sees ", count, "; see CUDA_VISIBLE_DEVICES"));
  }
  check(cudaSetDevice(index), "choosing the GPU");
  cudaDeviceProp properties = {};
  check(cudaGetDeviceProperties(&properties, index), "querying the GPU");
  const std::string name = static_cast<const char*>(properties.name);
  if (properties.major < 8) {
    throw DeviceError(concat(name, " has compute capability ", properties.major, '.',
                             properties.minor, ", and 8.0 or later is needed"));
  }
  const bool hopper = runs_hopper_code();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "querying the GPU's memory");
  return {.profile = device_profile(),
          .isa = hopper ? "sm90" : "sm80",
          .reason = concat(name, hopper ? " has wgmma and bulk copies" : " runs the mma kernels"),
          .host_cpus = usable_cpus(),
          .available_bytes = static_cast<int64_t>(free_bytes),
          .total_bytes = static_cast<int64_t>(total_bytes),
          .index = index,
          .visible = count,
          .shares_memory = all_reach_each_other(count)};
}

Backend make_backend(const Plan& plan, Transport* transport) {
  if (plan.ranks == 1) transport = nullptr;
  const bool uses_nccl = transport != nullptr && plan.moe && !plan.moe->fused;
  const auto context = std::make_shared<PackingContext>(plan, transport);
  return {.context = context,
          .cache = std::make_unique<CudaCacheStore>(*context),
          .ops = std::make_unique<CudaOps>(*context, plan),
          .sampler = std::make_unique<CudaSampler>(*context),
          .experts =
              std::make_unique<CudaExpertBackend>(*context, context->packer, transport, uses_nccl),
          .collectives = plan.tp_size > 1
                             ? std::make_unique<CudaCollectives>(*context, *transport, plan.tp_size)
                             : nullptr,
          .measure_rates = [&shared = *context] { return measure_rates(shared); }};
}

}  // namespace sluice::cuda
