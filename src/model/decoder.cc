#include "model/decoder.h"

#include <utility>

#include "checkpoint/partitioning.h"

namespace sluice {

Decoder::Decoder(Backend& backend, Checkpoint& checkpoint, const Plan& plan,
                 const LoadProgress& progress)
    : backend_(backend),
      ops_(*backend.ops),
      spec_(checkpoint.spec),
      parallel_(backend, spec_, plan.tp_size) {
  ModelWeights& weights = checkpoint.weights;
  assign_formats(plan.tensors, weights);
  keep_partition(spec_, parallel_.partition(), weights);
  int64_t total = 0;
  weights.for_each([&](const Weight& weight) { total += weight.bytes(weight.stored); });
  int64_t done = 0;
  const auto count = [&](const Weight& weight) { done += weight.bytes(weight.stored); };
  const auto report = [&](int64_t bytes) {
    if (progress) progress(bytes, total);
  };

  report(0);
  embedding_ = weights.head.present() ? ops_.load_table(weights.embedding)
                                      : load_linear({weights.embedding});
  count(weights.embedding);
  std::span<const Placement> placements = plan.placements();
  for (size_t index = 0; index < spec_.layers.size(); ++index) {
    report(done);
    layers_.push_back(load_layer(spec_.layers[index], weights.layers[index], plan, placements));
    weights.layers[index].for_each(count);
  }
  report(done);
  final_input_ = {backend, spec_, weights.head_input};
  if (weights.head.present()) head_ = load_linear({weights.head});
  make_buffers(plan);
  if (plan.speculation.uses_head)
    load_draft_head(checkpoint.draft.value(), plan.speculation.output_head_of(weights), plan);
  report(total);
}

Decoder::Layer Decoder::load_layer(const LayerSpec& kind, const LayerWeights& weights,
                                   const Plan& plan, std::span<const Placement>& placements) {
  const Partition& partition = parallel_.partition();
  const AttentionWeights& attention = weights.attention;
  const DeltaWeights& delta = weights.delta;
  const bool attends = kind.mixer == Mixer::kAttention;
  Layer layer;
  layer.mixer_input = {backend_, spec_, weights.mixer_input};
  if (kind.has_ple) layer.mixer_input.add_ple(backend_, spec_, weights.ple, plan);
  if (attention.q.present()) {
    std::vector parts = {attention.q, attention.k, attention.v};
    if (attention.index_q.present())
      parts.insert(parts.end(), {attention.index_q, attention.index_k});
    layer.mixer_in = load_linear(parts);
    layer.attention = ops_.load_attention(partition.attention, attention, *backend_.cache);
  } else if (delta.q.present()) {
    layer.mixer_in = load_linear({delta.q, delta.k, delta.v, delta.z, delta.b, delta.a});
    layer.delta = ops_.load_gated_delta(partition.delta, delta, *backend_.cache);
  }
  layer.mixer_columns = attends ? &Partition::attention_out : &Partition::delta_out;
  layer.mixer_out = load_linear({attends ? attention.out : delta.out});

  layer.feed_forward_input = {backend_, spec_, weights.feed_forward_input};
  FfnWeights ffn = weights.dense;
  if (kind.feed_forward == FeedForward::kMoe) {
    MoeWeights moe = weights.moe;
    if (parallel_.is_divided() || backend_.host) ffn = std::exchange(moe.shared, {});
    layer.router = backend_.of_experts().ops->load_router(spec_.moe, moe);
    layer.experts = backend_.of_experts().experts->load(spec_.moe, moe, placements.front());
    placements = placements.subspan(1);
  }
  if (ffn.gate.present()) {
    layer.gate_up = load_linear({ffn.gate, ffn.up});
    layer.down = load_linear({ffn.down});
  }
  return layer;
}

void Decoder::load_draft_head(DraftWeights& weights, const Weight& output_head, const Plan& plan) {
  assign_formats(plan.speculation.tensors, weights);
  keep_partition(spec_, parallel_.partition(), weights);
  std::span<const Placement> placements(&plan.speculation.placement, 1);
  draft_ = std::make_unique<DraftHead>(
      DraftHead{.token_norm = load_norm(weights.token_norm),
                .hidden_norm = load_norm(weights.hidden_norm),
                .token_in = load_linear({weights.token_in}),
                .hidden_in = load_linear({weights.hidden_in}),
                .layer = load_layer(spec_.draft_layer(), weights.layer, plan, placements),
                .final_input = {backend_, spec_, weights.head_input},
                .output_head = output_head.present() ? load_linear({output_head}) : nullptr,
                .hidden = ops_.make_buffer(BufferKind::kResidual, spec_.residual_width()),
                .residual = {backend_, spec_, *mixed_, *projected_}});
}

void Decoder::make_buffers(const Plan& plan) {
  normed_ = ops_.make_buffer(BufferKind::kMatrixInput, spec_.hidden_size);
  projected_ = ops_.make_buffer(BufferKind::kProjection, spec_.widest_projection());
  mixed_ = ops_.make_buffer(BufferKind::kMatrixInput, spec_.widest_branch());
  residual_ = std::make_unique<Residual>(backend_, spec_, *mixed_, *projected_);
  head_input_ = ops_.make_buffer(BufferKind::kHeadInput, spec_.hidden_size);
  logits_ = ops_.make_buffer(BufferKind::kLogits, spec_.vocab_size);
  if (spec_.count(FeedForward::kMoe) == 0) return;
  if (backend_.host) {
    host_experts_ = std::make_unique<HostExperts>(backend_, spec_, plan.limits.max_batched_tokens);
    return;
  }
  routing_ = ops_.make_routing(spec_.moe);
  if (parallel_.is_divided())
    shared_input_ = ops_.make_buffer(BufferKind::kExpertInput, spec_.hidden_size);
}

Buffer& Decoder::forward(const Step& step) {
  for (const PageCopy& copy : step.page_copies)
    backend_.cache->copy(CacheKind::kPage, copy.from, copy.to);
  const char* graph_key =
      step.image_rows.empty() ? &graph_keys_[static_cast<int>(step.pass)] : nullptr;
  ops_.run(step, graph_key, [&](const ForwardBatch& batch) {
    step.pass == Pass::kModel ? run_model(batch) : run_draft_head(batch);
  });
  return *logits_;
}

void Decoder::run_model(ForwardBatch batch) {
  for (const Layer& layer : layers_) {
    if (layer.mixer_input.ngrams) layer.mixer_input.ngrams->prefetch(batch.step);
  }
  Residual& residual = *residual_;
  parallel_.embed(batch, *embedding_, spec_.embedding_scale, residual.sum());
  for (const float* given = batch.step.image_embeddings.data();
       const Slice& rows : batch.step.image_rows) {
    const size_t values = rows.size * spec_.hidden_size;
    residual.sum().overwrite(static_cast<int>(rows.first),
                             {std::exchange(given, given + values), values});
  }
  residual.start(batch, layers_.front().mixer_input, *normed_);
  for (size_t next = 1; next < layers_.size(); ++next) {
    mix(batch, layers_[next - 1], /*only_outputs=*/false);
    feed_forward(batch, layers_[next - 1], residual, layers_[next].mixer_input, *normed_);
  }
  // Once the last layer's caches are written only the outputs matter, unless the MTP head wants
  // every row's hidden state.
  const bool only_outputs = !draft_ && batch.step.outputs() < batch.rows;
  mix(batch, layers_.back(), only_outputs);
  if (only_outputs) batch.rows = residual.keep_output_rows(batch, *mixed_);
  feed_forward(batch, layers_.back(), residual, final_input_, *head_input_);
  compute_logits(batch);
}

// The head starts from the streams themselves, but from the final norm of a plain residual.
void Decoder::run_draft_head(const ForwardBatch& batch) {
  DraftHead& head = *draft_;
  Residual& residual = head.residual;
  const bool is_later = batch.step.pass == Pass::kLaterDraft;
  Residual& earlier = is_later ? residual : *residual_;
  if (const Buffer* streams = earlier.streams()) {
    ops_.gather_norm(batch, *head.hidden_norm, *streams, *head.hidden);
  } else {
    ops_.gather_norm(batch, *(is_later ? head.final_input : final_input_).norm, earlier.sum(),
                     *head.hidden);
  }
  parallel_.embed(batch, *embedding_, spec_.embedding_scale, residual.sum());
  ops_.norm(batch, *head.token_norm, residual.sum(), *normed_);
  ops_.embed(batch, *embedding_, /*tokens=*/{}, 1, residual.sum());  // clears it
  parallel_.add_linear(batch, *head.token_in, *normed_, {residual.sum()});
  residual.add(batch, 1, head.layer.mixer_input, *normed_, [&](const ResidualAdd& add) {
    if (residual.streams() != nullptr)
      return residual.project(batch, *head.hidden_in, *head.hidden);
    ops_.norm(batch, *head.hidden_norm, *head.hidden, *normed_);
    parallel_.add_linear(batch, *head.hidden_in, *normed_, add);
  });

  const bool only_keys = batch.step.pass == Pass::kDraftKeys;
  mix(batch, head.layer, /*only_outputs=*/only_keys);
  if (only_keys) return;
  feed_forward(batch, head.layer, residual, head.final_input, *head_input_);
  compute_logits(batch);
}

void Decoder::mix(const ForwardBatch& batch, Layer& layer, bool only_outputs) {
  if (!layer.mixer_in) return;
  // With no outputs, attention only stores keys and values.
  const bool skips_queries = layer.attention && only_outputs && batch.step.outputs() == 0;
  const int first = skips_queries ? parallel_.partition().attention.key_offset() : 0;
  ops_.partial_linear(batch, *layer.mixer_in, {first, INT32_MAX - first}, *normed_, 1, *projected_);
  if (layer.attention) {
    ops_.attention(batch, *layer.attention, *projected_, only_outputs, *mixed_);
  } else {
    ops_.gated_delta(batch, *layer.delta, *projected_, *mixed_);
  }
}

void Decoder::feed_forward(const ForwardBatch& batch, Layer& layer, Residual& residual,
                           BlockInput& next, Buffer& next_input) {
  const float scale = spec_.residual_scale;
  Buffer& input = shared_input_ && layer.experts && layer.gate_up ? *shared_input_ : *normed_;
  residual.add(batch, scale, layer.feed_forward_input, input, [&](const ResidualAdd& add) {
    parallel_.add_linear(batch, *layer.mixer_out,
                         parallel_.gather(batch, layer.mixer_columns, *mixed_), add);
  });
  residual.add(batch, scale, next, next_input, [&](const ResidualAdd& add) {
    if (!layer.experts) {
      parallel_.add_linear(batch, *layer.down, swiglu(batch, layer, input, &Partition::dense), add);
    } else if (host_experts_) {
      run_host_experts(batch, layer, add);
    } else if (parallel_.is_divided()) {
      run_divided_experts(batch, layer, residual, add);
    } else {
      run_experts(batch, layer, nullptr, add);
    }
  });
}

void Decoder::run_divided_experts(const ForwardBatch& batch, Layer& layer, Residual& residual,
                                  const ResidualAdd& add) {
  const Buffer* shared = nullptr;
  if (layer.gate_up) {
    const Buffer& hidden = swiglu(batch, layer, *shared_input_, &Partition::shared);
    shared = &parallel_.shared_results(batch, *layer.down, hidden, *projected_);
  }
  parallel_.on_own_tokens(
      batch, add, [&](const ForwardBatch& own, int first_row, const ResidualAdd& own_add) {
        residual.repeat_input(own, first_row, own_add.residual, layer.feed_forward_input, *normed_);
        run_experts(own, layer, shared, own_add);
      });
}

const Buffer& Decoder::swiglu(const ForwardBatch& batch, const Layer& layer, const Buffer& in,
                              Range Partition::*columns) {
  ops_.linear(batch, *layer.gate_up, in, 1, *projected_);
  ops_.swiglu(batch, *projected_, *mixed_);
  return parallel_.gather(batch, columns, *mixed_);
}

void Decoder::run_host_experts(const ForwardBatch& batch, Layer& layer, const ResidualAdd& add) {
  const auto queue_shared = [&]() -> const Buffer* {
    if (!layer.gate_up) return nullptr;
    ops_.linear(batch, *layer.down, swiglu(batch, layer, *normed_, &Partition::shared), 1,
                *projected_);
    return projected_.get();
  };
  host_experts_->run(batch, *layer.router, *layer.experts, *normed_, queue_shared, add);
}

void Decoder::run_experts(const ForwardBatch& batch, Layer& layer, const Buffer* shared_results,
                          const ResidualAdd& add) {
  ops_.route(batch, *layer.router, *normed_, *routing_);
  backend_.experts->dispatch_ffn_combine(batch, *layer.experts,
                                         {*normed_, *routing_, shared_results}, add);
}

void Decoder::compute_logits(const ForwardBatch& batch) {
  const bool drafts = batch.step.pass != Pass::kModel;
  const Linear& head = drafts && draft_->output_head ? *draft_->output_head
                       : head_                       ? *head_
                                                     : *embedding_;
  parallel_.logits(batch, head, drafts ? batch.step.draft_vocabulary : spec_.vocab_size,
                   *head_input_, spec_.logit_scale, *logits_);
}

std::vector<std::vector<int64_t>> Decoder::expert_load() const {
  std::vector<std::vector<int64_t>> load;
  for (const Layer& layer : layers_) {
    if (layer.router) load.push_back(layer.router->expert_load());
  }
  return load;
}

}  // namespace sluice
