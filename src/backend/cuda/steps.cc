#include "backend/cuda/steps.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice::cuda {
namespace {

constexpr int kMaxRecordedRows = 64;
constexpr size_t kMaxGraphs = 128;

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

}  // namespace

StepUploader::StepUploader(const Context& context)
    : context_(context), staged_(largest_step_bytes(context.limits())), memory_(staged_.bytes()) {}

StepView StepUploader::upload(const Step& step) {
  context_.synchronize();  // the previous step's copy may not have happened yet
  const auto sequences = static_cast<int>(step.sequences.size());
  BumpAllocator host(staged_.data());
  const StepArrays arrays(host, step.rows(), step.outputs(), sequences);
  std::ranges::copy(step.output_rows, arrays.output_rows);
  StepView view = {.rows = step.rows(),
                   .max_rank_rows = step.max_rank_rows,
                   .outputs = step.outputs(),
                   .sequences = sequences};
  int32_t listed = 0;
  for (int index = 0; index < sequences; ++index) {
    const StepSequence& sequence = step.sequences[index];
    const int32_t first_position = step.positions[sequence.first_row];
    const int32_t pages = std::min(ceil_div(first_position + sequence.rows, kPageTokens),
                                   static_cast<int32_t>(sequence.pages.size));
    const int chunks = cut_into_chunks(step, index, arrays.chunk_info + view.chunks);
    arrays.sequence_info[index] = {
        .first_row = sequence.first_row,
        .rows = sequence.rows,
        .first_position = first_position,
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
      arrays.row_info[row] = {step.tokens[row], step.positions[row], step.rotary_positions[row],
                              index, step.hidden_rows.empty() ? 0 : step.hidden_rows[row]};
    }
  }
  check(cudaMemcpyAsync(memory_.data(), staged_.data(), host.used() + sizeof(int32_t) * listed,
                        cudaMemcpyHostToDevice, context_.gpu().stream),
        "copying a step");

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
  auto found = graphs_.find(key);
  if (found == graphs_.end()) {
    if (graphs_.size() == kMaxGraphs) return launch_all();
    found = graphs_.emplace(key, record(launch_all)).first;
  }
  check(cudaGraphLaunch(found->second.get(), context_.gpu().stream), "launching a graph");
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
