#pragma once

// What the host and sluice's own kernels agree on. The kernels are a library of their own, which
// CANN's compiler builds as C++17. They take device addresses as numbers.

#include <cstdint>

namespace sluice::ascend::kernels {

using Address = uint64_t;

inline constexpr int kMaxRanks = 16;
inline constexpr int kMaxPhysicalExperts = 1024;  // on all ranks, copies included
inline constexpr int kMaxPairsPerCore = 4096;     // of a token and an expert, that one core sends
inline constexpr int kWaves = 8;                  // groups of a rank's experts that signal together

// The 32-bit counters at the start of a window, each in a cache line of its own.
inline constexpr int kSignalBytes = 128;
enum Signal : int {
  kCounted,   // cores that have counted their pairs
  kReturned,  // pieces of results that have come home
  kFinished,  // cores
  kArrived,   // this and the next three count a wave's rows, times their blocks of columns
  kGateUpDone = kArrived + kWaves,
  kHiddenDone = kGateUpDone + kWaves,
  kDownDone = kHiddenDone + kWaves,
  kEpoch = kDownDone + kWaves,  // launches so far. A launch clears the counters before this one.
  kFailed,                      // not 0 once a wait has passed its deadline
  kCountsFrom,                  // by rank: the epoch after the one whose counts it has sent
  kSignals = kCountsFrom + kMaxRanks,
};

// Offsets into the memory that the other ranks write to. `capacity` rows can arrive.
struct WindowLayout {
  uint64_t counts;   // int32 [the epoch's parity, kMaxRanks, kMaxPhysicalExperts]
  uint64_t rows;     // [capacity, hidden], by local expert and then by rank
  uint64_t scales;   // f32 [capacity], of INT8 rows
  uint64_t origins;  // int32 [capacity]: pair * kMaxRanks + rank
  uint64_t results;  // bf16 [this rank's pairs, hidden], unweighted
};

// residual += scale * the weighted sum of each token's experts. Every rank launches it together.
struct MoeLaunch {
  Address windows[kMaxRanks];
  WindowLayout window;
  uint64_t timeout_ticks;
  int32_t rank;
  int32_t ranks;
  int32_t tokens;
  int32_t top_k;
  int32_t experts;
  int32_t local_experts;
  int32_t hidden;  // this and `width` are padded to multiples of 32
  int32_t width;
  int32_t residual_cols;
  int32_t is_int8;
  float scale;

  Address x;               // bf16 [tokens, hidden]
  Address expert_ids;      // int32 [tokens, top_k]
  Address weights;         // f32 [tokens, top_k]
  Address physical_ids;    // int32 [experts]: rank * local_experts + the place there
  Address residual;        // f32 [tokens, residual_cols]
  Address gate_up;         // [local_experts, 2 * width, hidden]
  Address gate_up_scales;  // f32 [local_experts, 2 * width]
  Address down;            // [local_experts, hidden, width]
  Address down_scales;     // f32 [local_experts, hidden]

  // Scratch memory. Sums are int32 or f32.
  Address core_counts;    // int32 [vector cores, kMaxPhysicalExperts]
  Address codes;          // int8 [tokens, hidden]
  Address gate_up_sums;   // [capacity, 2 * width]
  Address hidden_rows;    // [capacity, width]
  Address hidden_scales;  // f32 [capacity]
  Address down_sums;      // [capacity, hidden]
};

inline constexpr int kConvWidth = 4;
inline constexpr int kMaxDeltaDim = 128;  // and the most value heads
inline constexpr int kChunkTokens = 64;

// Every member of these three is an int32.
struct DeltaSequence {
  int32_t first_row;
  int32_t rows;
  int32_t read_slot;
  int32_t first_write;
  int32_t writes;
  int32_t first_chunk;
  int32_t chunks;  // none if it goes token by token
};

struct DeltaWrite {
  int32_t row;  // of the step, after which the state is saved
  int32_t slot;
};

struct DeltaChunk {
  int32_t first_row;
  int32_t rows;
  int32_t slot;  // for the state after it
};

// What one value head of one chunk hands from stage to stage. delta_chunks.h names the matrices.
struct ChunkMatrices {
  float attention[kChunkTokens][kChunkTokens];
  float solver[kChunkTokens][kChunkTokens];
  float state_solver[kChunkTokens][kChunkTokens];
  float whole_decay[kChunkTokens][kChunkTokens];
  float queries[kChunkTokens][kMaxDeltaDim];
  float keys_by_dim[kMaxDeltaDim][kChunkTokens];
  float values_by_dim[kMaxDeltaDim][kChunkTokens];
};

// In order. A step with no chunks needs neither kDots nor kSolve.
enum DeltaStage : int { kConvolve, kDots, kSolve, kScan, kGatedNorm };

struct DeltaLaunch {
  int32_t stage;
  int32_t rows;
  int32_t sequences;
  int32_t chunks;
  int32_t key_heads;
  int32_t value_heads;
  int32_t key_dim;
  int32_t value_dim;
  int32_t channels;
  int32_t projected_cols;
  float query_scale;
  float norm_eps;

  Address sequence_table;
  Address write_table;
  Address chunk_table;
  Address projected;   // bf16 [rows, q | k | v | z | b | a]
  Address taps;        // f32 [kConvWidth, channels]
  Address dt_bias;     // f32 [value_heads]
  Address decay_rate;  // f32 [value_heads]: -exp(A_log)
  Address norm;        // f32 [value_dim]
  Address patterns;    // f32 [identity | lower triangle, kChunkTokens, kChunkTokens]
  Address histories;   // bf16 [slots, kConvWidth - 1, channels]
  Address states;      // f32 [slots, value_heads, value_dim, key_dim]
  Address out;         // bf16 [rows, value_heads, value_dim]

  // Scratch memory, all f32.
  Address mixed;     // [rows, channels]: convolved, with queries and keys at their lengths
  Address gates;     // [beta | log decay | decay, value_heads, rows]
  Address dots;      // [chunks, key_heads, q.k | k.k, kChunkTokens, kChunkTokens]
  Address matrices;  // ChunkMatrices [chunks, value_heads]
  Address updates;   // [cube cores, 2, kMaxDeltaDim, kChunkTokens]
  Address results;   // [rows, value_heads, value_dim]
};

// What the library's `sluice_ascend_kernels()` points to. A block is a cube core and two vector
// cores.
struct Library {
  void (*launch_moe)(const MoeLaunch& launch, uint32_t blocks, void* stream);
  void (*launch_delta)(const DeltaLaunch& launch, uint32_t blocks, void* stream);
};

}  // namespace sluice::ascend::kernels
