#include "model/decoder.h"

namespace sluice {

Decoder::Decoder(Backend& backend, Checkpoint& checkpoint, const Plan& plan,
                 const LoadProgress& progress)
    : backend_(backend), spec_(checkpoint.spec) {
  ModelWeights& weights = checkpoint.weights;
  plan.assign_formats(weights);
  int64_t total = 0;
  weights.for_each([&](const Weight& weight) { total += weight.bytes(weight.stored); });
  int64_t done = 0;
  const auto count = [&](const Weight& weight) { done += weight.bytes(weight.stored); };
  const auto report = [&](int64_t bytes) {
    if (progress) progress(bytes, total);
  };

  report(0);
  embedding_ = weights.head.present() ? backend.load_table(weights.embedding)
                                      : load_linear({weights.embedding});
  count(weights.embedding);
  std::span<const Placement> placements = plan.placements();
  for (size_t index = 0; index < spec_.layers.size(); ++index) {
    report(done);
    layers_.push_back(load_layer(spec_.layers[index], weights.layers[index], placements));
    weights.layers[index].for_each(count);
  }
  report(done);
  final_norm_ = load_norm(weights.final_norm);
  if (weights.head.present()) head_ = load_linear({weights.head});
  if (plan.speculation.uses_head) load_draft_head(checkpoint.draft.value(), plan);
  make_buffers();
  report(total);
}

Decoder::Layer Decoder::load_layer(const LayerSpec& kind, const LayerWeights& weights,
                                   std::span<const Placement>& placements) {
  Layer layer;
  layer.mixer_norm = load_norm(weights.mixer_norm);
  if (kind.mixer == Mixer::kAttention) {
    const AttentionWeights& attention = weights.attention;
    layer.mixer_in = load_linear({attention.q, attention.k, attention.v});
    layer.attention = backend_.load_attention(spec_.attention, attention);
    layer.mixer_out = load_linear({attention.out});
  } else {
    const DeltaWeights& delta = weights.delta;
    layer.mixer_in = load_linear({delta.q, delta.k, delta.v, delta.z, delta.b, delta.a});
    layer.delta = backend_.load_gated_delta(spec_.delta, delta);
    layer.mixer_out = load_linear({delta.out});
  }

  layer.feed_forward_norm = load_norm(weights.feed_forward_norm);
  if (kind.feed_forward == FeedForward::kMoe) {
    layer.router = backend_.load_router(spec_.moe, weights.moe);
    layer.experts = backend_.load_experts(spec_.moe, weights.moe, placements.front());
    placements = placements.subspan(1);
  } else {
    layer.gate_up = load_linear({weights.dense.gate, weights.dense.up});
    layer.down = load_linear({weights.dense.down});
  }
  return layer;
}

void Decoder::load_draft_head(DraftWeights& weights, const Plan& plan) {
  plan.assign_formats(weights);
  std::span<const Placement> placements(&plan.speculation.placement, 1);
  draft_ = std::make_unique<DraftHead>(
      DraftHead{.token_norm = load_norm(weights.token_norm),
                .hidden_norm = load_norm(weights.hidden_norm),
                .token_in = load_linear({weights.token_in}),
                .hidden_in = load_linear({weights.hidden_in}),
                .layer = load_layer(spec_.draft_layer(), weights.layer, placements),
                .final_norm = load_norm(weights.final_norm),
                .carried = backend_.make_buffer(BufferKind::kResidual, spec_.hidden_size),
                .residual = backend_.make_buffer(BufferKind::kResidual, spec_.hidden_size)});
}

void Decoder::make_buffers() {
  residual_ = backend_.make_buffer(BufferKind::kResidual, spec_.hidden_size);
  normed_ = backend_.make_buffer(BufferKind::kMatrixInput, spec_.hidden_size);
  projected_ = backend_.make_buffer(BufferKind::kProjection, spec_.widest_projection());
  mixed_ = backend_.make_buffer(BufferKind::kMatrixInput, spec_.widest_branch());
  head_input_ = backend_.make_buffer(BufferKind::kHeadInput, spec_.hidden_size);
  logits_ = backend_.make_buffer(BufferKind::kLogits, spec_.vocab_size);
  if (spec_.count(FeedForward::kMoe) > 0) routing_ = backend_.make_routing(spec_.moe);
}

Buffer& Decoder::forward(const Step& step) {
  for (const PageCopy& copy : step.page_copies) {
    for (Layer& layer : layers_) {
      if (layer.attention) backend_.copy_page(*layer.attention, copy);
    }
    if (draft_) backend_.copy_page(*draft_->layer.attention, copy);
  }
  backend_.run(step, &programs_[static_cast<int>(step.pass)],
               [&] { step.pass == Pass::kModel ? run_model() : run_draft_head(step.pass); });
  return *logits_;
}

void Decoder::run_model() {
  backend_.embed(*embedding_, spec_.embedding_scale, *residual_);
  for (Layer& layer : layers_) {
    // The MTP head wants every row's hidden state.
    if (&layer == &layers_.back() && !draft_) backend_.narrow_to_outputs();
    mix(layer, *residual_);
    backend_.add_linear(*layer.mixer_out, *mixed_, spec_.residual_scale, *residual_);
    feed_forward(layer, *residual_);
  }
  predict(*final_norm_, *residual_);
}

void Decoder::run_draft_head(Pass pass) {
  DraftHead& head = *draft_;
  Buffer& residual = *head.residual;
  if (pass == Pass::kLaterDraft) {
    backend_.carry(*head.final_norm, residual, *head.carried);
  } else {
    backend_.carry(*final_norm_, *residual_, *head.carried);
  }
  backend_.embed(*embedding_, spec_.embedding_scale, residual);
  backend_.norm(*head.token_norm, residual, *normed_);
  backend_.embed(*embedding_, /*scale=*/0, residual);  // clears it
  backend_.add_linear(*head.token_in, *normed_, 1, residual);
  backend_.norm(*head.hidden_norm, *head.carried, *normed_);
  backend_.add_linear(*head.hidden_in, *normed_, 1, residual);

  mix(head.layer, residual);
  if (pass == Pass::kDraftKeys) return;
  backend_.add_linear(*head.layer.mixer_out, *mixed_, spec_.residual_scale, residual);
  feed_forward(head.layer, residual);
  predict(*head.final_norm, residual);
}

void Decoder::mix(Layer& layer, const Buffer& residual) {
  backend_.norm(*layer.mixer_norm, residual, *normed_);
  backend_.linear(*layer.mixer_in, *normed_, 1, *projected_);
  if (layer.attention) {
    backend_.attention(*layer.attention, *projected_, *mixed_);
  } else {
    backend_.gated_delta(*layer.delta, *projected_, *mixed_);
  }
}

void Decoder::feed_forward(Layer& layer, Buffer& residual) {
  backend_.norm(*layer.feed_forward_norm, residual, *normed_);
  if (layer.experts) {
    backend_.route(*layer.router, *normed_, *routing_);
    backend_.dispatch_ffn_combine(*layer.experts, *normed_, *routing_, spec_.residual_scale,
                                  residual);
  } else {
    backend_.linear(*layer.gate_up, *normed_, 1, *projected_);
    backend_.swiglu(*projected_, *mixed_);
    backend_.add_linear(*layer.down, *mixed_, spec_.residual_scale, residual);
  }
}

void Decoder::predict(const Norm& final_norm, const Buffer& residual) {
  backend_.norm(final_norm, residual, *head_input_);
  backend_.linear(head_ ? *head_ : *embedding_, *head_input_, spec_.logit_scale, *logits_);
}

std::vector<std::vector<int64_t>> Decoder::expert_load() const {
  std::vector<std::vector<int64_t>> load;
  for (const Layer& layer : layers_) {
    if (layer.router) load.push_back(backend_.expert_load(*layer.router));
  }
  return load;
}

}  // namespace sluice
