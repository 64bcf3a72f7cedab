#pragma once

// Tiles for the formats of block_formats.h. A few rows decode the weights as they go. More have a
// run of blocks expanded to bytes in L1 first, so that their tiles need not know the format. The
// arithmetic is the same either way.

#include <algorithm>

#include "backend/cpu/kernels/block_formats.h"
#include "backend/cpu/kernels/tiles.h"

namespace sluice::cpu::SLUICE_ISA {

// For the inputs that are summed together, a weight is its code's value * scale + offset.
struct PartScales {
  Floats scales[kPanelVectors];
  Floats offsets[kPanelVectors];
  Floats scaled_sums[kPanelVectors];  // of the codes' values, which meet asymmetric inputs' offset
};

// Sets `scaled_sums` for a part of a block of 8-bit codes, whose scales are known.
template <typename Format>
SLUICE_INLINE void sum_codes(const std::byte* block, int part, PartScales& out) {
  constexpr int kQuads = kBlockQuads / Format::Products::kParts;
  SLUICE_UNROLL_IF_TUNED
  for (int v = 0; v < kPanelVectors; ++v) {
    const auto codes = [&](int quad) __attribute__((always_inline)) {
      return Format::Codes::decode(block, part * kQuads + quad, v);
    };
#if defined(SLUICE_PLAIN_AVX2)
    __m256i pairs = _mm256_setzero_si256();
    SLUICE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      pairs = _mm256_add_epi16(
          pairs, _mm256_maddubs_epi16(_mm256_set1_epi8(1), bits_as<__m256i>(codes(quad))));
    }
    const auto sums = bits_as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
    Words biased{};
    SLUICE_UNROLL_IF_TUNED
    for (int quad = 0; quad < kQuads; ++quad)
      biased = dot_byte_quads(biased, codes(quad), Words{} + 0x01010101);
    const Ints sums = bits_as<Ints>(biased) - 4 * kQuads * Format::Codes::kOffset;
#endif
    out.scaled_sums[v] = __builtin_convertvector(sums, Floats) * out.scales[v];
  }
}

// Walks the spans of a panel.
template <typename Format>
class SpanReader {
 public:
  SLUICE_INLINE explicit SpanReader(const PanelProduct& product)
      : scaling_(product.scaling), next_(product.weights) {}

  // Returns the block's codes.
  SLUICE_INLINE const std::byte* next_block() {
    if (cols_left_ == 0) enter_span();
    cols_left_ -= kScaleBlock;
    return std::exchange(next_, next_ + kBlockSteps * kPanelStepBytes<Format>);
  }

  // Of the next part of that block.
  SLUICE_INLINE void read_scales(PartScales& out) {
    if (scaling_.offsets == Offsets::kMins) {
      constexpr float kCodeOffset = 1 << (Format::Codes::kBits - 1);
      if (scaling_.subgroup == 0) {
        return fill(
            out, [&](int v) { return scales_[v]; },
            [&](int v, Floats scale) { return mul_add(scale, splat(kCodeOffset), -offsets_[v]); });
      }
      const std::byte* both = std::exchange(multipliers_, multipliers_ + 2 * kPanelWidth);
      return fill(
          out, [&](int v) { return scales_[v] * from_int8(load<Bytes>(both + v * kLanes)); },
          [&](int v, Floats scale) {
            const Floats multiplier = from_int8(load<Bytes>(both + kPanelWidth + v * kLanes));
            return mul_add(scale, splat(kCodeOffset), -(offsets_[v] * multiplier));
          });
    }
    if (scaling_.subgroup > 0) {
      const std::byte* multipliers = std::exchange(multipliers_, multipliers_ + kPanelWidth);
      const bool is_e4m3 = Format::kFactor != 1 && scaling_.subtype == ScaleType::kE4m3;
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto bits = load<Bytes>(multipliers + v * kLanes);
        out.scales[v] = scales_[v] * (is_e4m3 ? from_e4m3(bits) : from_int8(bits));
      }
    } else if (scaling_.offsets == Offsets::kZeroPoints) {
      fill(
          out, [&](int v) { return scales_[v]; },
          [&](int v, Floats scale) { return -offsets_[v] * scale; });
    } else {
      SLUICE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) out.scales[v] = scales_[v];
    }
  }

 private:
  template <typename ScaleOf, typename OffsetOf>
  static SLUICE_INLINE void fill(PartScales& out, ScaleOf scale_of, OffsetOf offset_of) {
    SLUICE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats scale = scale_of(v);
      out.offsets[v] = offset_of(v, scale);
      out.scales[v] = scale;
    }
  }

  SLUICE_INLINE void enter_span() {
    cols_left_ = span_cols(scaling_);
    if (scaling_.group == 0) return static_cast<void>(std::ranges::fill(scales_, splat(1)));
    multipliers_ = load_scales(scaling_.type, next_, scales_);
    if (scaling_.offsets != Offsets::kNone)
      multipliers_ = load_scales(scaling_.type_at(1), multipliers_, offsets_);
    const int subgroups = scaling_.subgroup > 0 ? cols_left_ / kPartCols : 0;
    next_ = multipliers_ + subgroups * scaling_.per_subgroup() * kPanelWidth;
  }

  static constexpr int kPartCols = kScaleBlock / Format::Products::kParts;

  Floats scales_[kPanelVectors];
  Floats offsets_[kPanelVectors];  // mins or zero points
  const Scaling& scaling_;
  const std::byte* next_;
  const std::byte* multipliers_ = nullptr;
  int cols_left_ = 0;
};

SLUICE_INLINE const InputBlock* input_blocks(const PanelProduct& product, int row) {
  return reinterpret_cast<const InputBlock*>(product.inputs[row] + product.input_offset);
}

// Adds one row's sums of a part of a block to V vectors of its totals.
template <typename Products, bool kHasOffsets, int V>
SLUICE_INLINE void add_to_totals(const typename Products::Sum (&sums)[V], const InputBlock& inputs,
                                 int part, const PartScales& weights, int first_vector,
                                 float* totals) {
  const Floats input_scale = splat(inputs.scale);
  const Floats input_total = splat(Products::terms(inputs, part).total);
  SLUICE_UNROLL
  for (int v = 0; v < V; ++v) {
    const int vector = first_vector + v;
    Floats total = load(totals + vector * kLanes);
    if constexpr (kHasOffsets) total = mul_add(weights.offsets[vector], input_total, total);
    if constexpr (Products::kIsAsymmetric)
      total = mul_add(weights.scaled_sums[vector], splat(inputs.offset), total);
    store(Products::add_scaled(total, sums[v], weights.scales[vector], input_scale),
          totals + vector * kLanes);
  }
}

// `codes_of(quad, vector)` gives decoded codes, and `scales_of(part)` their PartScales.
template <typename Products, int R, int V, typename CodesOf, typename ScalesOf>
SLUICE_INLINE void multiply_block(const InputBlock* const (&rows)[R], int block, int first_vector,
                                  bool has_offsets, float* totals, CodesOf codes_of,
                                  ScalesOf scales_of) {
  constexpr int kPartQuads = kBlockQuads / Products::kParts;
  SLUICE_UNROLL_IF_TUNED
  for (int part = 0; part < Products::kParts; ++part) {
    typename Products::Sum sums[R][V];
    RowPointers<R> inputs;
    SLUICE_UNROLL
    for (int r = 0; r < R; ++r) {
      inputs[r] = reinterpret_cast<const std::byte*>(rows[r][block].codes);
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v)
        sums[r][v] = bits_as<typename Products::Sum>(
            splat_word(&Products::terms(rows[r][block], part).start));
    }
    SLUICE_UNROLL_IF_TUNED
    for (int index = 0; index < kPartQuads; ++index) {
      const int quad = part * kPartQuads + index;
      Words vectors[V];
      SLUICE_UNROLL
      for (int v = 0; v < V; ++v) vectors[v] = codes_of(quad, first_vector + v);
      add_dot_products(sums, vectors, inputs, 4 * quad, Products::dot);
    }
    const PartScales& scales = scales_of(part);
    const auto add_rows = [&](auto with_offsets) __attribute__((always_inline)) {
      SLUICE_UNROLL
      for (int r = 0; r < R; ++r) {
        add_to_totals<Products, with_offsets>(sums[r], rows[r][block], part, scales, first_vector,
                                              totals + r * kPanelWidth);
      }
    };
    has_offsets ? add_rows(std::true_type()) : add_rows(std::false_type());
  }
}

// Calls `add(totals)` with the totals of R rows. If `kInRegisters`, those are a copy that the
// compiler keeps there, since to store them after every block can take as long as its products.
template <int R, bool kInRegisters, typename Add>
SLUICE_INLINE void with_totals(const PanelProduct& product, int first_row, Add add) {
  float* const place = product.sums + first_row * kPanelWidth;
  if constexpr (kInRegisters) {
    Floats copy[R * kPanelVectors];
    SLUICE_UNROLL
    for (int i = 0; i < R * kPanelVectors; ++i) copy[i] = load(place + i * kLanes);
    add(reinterpret_cast<float*>(copy));
    SLUICE_UNROLL
    for (int i = 0; i < R * kPanelVectors; ++i) store(copy[i], place + i * kLanes);
  } else {
    add(place);
  }
}

// `rows` rows, up to R, across the whole panel.
template <typename Format, int R>
__attribute__((noinline)) void multiply_packed(const PanelProduct& product, int first_row, int rows,
                                               Prefetch prefetch) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_packed<Format, R - 1>(product, first_row, rows, prefetch);
  }
  // Enough for four bytes of scales with every block.
  constexpr int kLines = ceil_div(kPanelWidth * 4 * (Format::Codes::kBits + 1), 64);
  const typename Format::Codes codes(product.scaling);
  const InputBlock* inputs[R];
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) inputs[r] = input_blocks(product, first_row + r);
  const bool has_offsets = product.scaling.offsets != Offsets::kNone;
  SpanReader<Format> reader(product);
  PartScales scales{};
  const auto add_blocks = [&](float* totals) __attribute__((always_inline)) {
    for (int block = 0; block < product.k_steps / kBlockSteps; ++block) {
      const std::byte* packed = reader.next_block();
      multiply_block<typename Format::Products, R, kPanelVectors>(
          inputs, block, 0, has_offsets, totals,
          [&](int quad, int vector) __attribute__((always_inline)) {
            if (vector == 0) prefetch.stream<kLines, kBlockQuads>(quad);
            return codes.decode(opaque(packed), quad, vector);
          },
          [&]([[maybe_unused]] int part) __attribute__((always_inline))->const PartScales& {
            reader.read_scales(scales);
            if constexpr (Format::Products::kIsAsymmetric)
              sum_codes<Format>(opaque(packed), part, scales);
            return scales;
          });
    }
  };
  with_totals<R, (kHas32Registers && R <= 2)>(product, first_row, add_blocks);
}

// Consecutive blocks of a panel, few enough to stay in L1.
template <int kParts>
struct ExpandedRun {
  static constexpr int kMaxBlocks = 8;

  struct Block {
    Words codes[kBlockQuads][kPanelVectors];
    PartScales scales[kParts];
  };

  int first = 0;
  int count = 0;
  Block blocks[kMaxBlocks];
};

// With `kSigned`, the codes lose their offset.
template <typename Format, bool kSigned>
__attribute__((noinline)) void expand(SpanReader<Format>& reader, const Scaling& scaling,
                                      ExpandedRun<Format::Products::kParts>& run,
                                      Prefetch& prefetch) {
  using UnsignedBytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  constexpr uint8_t kOffset = kSigned ? Format::Codes::kOffset : 0;
  const typename Format::Codes codes(scaling);
  for (int index = 0; index < run.count; ++index) {
    auto& block = run.blocks[index];
    prefetch.advance();
    const std::byte* packed = reader.next_block();
    for (int part = 0; part < Format::Products::kParts; ++part) {
      reader.read_scales(block.scales[part]);
      if constexpr (Format::Products::kIsAsymmetric)
        sum_codes<Format>(packed, part, block.scales[part]);
    }
    SLUICE_UNROLL_IF_TUNED
    for (int v = 0; v < kPanelVectors; ++v) {
      Words quads[kBlockQuads];
      SLUICE_UNROLL_IF_TUNED
      for (int quad = 0; quad < kBlockQuads; ++quad) quads[quad] = codes.decode(packed, quad, v);
      SLUICE_UNROLL_IF_TUNED
      for (int quad = 0; quad < kBlockQuads; ++quad)
        block.codes[quad][v] = bits_as<Words>(bits_as<UnsignedBytes>(quads[quad]) - kOffset);
    }
  }
}

// With 32 registers, a tile spans the panel and holds its totals beside its sums. With 16, it takes
// half of the panel at a time, and its totals stay in memory.
inline constexpr int kExpandedTileRows = kHas32Registers ? 3 : 6;

// `rows` rows, from half of kExpandedTileRows to R, across the whole panel.
template <typename Products, int R = kExpandedTileRows>
__attribute__((noinline)) void multiply_expanded(const PanelProduct& product,
                                                 const ExpandedRun<Products::kParts>& run,
                                                 int first_row, int rows, Prefetch& prefetch) {
  if constexpr (R > ceil_div(kExpandedTileRows, 2)) {
    if (rows < R)
      return multiply_expanded<Products, R - 1>(product, run, first_row, rows, prefetch);
  }
  constexpr int kVectors = kHas32Registers ? kPanelVectors : kPanelVectors / 2;
  const InputBlock* inputs[R];
  SLUICE_UNROLL
  for (int r = 0; r < R; ++r) inputs[r] = input_blocks(product, first_row + r) + run.first;
  const bool has_offsets = product.scaling.offsets != Offsets::kNone;
  Prefetch ahead = prefetch;
  const auto add_blocks = [&](float* totals) __attribute__((always_inline)) {
    for (int index = 0, count = run.count; index < count; ++index) {
      const auto& block = run.blocks[index];
      ahead.advance();
#pragma GCC unroll 1
      for (int first = 0; first < kPanelVectors; first += kVectors) {
        multiply_block<Products, R, kVectors>(
            inputs, index, first, has_offsets, kHas32Registers ? totals : opaque(totals),
            [&](int quad, int vector)
                __attribute__((always_inline)) { return block.codes[quad][vector]; },
            [&](int part) __attribute__((always_inline))->const PartScales& {
              return block.scales[part];
            });
      }
    }
  };
  with_totals<R, kHas32Registers>(product, first_row, add_blocks);
  prefetch = ahead;
}

// Calls `multiply(run, prefetch)` for each run. It makes `passes` passes over the run's blocks.
template <typename Format, bool kSigned, typename Multiply>
SLUICE_INLINE void for_each_run(const PanelProduct& product, int passes, Multiply multiply) {
  const int blocks = product.k_steps / kBlockSteps;
  Prefetch prefetch = {product.upcoming,
                       ceil_div<size_t>(block_bytes<Format>(product.scaling), 1 + passes)};
  SpanReader<Format> reader(product);
  ExpandedRun<Format::Products::kParts> run;
  for (; run.first < blocks; run.first += run.count) {
    run.count = std::min(run.kMaxBlocks, blocks - run.first);
    expand<Format, kSigned>(reader, product.scaling, run, prefetch);
    multiply(run, prefetch);
  }
}

// Adds to the product's sums.
template <typename Format>
void multiply_blocks(const PanelProduct& product) {
  using Products = typename Format::Products;
  constexpr bool kIsCheapToDecode = Format::Codes::kBits <= 5 && Products::kParts == 1;
  constexpr int kMaxPackedRows = kIsCheapToDecode ? kTuning.packed_block_rows : 2;
  if (product.rows <= kMaxPackedRows) {
    constexpr int kTileRows = std::min(kMaxPackedRows, 5);
    const RowTiles tiles(product.rows, kTileRows);
    Prefetch prefetch = {product.upcoming, block_bytes<Format>(product.scaling) / tiles.count};
    return tiles.for_each([&](int first_row, int rows) {
      multiply_packed<Format, kTileRows>(product, first_row, rows, prefetch);
      prefetch.next += prefetch.bytes_per_round * (product.k_steps / kRoundSteps);
    });
  }
  const RowTiles tiles(product.rows, kExpandedTileRows);
  for_each_run<Format, false>(product, tiles.count, [&](const auto& run, Prefetch& prefetch) {
    tiles.for_each([&](int first_row, int rows) {
      multiply_expanded<Products>(product, run, first_row, rows, prefetch);
    });
  });
}

}  // namespace sluice::cpu::SLUICE_ISA
