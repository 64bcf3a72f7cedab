#include "model/vision_tower.h"

#include <numeric>
#include <utility>

#include "base/numbers.h"

namespace sluice {

VisionTower::VisionTower(Backend backend, VisionWeights weights, const VisionPlan& plan)
    : backend_(std::move(backend)),
      ops_(*backend_.ops),
      spec_(plan.spec),
      chunk_patches_(plan.limits.max_batched_tokens),
      pages_(plan.limits.kv_pages),
      position_table_(weights.position_table.read_floats()),
      attention_(ops_.load_attention(spec_.attention(), {}, *backend_.cache)) {
  std::iota(pages_.begin(), pages_.end(), 0);
  assign_formats(plan.tensors, weights);
  for (int frame = 0; frame < kPatchFrames; ++frame)
    patch_embedding_[frame] = load_linear(weights.patch_embedding[frame]);
  for (const VisionBlockWeights& block : weights.blocks) {
    blocks_.push_back({load_norm(block.attention_norm), load_linear(block.qkv),
                       load_linear(block.out), load_norm(block.mlp_norm), load_linear(block.up),
                       load_linear(block.down)});
  }
  merger_norm_ = load_norm(weights.merger_norm);
  merger_up_ = load_linear(weights.merger_up);
  merger_down_ = load_linear(weights.merger_down);

  for (int first = 0; first < plan.limits.max_model_len; first += chunk_patches_)
    residuals_.push_back(ops_.make_buffer(BufferKind::kResidual, spec_.hidden_size));
  input_ = ops_.make_buffer(BufferKind::kMatrixInput, spec_.widest_row());
  projected_ = ops_.make_buffer(BufferKind::kProjection, spec_.widest_row());
  activated_ = ops_.make_buffer(BufferKind::kMatrixInput, spec_.widest_row());
  output_ = ops_.make_buffer(BufferKind::kResidual, spec_.out_hidden_size);
}

void VisionTower::start(const Image& image) {
  image_.emplace(spec_, image);
  done_ = 0;
  embeddings_.resize(size_t{1} * image_->count() / spec_.merged_patches() * spec_.out_hidden_size);
}

std::optional<std::vector<float>> VisionTower::advance() {
  const int count = image_.value().count();
  const int chunks = ceil_div(count, chunk_patches_);
  const int sweep = done_ / chunks;
  const int first = done_ % chunks * chunk_patches_;
  const Range patches = {first, std::min(chunk_patches_, count - first)};
  Buffer& residual = *residuals_[done_++ % chunks];
  const Block& block = blocks_[sweep / 2];

  if (sweep == 0) embed(patches, residual);
  const bool stores = sweep % 2 == 0;
  run(patches, stores ? 0 : count, [&](const ForwardBatch& batch) {
    attend(batch, block, residual);
    if (!stores) finish_block(batch, block, residual);
  });
  if (sweep + 1 < 2 * spec_.depth) return std::nullopt;
  merge(patches, residual);
  if (patches.end() < count) return std::nullopt;
  image_.reset();
  return std::exchange(embeddings_, {});
}

void VisionTower::run(Range patches, int stored_keys, Ops::Forward forward) {
  Step step;
  step.add_sequence(std::vector<Token>(patches.size), patches.first, pages_);
  step.stored_keys = stored_keys;
  for (int row = 0; row < patches.size; ++row)
    step.rotary_positions[row] = image_.value().position(patches.first + row);
  ops_.run(step, nullptr, forward);
}

void VisionTower::embed(Range patches, Buffer& residual) {
  const Patches& image = image_.value();
  residual.write(spec_.hidden_size, image.position_embeddings(patches, position_table_));
  for (int frame = 0; frame < kPatchFrames; ++frame) {
    input_->write(spec_.patch_values(), image.pixels(patches, frame));
    run(patches, 0, [&](const ForwardBatch& batch) {
      ops_.add_linear(batch, *patch_embedding_[frame], *input_, {residual});
    });
  }
}

// The first sweep needs only keys and values, and the second only queries.
void VisionTower::attend(const ForwardBatch& batch, const Block& block, const Buffer& residual) {
  const int hidden = spec_.hidden_size;
  const bool stores = batch.step.stored_keys == 0;
  ops_.norm(batch, *block.attention_norm, residual, *input_);
  ops_.partial_linear(batch, *block.qkv, stores ? Range{hidden, 2 * hidden} : Range{0, hidden},
                      *input_, 1, *projected_);
  ops_.attention(batch, *attention_, *projected_, /*only_outputs=*/stores, *activated_);
}

void VisionTower::finish_block(const ForwardBatch& batch, const Block& block, Buffer& residual) {
  ops_.add_linear(batch, *block.out, *activated_,
                  {residual, 1, block.mlp_norm.get(), input_.get()});
  ops_.linear(batch, *block.up, *input_, 1, *projected_);
  ops_.gelu(batch, Gelu::kTanh, *projected_, *activated_);
  ops_.add_linear(batch, *block.down, *activated_, {residual});
}

// A token's patches become one row by way of the host, where rows have no padding.
void VisionTower::merge(Range patches, Buffer& residual) {
  run(patches, 0,
      [&](const ForwardBatch& batch) { ops_.norm(batch, *merger_norm_, residual, *input_); });
  std::vector<float> normed(size_t{1} * patches.size * spec_.hidden_size);
  input_->read(0, normed);
  input_->write(spec_.merged_size(), normed);

  const Range tokens = {patches.first / spec_.merged_patches(),
                        patches.size / spec_.merged_patches()};
  run(tokens, 0, [&](const ForwardBatch& batch) {
    ops_.linear(batch, *merger_up_, *input_, 1, *projected_);
    ops_.gelu(batch, Gelu::kExact, *projected_, *activated_);
    ops_.linear(batch, *merger_down_, *activated_, 1, *output_);
  });
  const size_t hidden = spec_.out_hidden_size;
  output_->read(0, std::span(embeddings_).subspan(tokens.first * hidden, tokens.size * hidden));
}

}  // namespace sluice
