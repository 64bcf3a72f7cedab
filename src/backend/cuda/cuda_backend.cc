#include "backend/cuda/cuda_backend.h"

#include <optional>
#include <utility>

#include "backend/cuda/exchange.h"
#include "backend/cuda/experts.h"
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
  float eps = 0;
};

CudaBuffer& own(Buffer& buffer) { return static_cast<CudaBuffer&>(buffer); }
const CudaBuffer& own(const Buffer& buffer) { return static_cast<const CudaBuffer&>(buffer); }
const CudaLinear& own(const Linear& linear) { return static_cast<const CudaLinear&>(linear); }

class CudaBackend : public Backend {
 public:
  CudaBackend(const Plan& plan, Transport* transport)
      : transport_(plan.ranks > 1 ? transport : nullptr),
        fuses_(!plan.moe || plan.moe->fused),
        context_(plan, transport_),
        packer_(context_, plan.threads) {}

  Owned<Buffer> make_buffer(BufferKind kind, int max_cols) override {
    if (kind == BufferKind::kLogits) sampler_.reserve(max_cols);
    if (kind == BufferKind::kResidual)
      context_.reserve_scratch(branch_scratch_bytes(context_, max_cols));
    return std::make_unique<CudaBuffer>(context_, kind, max_cols);
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<CudaRouting>(context_, spec);
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<CudaNorm>();
    norm->weight = context_.copy_of(padded_floats(weight, padded_cols(weight.cols)));
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    return std::make_unique<CudaLinear>(context_, packer_, parts);
  }

  Owned<Attention> load_attention(const AttentionSpec& spec,
                                  const AttentionWeights& weights) override {
    return std::make_unique<CudaAttention>(context_, spec, weights);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights) override {
    return std::make_unique<CudaGatedDelta>(context_, spec, weights);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<CudaRouter>(context_, packer_, spec, weights);
  }

  Owned<Experts> load_experts(const MoeSpec& spec, const MoeWeights& weights,
                              const Placement& placement) override {
    if (transport_ != nullptr && !windows_ && !nccl_) join_ranks(spec, weights.router.cols);
    return std::make_unique<CudaExperts>(context_, packer_, spec, weights, placement,
                                         transport_ != nullptr ? transport_->rank() : 0);
  }

  void run(const Step& step, const void* program, FunctionRef<void()> forward) override {
    step_ = uploader_.upload(step);
    check_ranks();
    owed_to_ = nullptr;
    graphs_.run(nccl_ ? nullptr : program, step_, [&] {
      forward();
      settle();
    });
  }

  void embed(const Linear& table, float scale, Buffer& residual) override {
    settle();
    own(residual).set_cols(own(table).inputs());
    if (!is_idle())
      cuda::embed(gpu(), step_, own(table).first_part(), scale, own(residual).floats());
  }

  void norm(const Norm& norm, const Buffer& residual, Buffer& out) override {
    const auto& layer = static_cast<const CudaNorm&>(norm);
    const bool picks = rows_of(out) != step_.rows;
    if (picks || owed_to_ != &residual) settle();
    const Branch branch = std::exchange(owed_to_, nullptr) != nullptr ? owed_ : Branch();
    own(out).set_cols(own(residual).floats().cols);
    add_branch_and_norm(gpu(), rows_of(out), picks ? step_.output_rows : nullptr, branch,
                        own(residual).floats(), {layer.weight.data<float>(), layer.eps},
                        own(out).encoded());
  }

  void carry(const Norm& norm, const Buffer& from, Buffer& to) override {
    const auto& layer = static_cast<const CudaNorm&>(norm);
    settle();
    own(to).set_cols(own(from).floats().cols);
    cuda::carry(gpu(), step_, own(from).floats(), {layer.weight.data<float>(), layer.eps},
                own(to).floats());
  }

  void linear(const Linear& linear, const Buffer& in, float scale, Buffer& out) override {
    if (is_idle()) return;
    settle();
    own(linear).apply(own(in).encoded(), rows_of(in), scale, own(out));
  }

  void add_linear(const Linear& linear, const Buffer& in, float scale, Buffer& residual) override {
    if (is_idle()) return;
    settle();
    owed_ = own(linear).apply_split(own(in).encoded(), step_.rows, scale,
                                    own(linear).splits_to_fill_device(step_.rows));
    owed_to_ = &own(residual);
  }

  void swiglu(Buffer& projected, Buffer& out) override {
    if (is_idle()) return;
    settle();
    own(out).set_cols(own(projected).bf16().cols / 2);
    cuda::swiglu(gpu(), step_.rows, own(projected).bf16(), own(out).encoded());
  }

  void attention(Attention& layer, Buffer& projected, Buffer& out) override {
    if (is_idle()) return;
    settle();
    static_cast<CudaAttention&>(layer).apply(step_, own(projected), own(out));
  }

  void gated_delta(GatedDelta& layer, Buffer& projected, Buffer& out) override {
    if (is_idle()) return;
    settle();
    static_cast<CudaGatedDelta&>(layer).apply(step_, own(projected), own(out));
  }

  void route(Router& router, const Buffer& in, Routing& routing) override {
    if (is_idle()) return;
    settle();
    static_cast<CudaRouter&>(router).route(own(in).encoded(), step_.rows,
                                           static_cast<CudaRouting&>(routing));
  }

  void dispatch_ffn_combine(const Experts& experts, const Buffer& in, const Routing& routing,
                            float scale, Buffer& residual) override {
    settle();
    const auto& layer = static_cast<const CudaExperts&>(experts);
    const EncodedRows rows = own(in).encoded();
    const Choices choices = static_cast<const CudaRouting&>(routing).choices();
    if (windows_) {
      owed_ = windows_->dispatch_ffn(layer, rows, step_.rows, step_.most_rows, choices, scale);
    } else if (nccl_) {
      owed_ = nccl_->dispatch_ffn(layer, rows, step_.rows, step_.most_rows, choices, scale);
    } else {
      owed_ = layer.dispatch_ffn(rows, step_.rows, choices, scale);
    }
    owed_to_ = &own(residual);
  }

  void copy_page(Attention& layer, const PageCopy& copy) override {
    static_cast<CudaAttention&>(layer).copy_page(copy);
  }

  void sample(Buffer& logits, std::span<const SampleRequest> requests,
              std::span<Token> tokens) override {
    sampler_.sample(own(logits).floats(), requests, tokens);
    check_ranks();
  }

  void read(const Buffer& buffer, int first_row, std::span<float> values) override {
    own(buffer).read(first_row, values);
  }

  void write(Buffer& buffer, int cols, std::span<const float> values) override {
    own(buffer).write(cols, values);
  }

  void write_routing(Routing& routing, std::span<const int32_t> experts,
                     std::span<const float> weights) override {
    std::vector<float> used(weights.begin(), weights.end());
    for (size_t pair = 0; pair < used.size(); ++pair)
      used[pair] = experts[pair] < 0 ? 0 : used[pair];
    const Choices choices = static_cast<CudaRouting&>(routing).choices();
    context_.copy(choices.experts, experts.data(), experts.size_bytes());
    context_.copy(choices.weights, used.data(), weights.size_bytes());
  }

  std::vector<int64_t> expert_load(const Router& router) override {
    return static_cast<const CudaRouter&>(router).load();
  }

  DeviceRates measure_rates() override { return cuda::measure_rates(context_); }

 private:
  const Gpu& gpu() const { return context_.gpu(); }

  int rows_of(const Buffer& buffer) const {
    return own(buffer).has_row_per_output() ? step_.outputs : step_.rows;
  }

  void join_ranks(const MoeSpec& spec, int hidden_size) {
    // The host notices a dead rank sooner. This is for a GPU that hangs under a live process.
    constexpr std::chrono::minutes kPatience(1);
    if (fuses_) {
      windows_.emplace(context_, transport_->rank(), transport_->size(), spec, hidden_size,
                       kPatience);
      windows_->connect(*transport_);
    } else {
      nccl_.emplace(context_, *transport_, spec, hidden_size);
    }
  }

  void check_ranks() const {
    if (windows_) windows_->check_ranks();
  }

  // A rank with no rows only serves the others' tokens.
  bool is_idle() const { return step_.rows == 0; }

  // Adds the branch that no norm has taken, before its scratch memory is used again.
  void settle() {
    if (const CudaBuffer* residual = std::exchange(owed_to_, nullptr))
      add_branch(gpu(), step_.rows, owed_, residual->floats());
  }

  Transport* transport_;  // null for one rank
  bool fuses_;
  Context context_;
  Packer packer_;
  Sampler sampler_{context_};
  StepUploader uploader_{context_};
  GraphCache graphs_{context_};
  StepView step_;
  Branch owed_;
  const CudaBuffer* owed_to_ = nullptr;
  std::optional<Exchange> windows_;
  std::optional<NcclExchange> nccl_;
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
  return {.capabilities = cuda_capabilities(),
          .isa = hopper ? "sm90" : "sm80",
          .reason = concat(name, hopper ? " has wgmma and bulk copies" : " runs the mma kernels"),
          .host_cpus = usable_cpus(),
          .available_bytes = static_cast<int64_t>(free_bytes),
          .total_bytes = static_cast<int64_t>(total_bytes),
          .index = index,
          .visible = count,
          .shares_memory = all_reach_each_other(count)};
}

std::unique_ptr<Backend> make_backend(const Plan& plan, Transport* transport) {
  return std::make_unique<CudaBackend>(plan, transport);
}

}  // namespace sluice::cuda
