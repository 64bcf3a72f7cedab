#include "model/decoder.h"

namespace sluice {

Decoder::Decoder(Backend& backend, const ModelSpec& spec, const ModelWeights& weights,
                 std::span<const Placement> placements, const LoadProgress& progress)
    : backend_(backend), spec_(spec) {
  int64_t total = 0;
  weights.for_each([&](const Weight& weight) { total += weight.bytes(weight.stored); });
  int64_t done = 0;
  const auto count = [&](const Weight& weight) { done += weight.bytes(weight.stored); };
  const auto report = [&](int64_t bytes) {
    if (progress) progress(bytes, total);
  };

  report(0);
  embedding_ = load_linear({weights.embedding});
  count(weights.embedding);
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    report(done);
    layers_.push_back(load_layer(spec.layers[index], weights.layers[index], placements));
    weights.layers[index].for_each(count);
  }
  report(done);
  final_norm_ = backend.load_norm(weights.final_norm, spec.norm_eps);
  if (weights.head.present()) head_ = load_linear({weights.head});
  make_buffers();
  report(total);
}

Decoder::Layer Decoder::load_layer(const LayerSpec& kind, const LayerWeights& weights,
                                   std::span<const Placement>& placements) {
  Layer layer;
  layer.mixer_norm = backend_.load_norm(weights.mixer_norm, spec_.norm_eps);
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

  layer.feed_forward_norm = backend_.load_norm(weights.feed_forward_norm, spec_.norm_eps);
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
  for (Layer& layer : layers_) {
    if (!layer.attention) continue;
    for (const PageCopy& copy : step.page_copies) backend_.copy_page(*layer.attention, copy);
  }
  backend_.run(step, this, [&] {
    backend_.embed(*embedding_, spec_.embedding_scale, *residual_);
    for (Layer& layer : layers_) {
      mix(layer);
      feed_forward(layer);
    }
    backend_.norm(*final_norm_, *residual_, *head_input_);
    backend_.linear(head_ ? *head_ : *embedding_, *head_input_, spec_.logit_scale, *logits_);
  });
  return *logits_;
}

void Decoder::mix(Layer& layer) {
  backend_.norm(*layer.mixer_norm, *residual_, *normed_);
  backend_.linear(*layer.mixer_in, *normed_, 1, *projected_);
  if (layer.attention) {
    backend_.attention(*layer.attention, *projected_, *mixed_);
  } else {
    backend_.gated_delta(*layer.delta, *projected_, *mixed_);
  }
  backend_.add_linear(*layer.mixer_out, *mixed_, spec_.residual_scale, *residual_);
}

void Decoder::feed_forward(Layer& layer) {
  backend_.norm(*layer.feed_forward_norm, *residual_, *normed_);
  if (layer.experts) {
    backend_.route(*layer.router, *normed_, *routing_);
    backend_.dispatch_ffn_combine(*layer.experts, *normed_, *routing_, spec_.residual_scale,
                                  *residual_);
  } else {
    backend_.linear(*layer.gate_up, *normed_, 1, *projected_);
    backend_.swiglu(*projected_, *mixed_);
    backend_.add_linear(*layer.down, *mixed_, spec_.residual_scale, *residual_);
  }
}

std::vector<std::vector<int64_t>> Decoder::expert_load() const {
  std::vector<std::vector<int64_t>> load;
  for (const Layer& layer : layers_) {
    if (layer.router) load.push_back(backend_.expert_load(*layer.router));
  }
  return load;
}

}  // namespace sluice
