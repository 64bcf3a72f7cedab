#include "backend/ascend/delta_tables.h"

#include <algorithm>

#include "backend/ascend/features.h"
#include "base/numbers.h"

namespace sluice::ascend {
namespace {

// Shorter runs take a few recurrent launches, which they can share with their neighbours.
constexpr int kMinChunkedRows = 32;

int working_slot(const Step& step, const StepSequence& sequence) {
  return step.state_writes_of(sequence).back().slot;
}

// The rows of the sequence that come before this write.
int rows_before(const Step& step, const StepSequence& sequence, const StateWrite& write) {
  return write.position - step.positions[sequence.first_row] + 1;
}

// Consecutive rows of one sequence.
struct Piece {
  int first_row;
  int rows;
  int slot;
  int snapshot_slot;  // `slot` if there is none to take

  bool is_chunked() const { return rows > RecurrenceTables::kMaxTokens; }
};

std::vector<Piece> cut_into_pieces(const Step& step, bool chunks) {
  std::vector<Piece> pieces;
  for (const StepSequence& sequence : step.sequences) {
    const int slot = working_slot(step, sequence);
    int done = 0;
    for (const StateWrite& write : step.state_writes_of(sequence)) {
      for (const int end = rows_before(step, sequence, write); done < end;) {
        const bool whole = chunks && end - done >= kMinChunkedRows;
        const int rows = whole ? end - done : std::min(end - done, RecurrenceTables::kMaxTokens);
        pieces.push_back({sequence.first_row + done, rows, slot, slot});
        done += rows;
      }
      pieces.back().snapshot_slot = write.slot;
    }
  }
  return pieces;
}

// The operator runs its sequences side by side, so two pieces of one cannot share a launch.
size_t launch_size(std::span<const Piece> pieces, int max_rows) {
  if (pieces.front().is_chunked()) return 1;
  size_t size = 1;
  for (int rows = pieces.front().rows; size < pieces.size(); ++size) {
    const Piece& next = pieces[size];
    rows += next.rows;
    if (next.is_chunked() || next.slot == pieces[size - 1].slot || rows > max_rows) break;
  }
  return size;
}

// Many small arrays that reach the device in one copy.
class JoinedTable {
 public:
  void add(const std::vector<int32_t>& values, Tensor& view) {
    entries_.push_back({&view, std::ssize(values_), std::ssize(values)});
    values_.insert(values_.end(), values.begin(), values.end());
    values_.resize(round_up<size_t>(values_.size(), 8));
  }

  void upload(Context& context) const {
    const Tensor all = context.table(values_);
    for (const Entry& entry : entries_) *entry.view = all.rows(entry.first, entry.count);
  }

 private:
  struct Entry {
    Tensor* view;
    int64_t first;
    int64_t count;
  };

  std::vector<int32_t> values_;
  std::vector<Entry> entries_;
};

}  // namespace

ConvTables::ConvTables(Context& context, const DeltaSpec& spec, const Step& step) {
  JoinedTable table;
  const int past = spec.conv_width - 1;
  const int first_input = past * static_cast<int>(step.sequences.size());
  std::vector<int32_t> history_rows, tap_rows, saved_rows, slot_rows;
  for (const StepSequence& sequence : step.sequences) {
    const int history_end = static_cast<int>(history_rows.size()) + past;
    // A negative token is from before the step.
    const auto row_of = [&](int token) {
      return token + (token < 0 ? history_end : first_input + sequence.first_row);
    };
    const int slot = sequence.has_initial_state ? sequence.read_slot : spare_slot(context);
    for (int tap = 0; tap < past; ++tap) history_rows.push_back(slot * past + tap);
    for (int token = 0; token < sequence.rows; ++token) {
      for (int tap = 0; tap <= past; ++tap) tap_rows.push_back(row_of(token - past + tap));
    }
    for (const StateWrite& write : step.state_writes_of(sequence)) {
      for (int tap = 0; tap < past; ++tap) {
        saved_rows.push_back(row_of(rows_before(step, sequence, write) - past + tap));
        slot_rows.push_back(write.slot * past + tap);
      }
    }
  }
  table.add(history_rows, history);
  table.add(tap_rows, taps);
  table.add(saved_rows, saved);
  table.add(slot_rows, saved_to);
  table.upload(context);
  taps = taps.split(0, step.rows());
  saved_to = saved_to.split(0, saved_to.size());
}

RecurrenceTables::RecurrenceTables(Context& context, const DeltaSpec& spec, const Step& step) {
  for (const StepSequence& sequence : step.sequences) {
    const int from = sequence.has_initial_state ? sequence.read_slot : kZeroState;
    if (from != working_slot(step, sequence))
      beginnings.push_back({from, working_slot(step, sequence)});
  }

  const bool recurs = context.has(feature::kRecurrentRule);
  const bool chunks = context.has(feature::kChunkedRule) && spec.value_heads <= 64 &&
                      std::max(spec.key_dim, spec.value_dim) <= 128;
  const std::vector<Piece> pieces = cut_into_pieces(step, chunks);
  runs.reserve(pieces.size());  // the table points into them
  JoinedTable table;
  for (std::span rest = pieces; !rest.empty();) {
    const std::span<const Piece> together =
        rest.first(recurs ? launch_size(rest, slot_count(context)) : 1);
    rest = rest.subspan(together.size());
    Run& run = runs.emplace_back();
    run.first_row = together.front().first_row;
    std::vector<int32_t> lengths, slots;
    for (const Piece& piece : together) {
      run.rows += piece.rows;
      lengths.push_back(piece.rows);
      // The operator stores the state after every token, and begins from the slot of the last
      // "accepted" one. With all accepted, only the last store need go to the sequence's slot.
      slots.insert(slots.end(), piece.rows - 1, spare_slot(context));
      slots.push_back(piece.slot);
      if (piece.snapshot_slot != piece.slot)
        run.snapshots.push_back({piece.slot, piece.snapshot_slot});
    }
    run.way = together.front().is_chunked() ? Way::kChunked
              : recurs                      ? Way::kRecurrent
                                            : Way::kElementwise;
    run.slot = together.front().slot;
    table.add(slots, run.slots);
    table.add(lengths, run.lengths);
  }
  table.upload(context);
}

}  // namespace sluice::ascend
