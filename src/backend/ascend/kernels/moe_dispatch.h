#pragma once

// Steps 1 and 2 of moe_protocol.h. Each vector core sends a run of the rank's tokens.

#include "backend/ascend/kernels/moe_protocol.h"
#include "backend/ascend/kernels/moe_rows.h"

namespace sluice::ascend::kernels {

template <typename T>
class Dispatch {
 public:
  AICORE Dispatch(const MoeLaunch& launch, const Windows& windows, const Input& input,
                  const Output& output)
      : launch_(launch),
        windows_(windows),
        input_(input),
        output_(output),
        experts_(launch.ranks * launch.local_experts),
        tokens_per_core_(blocks_of(launch.tokens > 0 ? launch.tokens : 1, vector_cores())),
        senders_(blocks_of(launch.tokens, tokens_per_core_)),
        first_token_(vector_index() * tokens_per_core_),
        tokens_(lesser(tokens_per_core_, launch.tokens - first_token_)) {}

  AICORE bool run() {
    if (tokens_ > 0) count_pairs();
    if (vector_index() < launch_.ranks && !share_totals()) return false;
    if (tokens_ > 0 && kIsInt8) quantize_tokens();
    if (!windows_.await_counts()) return false;
    if (tokens_ <= 0) return true;
    find_places();
    const Relay relay(1);
    for (int wave = 0; wave < kWaves; ++wave) send_wave(wave, relay);
    return true;
  }

 private:
  using Relay = Handoff<PIPE_MTE2, PIPE_MTE3>;
  static constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;
  static constexpr int kBatchRows = 16;
  static constexpr int kPieceBytes = 2 * ub::kBlockBytes / kBatchRows;

  // int32 arrays in the unified buffer, by physical expert.
  static constexpr uint32_t kArrayBytes = kMaxPhysicalExperts * 4;
  static constexpr uint32_t kOwnCounts = ub::kEnd;
  static constexpr uint32_t kLastPair = kOwnCounts + kArrayBytes;  // the head of a list
  static constexpr uint32_t kPlaces = kLastPair + kArrayBytes;
  static constexpr uint32_t kTotals = kPlaces + kArrayBytes;
  static constexpr uint32_t kSharedTotals = kTotals + kArrayBytes;
  // By this core's pair, and by its token.
  static constexpr uint32_t kEarlierPair = kSharedTotals + kArrayBytes;
  static constexpr uint32_t kTokenScales = kEarlierPair + kMaxPairsPerCore * 4;
  // For each row of a batch, its scale and its origin, each in 32 bytes since a store needs that.
  static constexpr uint32_t kNotes = kTokenScales + kMaxPairsPerCore * 4;
  static_assert(kNotes + kBatchRows * 64 <= kUnifiedBytes);

  struct BatchRow {
    int pair;  // among this core's
    int rank;
    int place;
  };

  static AICORE int32_t entry(uint32_t array, int index) {
    return read_local<int32_t>(array + 4 * index);
  }
  static AICORE void set_entry(uint32_t array, int index, int32_t value) {
    write_local(array + 4 * index, value);
  }
  AICORE auto by_expert(uint32_t array) const {
    return row_at<kMaxPhysicalExperts, int32_t>(array, experts_);
  }
  AICORE Matrix<int32_t> core_counts() const { return {launch_.core_counts, kMaxPhysicalExperts}; }

  // It also links each expert's pairs into a list.
  AICORE void count_pairs() const {
    fill(by_expert(kOwnCounts), 0);
    const int pairs = tokens_ * launch_.top_k;
    const Address ids = launch_.expert_ids + 4ULL * first_token_ * launch_.top_k;
    refresh(ids, 4ULL * pairs);
    refresh(launch_.physical_ids, 4ULL * launch_.experts);
    order<PIPE_V, PIPE_S>();
    for (int pair = 0; pair < pairs; ++pair) {
      const auto id = read_global<uint32_t>(ids + 4ULL * pair) % launch_.experts;
      const auto expert = read_global<int32_t>(launch_.physical_ids + 4ULL * id);
      set_entry(kOwnCounts, expert, entry(kOwnCounts, expert) + 1);
      set_entry(kEarlierPair, pair, entry(kLastPair, expert));
      set_entry(kLastPair, expert, pair);
    }
    order<PIPE_S, PIPE_MTE3>();
    store(core_counts().at(vector_index()), by_expert(kOwnCounts));
    barrier<PIPE_ALL>();
    windows_.add(launch_.rank, kCounted, 1);
  }

  AICORE void add_counts(uint32_t array, Matrix<int32_t> counts, int rows) const {
    for (int row = 0; row < rows; row += kBlockRows) {
      for (int col = 0; col < experts_; col += kBlockCols) {
        const int cols = lesser(kBlockCols, experts_ - col);
        const int count = lesser(kBlockRows, rows - row);
        const auto totals = row_at<kBlockCols, int32_t>(array + 4 * col, cols);
        input_.acquire();
        load(block_at<int32_t>(ub::kInputs, count, cols), counts.at(row, col));
        input_.publish();
        for (int index = 0; index < count; ++index)
          add(totals, totals,
              row_at<kBlockCols, int32_t>(ub::kInputs + index * kBlockCols * 4, cols));
        input_.release();
      }
    }
  }

  // Core r tells rank r.
  AICORE bool share_totals() const {
    if (!windows_.await_total(kCounted, senders_)) return false;
    fill(by_expert(kSharedTotals), 0);
    add_counts(kSharedTotals, core_counts(), senders_);
    order<PIPE_V, PIPE_MTE3>();
    for (int rank = vector_index(); rank < launch_.ranks; rank += vector_cores())
      store(windows_.counts_on(rank).at(launch_.rank), by_expert(kSharedTotals));
    barrier<PIPE_ALL>();
    for (int rank = vector_index(); rank < launch_.ranks; rank += vector_cores())
      windows_.set(rank, kCountsFrom + launch_.rank, windows_.next_epoch());
    return true;
  }

  AICORE void quantize_tokens() const {
    const Matrix<bfloat16_t> x = {launch_.x, launch_.hidden};
    const Matrix<int8_t> codes = {launch_.codes, launch_.hidden};
    for (int token = 0; token < tokens_; token += kBlockRows) {
      quantize_rows(StoredRows{input_, x.at(first_token_ + token)}, output_,
                    lesser(kBlockRows, tokens_ - token), codes.at(first_token_ + token),
                    kTokenScales + 4 * token);
    }
  }

  // In an expert's rows, this core's follow those of earlier ranks and of earlier cores.
  AICORE void find_places() const {
    const Matrix<int32_t> rank_counts = windows_.counts_on(launch_.rank);
    fill(by_expert(kPlaces), 0);
    fill(by_expert(kTotals), 0);
    add_counts(kPlaces, rank_counts, launch_.rank);
    add_counts(kPlaces, core_counts(), vector_index());
    add_counts(kTotals, rank_counts, launch_.ranks);
    barrier<PIPE_ALL>();
    for (int expert = 0, start = 0; expert < experts_; ++expert) {
      if (expert % launch_.local_experts == 0) start = 0;
      set_entry(kPlaces, expert, entry(kPlaces, expert) + start);
      start += entry(kTotals, expert);
    }
  }

  // Ranks begin with different destinations, so as not to share a link.
  AICORE void send_wave(int wave, const Relay& relay) const {
    BatchRow batch[kBatchRows];
    int sent[kMaxRanks] = {};
    int size = 0;
    const int first = first_of_wave(launch_, wave);
    const int count = first_of_wave(launch_, wave + 1) - first;
    for (int turn = 1; turn <= launch_.ranks; ++turn) {
      const int rank = (launch_.rank + turn) % launch_.ranks;
      for (int expert = rank * launch_.local_experts + first, end = expert + count; expert < end;
           ++expert) {
        const int pairs = entry(kOwnCounts, expert);
        sent[rank] += pairs;
        for (int index = 0; index < pairs; ++index) {
          const int pair = index == 0 ? entry(kLastPair, expert)
                                      : entry(kEarlierPair, batch[(size - 1) % kBatchRows].pair);
          batch[size++ % kBatchRows] = {pair, rank, entry(kPlaces, expert) + index};
          if (size % kBatchRows == 0) send_batch(batch, kBatchRows, relay);
        }
      }
    }
    if (size == 0) return;
    if (size % kBatchRows > 0) send_batch(batch, size % kBatchRows, relay);
    barrier<PIPE_ALL>();
    for (int rank = 0; rank < launch_.ranks; ++rank)
      windows_.add(rank, kArrived + wave, sent[rank]);
  }

  AICORE void send_batch(const BatchRow* batch, int size, const Relay& relay) const {
    const WindowLayout& layout = launch_.window;
    const int row_bytes = launch_.hidden * sizeof(T);
    const Matrix<int8_t> tokens = {kIsInt8 ? launch_.codes : launch_.x, row_bytes};
    for (int byte = 0; byte < row_bytes; byte += kPieceBytes) {
      const int bytes = lesser(kPieceBytes, row_bytes - byte);
      relay.acquire();
      for (int row = 0; row < size; ++row)
        load(piece(row, bytes), tokens.at(first_token_ + batch[row].pair / launch_.top_k, byte));
      relay.publish();
      for (int row = 0; row < size; ++row) {
        const Matrix<int8_t> rows = {launch_.windows[batch[row].rank] + layout.rows, row_bytes};
        store(rows.at(batch[row].place, byte), piece(row, bytes));
      }
      relay.release();
    }

    order<PIPE_MTE3, PIPE_S>();
    for (int row = 0; row < size; ++row) {
      const int pair = first_token_ * launch_.top_k + batch[row].pair;
      write_local<int32_t>(kNotes + 64 * row, pair * kMaxRanks + launch_.rank);
      if (kIsInt8)
        set_entry(kNotes, 16 * row + 8, entry(kTokenScales, batch[row].pair / launch_.top_k));
    }
    order<PIPE_S, PIPE_MTE3>(1);
    for (int row = 0; row < size; ++row) {
      const Address place = launch_.windows[batch[row].rank] + 4ULL * batch[row].place;
      store(Matrix<int32_t>{place + layout.origins, 1}, row_at<8, int32_t>(kNotes + 64 * row, 1));
      if (kIsInt8)
        store(Matrix<float>{place + layout.scales, 1}, row_at<8>(kNotes + 64 * row + 32, 1));
    }
  }

  static AICORE auto piece(int row, int bytes) {
    return row_at<kPieceBytes, int8_t>(ub::kInputs + row * kPieceBytes, bytes);
  }

  const MoeLaunch& launch_;
  const Windows& windows_;
  const Input& input_;
  const Output& output_;
  int experts_;  // physical, on all ranks
  int tokens_per_core_;
  int senders_;  // the cores that have tokens
  int first_token_;
  int tokens_;
};

}  // namespace sluice::ascend::kernels
