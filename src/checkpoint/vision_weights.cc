#include "checkpoint/vision_weights.h"

#include "base/text.h"

namespace sluice {
namespace {

struct TowerNames {
  const char *prefix, *patch_embedding, *position_table, *blocks;
  const char *attention_norm, *qkv, *out, *mlp_norm, *up, *down;
  const char *merger_norm, *merger_up, *merger_down;
};

constexpr TowerNames kTransformersNames = {"model.visual.",
                                           "patch_embed.proj",
                                           "pos_embed",
                                           "blocks.",
                                           "norm1",
                                           "attn.qkv",
                                           "attn.proj",
                                           "norm2",
                                           "mlp.linear_fc1",
                                           "mlp.linear_fc2",
                                           "merger.norm",
                                           "merger.linear_fc1",
                                           "merger.linear_fc2"};
constexpr TowerNames kMmprojNames = {
    "",    "v.patch_embd", "v.position_embd", "v.blk.",    "ln1",  "attn_qkv", "attn_out",
    "ln2", "ffn_up",       "ffn_down",        "v.post_ln", "mm.0", "mm.2"};

// transformers has a kernel of [hidden, channels, frames, height, width], and an mmproj file has a
// tensor for each frame.
Weight patch_embedding(const VisionSpec& spec, TowerLayout layout, const std::string& name,
                       int frame, TensorProvider& tensors) {
  const int side = spec.patch_size;
  Weight weight;
  if (layout == TowerLayout::kMmproj) {
    const Shape shape = {spec.hidden_size, kImageChannels, side, side};
    weight = tensors.take(frame == 0 ? name : name + ".1", shape, Role::kVector)
                 .join_rows(kImageChannels * side);
  } else {
    const Shape shape = {spec.hidden_size, kImageChannels, kPatchFrames, side, side};
    weight = tensors.take(name, shape, Role::kVector)
                 .join_rows(kImageChannels * kPatchFrames * side)
                 .gather_cols({frame, kPatchFrames + frame, 2 * kPatchFrames + frame}, side * side);
  }
  weight.role = Role::kDenseFfn;
  return weight;
}

template <typename Tower, typename Visit>
void visit_tower(Tower& tower, Visit visit) {
  const auto visit_all = [&](auto&... weights) { (visit(weights), ...); };
  visit_all(tower.patch_embedding[0], tower.patch_embedding[1], tower.position_table,
            tower.merger_norm, tower.merger_up, tower.merger_down);
  for (auto& block : tower.blocks)
    visit_all(block.attention_norm, block.qkv, block.out, block.mlp_norm, block.up, block.down);
}

}  // namespace

void VisionWeights::for_each(FunctionRef<void(const Weight&)> visit) const {
  visit_tower(*this, visit);
}

void VisionWeights::update_each(FunctionRef<void(Weight&)> update) { visit_tower(*this, update); }

VisionWeights describe_tower(const VisionSpec& spec, TowerLayout layout, TensorProvider& tensors) {
  const TowerNames& names = layout == TowerLayout::kMmproj ? kMmprojNames : kTransformersNames;
  const std::string top = names.prefix;
  const int hidden = spec.hidden_size;
  const auto bias = [&](const std::string& module, int size) {
    return std::make_shared<Weight>(tensors.take(module + ".bias", {size}, Role::kVector));
  };
  const auto norm = [&](const std::string& module) {
    Weight weight = tensors.take(module + ".weight", {hidden}, Role::kVector);
    weight.bias = bias(module, hidden);
    return weight;
  };
  const auto linear = [&](const std::string& module, int rows, int cols) {
    Weight weight = tensors.take(module + ".weight", {rows, cols}, Role::kDenseFfn);
    weight.bias = bias(module, rows);
    return weight;
  };

  VisionWeights tower;
  tower.spec = spec;
  const std::string patches = top + names.patch_embedding;
  for (int frame = 0; frame < kPatchFrames; ++frame)
    tower.patch_embedding[frame] =
        patch_embedding(spec, layout, patches + ".weight", frame, tensors);
  tower.patch_embedding[0].bias = bias(patches, hidden);
  tower.position_table =
      tensors.take(top + names.position_table + ".weight",
                   {int64_t{spec.table_side} * spec.table_side, hidden}, Role::kVector);
  for (int index = 0; index < spec.depth; ++index) {
    const std::string block = concat(top, names.blocks, index, '.');
    tower.blocks.push_back({.attention_norm = norm(block + names.attention_norm),
                            .qkv = linear(block + names.qkv, 3 * hidden, hidden),
                            .out = linear(block + names.out, hidden, hidden),
                            .mlp_norm = norm(block + names.mlp_norm),
                            .up = linear(block + names.up, spec.intermediate_size, hidden),
                            .down = linear(block + names.down, hidden, spec.intermediate_size)});
  }
  tower.merger_norm = norm(top + names.merger_norm);
  tower.merger_up = linear(top + names.merger_up, spec.merged_size(), spec.merged_size());
  tower.merger_down = linear(top + names.merger_down, spec.out_hidden_size, spec.merged_size());
  return tower;
}

}  // namespace sluice
