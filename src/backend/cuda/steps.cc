#include "backend/cuda/steps.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"

namespace sluice::cuda {
namespace {

constexpr int kMaxRecordedRows = 64;

struct StepArrays {
  StepArrays(BumpAllocator& allocator, int rows, int outputs, int sequences)
      : row_info(allocator.take<RowInfo>(rows)),
        output_rows(allocator.take<int32_t>(outputs)),
        sequence_info(allocator.take<SequenceInfo>(sequences)),
        chunk_info(allocator.take<ChunkInfo>(max_chunks(rows))),
        lists(allocator.take<int32_t>(0)) {}

  RowInfo* row_info;
  int32_t* output_rows;
  SequenceInfo* sequence_info;
  ChunkInfo* chunk_info;
  int32_t* lists;  // last, since its length varies
};

size_t largest_step_bytes(const Limits& limits) {
  BumpAllocator size;
  StepArrays(size, limits.max_batched_tokens, limits.max_outputs, limits.max_sequences);
  const size_t pages = ceil_div(limits.max_model_len, kPageTokens);
  size.take<int32_t>(pages * limits.max_sequences + size_t{2} * limits.max_batched_tokens);
  return size.used();
}

// Returns how many chunks it wrote.
int cut_into_chunks(const Step& step, int index, ChunkInfo* chunks) {
  const StepSequence& sequence = step.sequences[index];
  const int first_position = step.positions[sequence.first_row];
  if (!is_chunked(sequence.rows, static_cast<int>(sequence.state_writes.size))) return 0;
  int count = 0;
  int done = 0;
  for (const StateWrite& write : step.state_writes_of(sequence)) {
    for (const int end = write.position - first_position + 1; done < end;) {
      const int rows = std::min(kChunkTokens, end - done);
      chunks[count++] = {index, sequence.first_row + done, rows,
                         done + rows == end ? write.slot : -1};
      done += rows;
    }
  }
  return count;
}

// Each sequence gets a share of the multiprocessors that matches its share of the work.
void split_attention(const Gpu& gpu, std::span<SequenceInfo> sequences, StepView& view) {
  int64_t work = 0;
  for (const SequenceInfo& sequence : sequences)
    work += int64_t{ceil_div(sequence.rows, kAttentionTileRows)} * sequence.pages();
  work = std::max<int64_t>(work, 1);
  int splits = 0;
  int split_rows = 0;
  for (SequenceInfo& sequence : sequences) {
    const auto share = static_cast<int>(int64_t{sequence.pages()} * gpu.multiprocessors / work);
    sequence.splits = std::clamp(share, 1, std::min(kMaxAttentionSplits, sequence.pages()));
    sequence.first_split = std::exchange(splits, splits + sequence.splits);
    sequence.first_split_row =
        std::exchange(split_rows, split_rows + sequence.splits * sequence.rows);
  }
  view.max_splits =
      std::min(view.sequences * kMaxAttentionSplits, view.sequences + gpu.multiprocessors);
  view.max_split_rows = max_split_rows(gpu, view.rows, view.rows - view.sequences + 1);
}

}  // namespace

StepUploader::StepUploader(const Context& context)
    : context_(context), memory_(largest_step_bytes(context.limits())) {
  for (Staging& staging : stagings_) staging.memory = PinnedMemory(memory_.bytes());
}

StepView StepUploader::upload(const Step& step) {
  std::swap(stagings_[0], stagings_[1]);
  const Staging& staging = stagings_[0];
  context_.wait(staging.copied);
  const auto sequences = static_cast<int>(step.sequences.size());
  BumpAllocator host(staging.memory.data());
  const StepArrays arrays(host, step.rows(), step.outputs(), sequences);
  std::ranges::copy(step.output_rows, arrays.output_rows);
  StepView view = {.rows = step.rows(),
                   .max_rank_rows = step.max_rank_rows,
                   .outputs = step.outputs(),
                   .sequences = sequences,
                   .last_tokens = context_.last_tokens()};
  int32_t listed = 0;
  for (int index = 0; index < sequences; ++index) {
    const StepSequence& sequence = step.sequences[index];
    const int32_t first_position = step.positions[sequence.first_row];
    const int32_t pages =
        std::min(step.last_key(sequence.first_row + sequence.rows - 1) / kPageTokens + 1,
                 static_cast<int32_t>(sequence.pages.size));
    const int chunks = cut_into_chunks(step, index, arrays.chunk_info + view.chunks);
    arrays.sequence_info[index] = {
        .first_row = sequence.first_row,
        .rows = sequence.rows,
        .first_position = first_position,
        .stored_keys = step.stored_keys,
        .read_slot = sequence.has_initial_state ? sequence.read_slot : -1,
        .first_page = listed,
        .first_write = listed + pages,
        .writes = static_cast<int32_t>(sequence.state_writes.size),
        .first_chunk = view.chunks,
        .chunks = chunks};
    view.chunks += chunks;
    view.chunked_sequences += chunks > 0 ? 1 : 0;
    for (const int32_t page : step.pages_of(sequence).first(pages)) arrays.lists[listed++] = page;
    for (const StateWrite& write : step.state_writes_of(sequence)) {
      arrays.lists[listed++] = write.position - first_position;
      arrays.lists[listed++] = write.slot;
    }
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const auto [time, height, width] = step.rotary_positions[row];
      arrays.row_info[row] = {step.tokens[row],
                              step.positions[row],
                              time,
                              height,
                              width,
                              index,
                              step.hidden_rows.empty() ? 0 : step.hidden_rows[row]};
    }
  }
  split_attention(context_.gpu(), std::span(arrays.sequence_info, sequences), view);
  check(
      cudaMemcpyAsync(memory_.data(), staging.memory.data(), host.used() + sizeof(int32_t) * listed,
                      cudaMemcpyHostToDevice, context_.gpu().stream),
      "copying a step");
  context_.record(staging.copied);

  BumpAllocator device(memory_.data());
  const StepArrays copied(device, step.rows(), step.outputs(), sequences);
  view.row_info = copied.row_info;
  view.output_rows = copied.output_rows;
  view.sequence_info = copied.sequence_info;
  view.chunk_info = copied.chunk_info;
  view.lists = copied.lists;
  return view;
}

void GraphCache::run(const void* graph_key, const StepView& step, FunctionRef<void()> launch_all) {
  const bool recurs = std::max(step.rows, step.max_rank_rows) <= kMaxRecordedRows &&
                      step.outputs == step.rows && step.chunks == 0;
  if (graph_key == nullptr || !recurs) return launch_all();
  const std::tuple key(graph_key, context_.scratch_bytes(), step.rows, step.max_rank_rows,
                       step.sequences);
  auto found = std::ranges::find(graphs_, key, &Entry::key);
  if (found == graphs_.end()) {
    if (graphs_.size() == capacity_) graphs_.pop_back();
    found = graphs_.insert(graphs_.begin(), {key, record(launch_all)});
  }
  graphs_.splice(graphs_.begin(), graphs_, found);
  check(cudaGraphLaunch(found->graph.get(), context_.gpu().stream), "launching a graph");
}

Graph GraphCache::record(FunctionRef<void()> launch_all) const {
  using Recording = Resource<cudaGraph_t, cudaGraphDestroy>;
  cudaStream_t stream = context_.gpu().stream;
  cudaGraph_t nodes = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "recording a graph");
  try {
    launch_all();
  } catch (...) {
    cudaStreamEndCapture(stream, &nodes);
    const Recording discarded(nodes);
    throw;
  }
  check(cudaStreamEndCapture(stream, &nodes), "recording a graph");
  const Recording recording(nodes);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, nodes, 0), "building a graph");
  return Graph(graph);
}

}  // namespace sluice::cuda
