#pragma once

// How tokens travel to experts on other ranks.

#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// A token's row on the way to its experts. Elements come first, and then the scales.
enum class WireFormat {
  kBf16,
  kInt8,   // `quantize_int8`, and an FP32 scale
  kFp8,    // E4M3, and an FP32 scale
  kMxFp8,  // E4M3, and an E8M0 scale for every 32
  kMxFp4,  // E2M1, the even element in the low nibble, and an E8M0 scale for every 32
};

inline constexpr std::array kWireFormats = {WireFormat::kBf16, WireFormat::kInt8, WireFormat::kFp8,
                                            WireFormat::kMxFp8, WireFormat::kMxFp4};

// As the `dispatch_dtype` option spells it.
std::string_view wire_name(WireFormat format);

// Elements are padded with zeros to a multiple of 32.
constexpr size_t wire_row_bytes(WireFormat format, int cols) {
  const size_t blocks = (cols + 31) / 32;
  switch (format) {
    case WireFormat::kBf16:
      return 64 * blocks;
    case WireFormat::kMxFp8:
      return 33 * blocks;
    case WireFormat::kMxFp4:
      return 17 * blocks;
    default:
      return 32 * blocks + sizeof(float);
  }
}

enum class DispatchMode {
  kNormal,      // counts go first, so each expert can start as soon as its own rows are in
  kLowLatency,  // rows go at once, with no counts
};

// As the `dispatch_mode` option spells it.
std::string_view mode_name(DispatchMode mode);

// The most tokens of other ranks that a rank takes in one round.
inline constexpr int kMaxRemoteTokens = 2048;

// The routed experts of one layer that each rank holds. An expert may have several copies.
struct Placement {
  // Runs of near-equal length. With more ranks than experts, some get none.
  static Placement contiguous(int experts, int ranks);

  int ranks() const { return static_cast<int>(experts_of_rank.size()); }
  int max_local_experts() const;  // of any rank
  // Where `rank` sends each expert's tokens: to its own copy, or else to one that its number picks.
  std::vector<int> owners_seen_from(int rank, int experts) const;

  bool operator==(const Placement&) const = default;

  std::vector<std::vector<int>> experts_of_rank;
};

struct MoePlan {
  bool fused = true;
  std::optional<DispatchMode> mode;  // unset: chosen for each step
  int low_latency_rows = 32;
  // With a vendor's operators: the most tokens of a rank in one fused or normal exchange, and
  // whether low latency is an all-gather rather than Dispatch and Combine.
  int round_rows = 0;
  bool gathers_small_steps = false;
  WireFormat normal_wire = WireFormat::kBf16;
  WireFormat low_latency_wire = WireFormat::kBf16;
  bool lossy = false;                 // whether the wire changes results
  std::string expert_format;          // "w8a8", another dtype's name, or "mixed"
  std::vector<Placement> placements;  // one for each MoE layer

  // `max_rank_rows` is the largest token count of any rank in the step, so all ranks agree.
  DispatchMode mode_for(int max_rank_rows) const {
    return mode.value_or(max_rank_rows <= low_latency_rows ? DispatchMode::kLowLatency
                                                           : DispatchMode::kNormal);
  }
  WireFormat wire_for(DispatchMode step_mode) const {
    return step_mode == DispatchMode::kNormal ? normal_wire : low_latency_wire;
  }
};

// By the dotted name of a field of the plan's JSON.
using Reasons = std::map<std::string, std::string>;

}  // namespace sluice
