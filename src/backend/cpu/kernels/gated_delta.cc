// Gated DeltaNet for one key head: the convolution, the delta rule and the gated norm.

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels/delta_rule.h"
#include "backend/cpu/kernels/entry_points.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

using delta::kTileWidth;
using delta::kWindow;

// Every strip of the state finds the overlaps of the keys anew, so it is not made narrower.
constexpr int kStripTiles = 64 / kTileWidth;
constexpr int kPrefetchTokens = 4;
constexpr float kL2NormEps = 1e-6F;

// A key head's channels are [q | k | the v of each of its value heads], each padded to whole tiles.
// Its state is, in order:
//   the convolution's history            [width - 1, channels]
//   how many tokens the open window has  [1], then their decays [value heads, kWindow], and padding
//   their keys                           [kWindow, key_stride]
//   for each tile, their deltas and S    [tiles, kWindow + rows, kTileWidth]
struct Layout {
  explicit Layout(const DeltaSpec& spec)
      : value_heads(spec.value_heads / spec.key_heads),
        rows(round_up(spec.key_dim, delta::kBlockRows)),
        key_stride(round_up(spec.key_dim, kTileWidth)),
        value_stride(round_up(spec.value_dim, kTileWidth)),
        channels(2 * key_stride + value_heads * value_stride),
        tiles(value_heads * value_stride / kTileWidth),
        count_offset(static_cast<size_t>(spec.conv_width - 1) * channels),
        keys_offset(count_offset + round_up(1 + value_heads * kWindow, kLanes)) {}

  int value_offset(int head) const { return 2 * key_stride + head * value_stride; }
  size_t decays_offset(int head) const { return count_offset + 1 + head * kWindow; }
  size_t tile_offset(size_t tile) const {
    return keys_offset + kWindow * key_stride + tile * (kWindow + rows) * kTileWidth;
  }

  int value_heads;
  int rows;
  int key_stride;
  int value_stride;
  int channels;
  int tiles;
  size_t count_offset;
  size_t keys_offset;
};

// The tokens of a run that fall into one window, which has `done` from earlier runs.
struct Stretch {
  int first;
  int tokens;
  int done;
};

void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i, 0, 2);
}

void l2_normalize(float* row, int cols, float gain) {
  const float factor = gain / std::sqrt(sum_of_squares(row, cols) + kL2NormEps);
  for (int i = 0; i < cols; i += kLanes) store(load(row + i) * factor, row + i);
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
    for (Stretch stretch = first_stretch(); stretch.tokens > 0; stretch = after(stretch)) {
      mix_tokens(stretch.first, stretch.tokens, run_.mixed);
      recur(stretch, run_.mixed, 0, layout_.tiles);
      finish_tokens(stretch.first, stretch.tokens, run_.mixed);
      if (after(stretch).tokens == 0) save_window(stretch, run_.mixed);
    }
    save_history();
  }

  void mix_stage(int first) const {
    mix_tokens(first, block_tokens(first), mixed_row(run_.mixed, first));
  }

  void recur_stage(int strip) const {
    const int first_tile = strip * kStripTiles;
    const int end_tile = std::min(first_tile + kStripTiles, layout_.tiles);
    for (Stretch stretch = first_stretch(); stretch.tokens > 0; stretch = after(stretch))
      recur(stretch, mixed_row(run_.mixed, stretch.first), first_tile, end_tile);
  }

  void finish_stage(int first) const {
    finish_tokens(first, block_tokens(first), mixed_row(run_.mixed, first));
    if (first > 0) return;
    Stretch last = first_stretch();
    while (after(last).tokens > 0) last = after(last);
    save_window(last, mixed_row(run_.mixed, last.first));
    save_history();
  }

 private:
  Stretch first_stretch() const {
    const auto done = static_cast<int>(run_.state[layout_.count_offset]);
    return {.first = 0, .tokens = std::min(kWindow - done, run_.tokens), .done = done};
  }
  Stretch after(Stretch stretch) const {
    const int first = stretch.first + stretch.tokens;
    return {.first = first, .tokens = std::min(kWindow, run_.tokens - first), .done = 0};
  }

  float* mixed_row(float* mixed, int token) const {
    return mixed + static_cast<size_t>(token) * layout_.channels;
  }
  float* saved_key(int token) const {
    return run_.state + layout_.keys_offset + token * layout_.key_stride;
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
      for (int first = 0; first < padded; first += kTileWidth) {
        delta::TileRow sums = {};
        const auto add_taps = [&](int rest) __attribute__((always_inline)) {
          for (int tap = 0; tap < width; ++tap) {
            SLUICE_UNROLL
            for (int v = 0, i = 0; v < delta::kTileVectors; ++v, i += kLanes) {
              sums[v] = mul_add(load(taps + tap * tap_stride + first + i, rest - i),
                                load(inputs[tap] + first + i, rest - i), sums[v]);
            }
          }
        };
        // A whole tile's loads need no checks.
        count - first >= kTileWidth ? add_taps(kTileWidth) : add_taps(count - first);
        silu_in_place(sums);
        SLUICE_UNROLL
        for (int v = 0; v < delta::kTileVectors; ++v)
          store(sums[v], mixed + local + first + v * kLanes);
      }
    });
    l2_normalize(mixed, spec_.key_dim, 1 / std::sqrt(static_cast<float>(spec_.key_dim)));
    l2_normalize(mixed + layout_.key_stride, spec_.key_dim, 1);
  }

  void mix_tokens(int first, int tokens, float* mixed) const {
    for (int token = 0; token < tokens; ++token) mix(first + token, mixed_row(mixed, token));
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

  delta::Gates gates_of(Stretch stretch, int head) const {
    const int index = value_head(head);
    delta::Gates gates = {};
    for (int n = 0; n < stretch.tokens; ++n) {
      const float* row = run_.projected + (stretch.first + n) * stride_;
      gates.decays[stretch.done + n] = row[spec_.a_offset() + index] + layer_.dt_bias[index];
      gates.betas[stretch.done + n] = row[spec_.b_offset() + index];
    }
    for (int t = 0; t < kWindow; t += kLanes) {
      const int count = kWindow - t;
      const Floats steps = softplus(load(gates.decays + t, count));
      store(exp(steps * layer_.rates[index]), gates.decays + t, count);
      store(sigmoid(load(gates.betas + t, count)), gates.betas + t, count);
    }
    std::copy_n(run_.state + layout_.decays_offset(head), stretch.done, gates.decays);
    return gates;
  }

  delta::Window window_of(Stretch stretch, float* mixed) const {
    delta::Window window;
    window.done = stretch.done;
    window.end = stretch.done + stretch.tokens;
    window.rows = layout_.rows;
    for (int t = 0; t < window.done; ++t) window.keys[t] = saved_key(t);
    for (int t = window.done; t < window.end; ++t) {
      window.queries[t] = mixed_row(mixed, t - window.done);
      window.keys[t] = window.queries[t] + layout_.key_stride;
    }
    window.find_overlaps();
    return window;
  }

  // Replaces these tiles of each token's v with its output. The next run's window is not touched.
  void recur(Stretch stretch, float* mixed, int first_tile, int end_tile) const {
    const delta::Window window = window_of(stretch, mixed);
    const int head_tiles = layout_.value_stride / kTileWidth;
    for (int tile = first_tile; tile < end_tile;) {
      const int head = tile / head_tiles;
      for (int n = 0; n < stretch.tokens; ++n)
        prefetch(z_of(stretch.first + n, head), spec_.value_dim);
      const delta::Gates gates = gates_of(stretch, head);
      const delta::ValueHead rule(window, gates);
      for (; tile < std::min(end_tile, (head + 1) * head_tiles); ++tile) {
        float* deltas = run_.state + layout_.tile_offset(tile);
        rule.run_tile(deltas + kWindow * kTileWidth, deltas,
                      mixed + layout_.value_offset(0) + tile * kTileWidth, layout_.channels);
      }
    }
  }

  // Keeps what the next run needs of this run's last window, if that is still open.
  void save_window(Stretch stretch, float* mixed) const {
    const int count = (stretch.done + stretch.tokens) % kWindow;
    run_.state[layout_.count_offset] = static_cast<float>(count);
    for (int t = stretch.done; t < count; ++t) {
      const float* key = mixed_row(mixed, t - stretch.done) + layout_.key_stride;
      std::copy_n(key, layout_.key_stride, saved_key(t));
    }
    for (int head = 0; head < layout_.value_heads; ++head)
      std::copy_n(gates_of(stretch, head).decays, count, run_.state + layout_.decays_offset(head));
  }

  const float* z_of(int token, int head) const {
    return run_.projected + token * stride_ + spec_.z_offset() + value_head(head) * spec_.value_dim;
  }

  // The gated norm.
  void finish_tokens(int first, int tokens, float* mixed) const {
    const int dim = spec_.value_dim;
    for (int token = first; token < first + tokens; ++token, mixed += layout_.channels) {
      float* out = run_.out + static_cast<ptrdiff_t>(token) * spec_.output_width();
      for (int head = 0; head < layout_.value_heads; ++head) {
        float* normed = mixed + layout_.value_offset(head);
        rms_norm(normed, layer_.norm, dim, spec_.norm_eps, normed);
        float* gated = out + value_head(head) * dim;
        spec_.sigmoid_gate ? sigmoid_gate(z_of(token, head), normed, dim, /*adds=*/false, gated)
                           : swiglu(z_of(token, head), normed, dim, gated);
      }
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
  return layout.tile_offset(layout.tiles);
}

void copy_delta_state(const float* from, size_t floats, float* to) {
#if defined(__AVX2__)
  // Ordinary stores would first read what they replace.
  for (size_t i = 0; i < floats; i += 8) _mm256_stream_ps(to + i, _mm256_load_ps(from + i));
  _mm_sfence();
#else
  std::copy_n(from, floats, to);
#endif
}

int delta_channels(const DeltaSpec& spec) { return Layout(spec).channels; }

void gated_delta(const DeltaRun& run) { KeyHead(run).run(); }

int delta_strips(const DeltaSpec& spec) { return ceil_div(Layout(spec).tiles, kStripTiles); }

void delta_mix(const DeltaRun& run, int block) {
  KeyHead(run).mix_stage(block * kDeltaBlockTokens);
}

void delta_recur(const DeltaRun& run, int strip) { KeyHead(run).recur_stage(strip); }

void delta_finish(const DeltaRun& run, int block) {
  KeyHead(run).finish_stage(block * kDeltaBlockTokens);
}

}  // namespace sluice::cpu::SLUICE_ISA
