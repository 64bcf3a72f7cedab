// The gated delta rule in its recurrent form, for prefill too: the chunked form's rounding would
// depend on where chunks start. A tile of the state stays in L1 while a block of tokens passes.

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels/entry_points.h"
#include "backend/cpu/kernels/simd.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

constexpr int kTileVectors = kHas32Registers ? 4 : 2;
constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int kPrefetchTokens = 4;
constexpr float kL2NormEps = 1e-6F;

// A key head's channels are [q | k | the v of each of its value heads], each padded to whole tiles.
// Its state is the convolution's history [width - 1, channels], then S as [tiles, key_dim,
// kTileWidth].
struct Layout {
  explicit Layout(const DeltaSpec& spec)
      : value_heads(spec.value_heads / spec.key_heads),
        key_stride(round_up(spec.key_dim, kTileWidth)),
        value_stride(round_up(spec.value_dim, kTileWidth)),
        channels(2 * key_stride + value_heads * value_stride),
        history_floats(static_cast<size_t>(spec.conv_width - 1) * channels) {}

  int value_offset(int head) const { return 2 * key_stride + head * value_stride; }

  int value_heads;
  int key_stride;
  int value_stride;
  int channels;
  size_t history_floats;
};

struct Gates {
  float decay;
  float beta;
};

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i, 0, 2);
}

void l2_normalize(float* row, int cols, float gain) {
  const float factor = gain / std::sqrt(sum_of_squares(row, cols) + kL2NormEps);
  for (int i = 0; i < cols; i += kLanes) store(load(row + i) * factor, row + i);
}

// Runs one tile of S through `tokens` rows of mixed channels, and replaces each row's v with the
// output. One pass over the tile does a token's update, its output and the next token's read.
void recur(float* state, int key_dim, const Layout& layout, int column, float* mixed,
           const Gates* gates, int tokens) {
  Floats recalled[kTileVectors] = {};  // S^T k, before the decay
  for (int i = 0; i < key_dim; ++i) {
    const Floats key = splat(mixed[layout.key_stride + i]);
    SLUICE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      recalled[v] = mul_add(load(state + i * kTileWidth + v * kLanes), key, recalled[v]);
    }
  }
  for (int token = 0; token < tokens; ++token, mixed += layout.channels) {
    const float* query = mixed;
    const float* key = mixed + layout.key_stride;
    const float* next_key = token + 1 < tokens ? key + layout.channels : key;
    const Floats decay = splat(gates[token].decay);
    Floats delta[kTileVectors];
    Floats out[kTileVectors];
    SLUICE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      delta[v] = (load(mixed + column + v * kLanes) - decay * recalled[v]) * gates[token].beta;
      out[v] = recalled[v] = Floats{};
    }
    float* row = state;
#pragma GCC unroll 2
    for (int i = 0; i < key_dim; ++i, row += kTileWidth) {
      const Floats key_i = splat(key[i]);
      const Floats query_i = splat(query[i]);
      const Floats next_key_i = splat(next_key[i]);
      SLUICE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats updated = mul_add(key_i, delta[v], load(row + v * kLanes) * decay);
        store(updated, row + v * kLanes);
        out[v] = mul_add(updated, query_i, out[v]);
        recalled[v] = mul_add(updated, next_key_i, recalled[v]);
      }
    }
    SLUICE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) store(out[v], mixed + column + v * kLanes);
  }
}

class KeyHead {
 public:
  explicit KeyHead(const DeltaRun& run)
      : run_(run),
        layer_(*run.layer),
        spec_(layer_.spec),
        layout_(spec_),
        stride_(spec_.projected_width()) {}

  void run() const {
    for (int first = 0; first < run_.tokens; first += kDeltaBlockTokens) {
      mix_block(first, run_.mixed);
      for (int head = 0; head < layout_.value_heads; ++head) {
        recur_block(first, run_.mixed, head, 0, layout_.value_stride);
        finish_block(first, run_.mixed, head);
      }
    }
    save_history();
  }

  void mix_stage(int first) const { mix_block(first, mixed_row(run_.mixed, first)); }

  void recur_stage(int tile) const {
    const int head = tile * kTileWidth / layout_.value_stride;
    const int column = tile * kTileWidth % layout_.value_stride;
    for (int first = 0; first < run_.tokens; first += kDeltaBlockTokens)
      recur_block(first, mixed_row(run_.mixed, first), head, column, column + kTileWidth);
  }

  void finish_stage(int first) const {
    for (int head = 0; head < layout_.value_heads; ++head)
      finish_block(first, mixed_row(run_.mixed, first), head);
    if (first == 0) save_history();
  }

 private:
  float* mixed_row(float* mixed, int token) const {
    return mixed + static_cast<size_t>(token) * layout_.channels;
  }
  int block_tokens(int first) const { return std::min(kDeltaBlockTokens, run_.tokens - first); }
  int value_head(int head) const { return run_.key_head * layout_.value_heads + head; }

  // Calls use(first channel of the layer, first channel of this head, count, padded count).
  template <typename Use>
  void for_each_segment(Use use) const {
    const int key = run_.key_head * spec_.key_dim;
    use(key, 0, spec_.key_dim, layout_.key_stride);
    use(spec_.key_width() + key, layout_.key_stride, spec_.key_dim, layout_.key_stride);
    for (int head = 0; head < layout_.value_heads; ++head) {
      use(2 * spec_.key_width() + value_head(head) * spec_.value_dim, layout_.value_offset(head),
          spec_.value_dim, layout_.value_stride);
    }
  }

  // A segment of the convolution's input. Tokens before this run are negative.
  const float* conv_input(int token, int source, int local) const {
    return token >= 0 ? run_.projected + token * stride_ + source
                      : run_.state + (token + spec_.conv_width - 1) * layout_.channels + local;
  }

  // The convolution, its activation, and the norms of q and k.
  void mix(int token, float* mixed) const {
    const int width = spec_.conv_width;
    const size_t tap_stride = spec_.conv_channels();
    for_each_segment([&](int source, int local, int count, int padded) {
      if (token + kPrefetchTokens < run_.tokens)
        prefetch(conv_input(token + kPrefetchTokens, source, local), count);
      const float* inputs[kMaxConvWidth];
      for (int tap = 0; tap < width; ++tap)
        inputs[tap] = conv_input(token - width + 1 + tap, source, local);
      const float* taps = layer_.conv + source;
      for (int i = 0; i < padded; i += kLanes) {
        Floats sum{};
        for (int tap = 0; tap < width; ++tap) {
          sum = mul_add(load(taps + tap * tap_stride + i, count - i),
                        load(inputs[tap] + i, count - i), sum);
        }
        store(sum, mixed + local + i);
      }
    });
    for (int i = 0; i < layout_.channels; i += kLanes) store(silu(load(mixed + i)), mixed + i);
    l2_normalize(mixed, spec_.key_dim, 1 / std::sqrt(static_cast<float>(spec_.key_dim)));
    l2_normalize(mixed + layout_.key_stride, spec_.key_dim, 1);
  }

  void mix_block(int first, float* mixed) const {
    for (int token = 0; token < block_tokens(first); ++token)
      mix(first + token, mixed_row(mixed, token));
  }

  void save_history() const {
    const int kept = spec_.conv_width - 1;
    for_each_segment([&](int source, int local, int count, int) {
      for (int age = 0; age < kept; ++age) {
        std::memcpy(run_.state + age * layout_.channels + local,
                    conv_input(run_.tokens - kept + age, source, local), count * sizeof(float));
      }
    });
  }

  // Some columns of one value head.
  void recur_block(int first, float* mixed, int head, int first_column, int end_column) const {
    const int index = value_head(head);
    const int tokens = block_tokens(first);
    Gates gates[kDeltaBlockTokens];
    for (int token = 0; token < tokens; ++token) {
      const float* row = run_.projected + (first + token) * stride_;
      const float step = softplus(row[spec_.a_offset() + index] + layer_.dt_bias[index]);
      gates[token] = {.decay = std::exp(layer_.rates[index] * step),
                      .beta = 1 / (1 + std::exp(-row[spec_.b_offset() + index]))};
      prefetch(row + spec_.z_offset() + index * spec_.value_dim, spec_.value_dim);
    }
    for (int tile = first_column; tile < end_column; tile += kTileWidth) {
      const size_t column = head * layout_.value_stride + tile;
      recur(run_.state + layout_.history_floats + column * spec_.key_dim, spec_.key_dim, layout_,
            layout_.value_offset(head) + tile, mixed, gates, tokens);
    }
  }

  // The gated norm.
  void finish_block(int first, float* mixed, int head) const {
    const int dim = spec_.value_dim;
    const int column = value_head(head) * dim;
    for (int token = 0; token < block_tokens(first); ++token) {
      const ptrdiff_t row = first + token;
      float* normed = mixed_row(mixed, token) + layout_.value_offset(head);
      rms_norm(normed, layer_.norm, dim, spec_.norm_eps, normed);
      swiglu(run_.projected + row * stride_ + spec_.z_offset() + column, normed, dim,
             run_.out + row * spec_.output_width() + column);
    }
  }

  const DeltaRun& run_;
  const DeltaLayer& layer_;
  const DeltaSpec& spec_;
  Layout layout_;
  ptrdiff_t stride_;
};

}  // namespace

size_t delta_state_floats(const DeltaSpec& spec) {
  const Layout layout(spec);
  return layout.history_floats +
         static_cast<size_t>(layout.value_heads) * layout.value_stride * spec.key_dim;
}

int delta_channels(const DeltaSpec& spec) { return Layout(spec).channels; }

void gated_delta(const DeltaRun& run) { KeyHead(run).run(); }

int delta_tiles(const DeltaSpec& spec) {
  const Layout layout(spec);
  return layout.value_heads * layout.value_stride / kTileWidth;
}

void delta_mix(const DeltaRun& run, int block) {
  KeyHead(run).mix_stage(block * kDeltaBlockTokens);
}

void delta_recur(const DeltaRun& run, int tile) { KeyHead(run).recur_stage(tile); }

void delta_finish(const DeltaRun& run, int block) {
  KeyHead(run).finish_stage(block * kDeltaBlockTokens);
}

}  // namespace sluice::cpu::SLUICE_ISA
