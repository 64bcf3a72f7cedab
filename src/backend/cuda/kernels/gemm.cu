// The one matrix kernel, for dense layers and for experts. A block stays for many tasks, and its
// warps have fixed jobs: one fetches weights, two gather rows, one writes notes on the tasks, and
// the warpgroups multiply. Weights are the left operand, so few rows waste little.

#include <algorithm>

#include "backend/cuda/kernels/gemm_epilogue.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace sluice::cuda {
namespace {

constexpr int kMaxStages = 8;
constexpr int kNotes = 2;
constexpr int kGatherThreads = 2 * kWarp;
constexpr int kChunksPerLine = kLineBytes / kChunkBytes;

template <int kOutputs, int kRows>
class GemmBlock {
 public:
  static constexpr int kSlabs = kOutputs / kTileRows;
  static constexpr int kWarpgroups = kSlabs > 1 ? 2 : 1;
  static constexpr int kOwnSlabs = kSlabs / kWarpgroups;
  static constexpr int kMultiplyWarps = 4 * kWarpgroups;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = kWarpgroups == 1 ? 3 : 1;
  static constexpr int kStageBytes = (kOutputs + kRows) * kLineBytes;

  // Follows the stages in shared memory.
  struct Control {
    TaskNote<kRows> notes[kNotes];
    uint64_t stage_filled[kMaxStages];
    uint64_t stage_freed[kMaxStages];
    uint64_t note_written[kNotes];
    uint64_t note_used[kNotes];
    int finished_tiles;
  };

  __device__ GemmBlock(const Gemm& gemm, int stages)
      : gemm_(gemm),
        stages_(stages),
        control_(*reinterpret_cast<Control*>(ptx::dynamic_shared() + stages * kStageBytes)) {}

  __device__ void run() {
    if (thread_index() == 0) init_barriers();
    ptx::fence_async_proxy();
    __syncthreads();
    const int job = warp_index() - kMultiplyWarps;
    if (job < 0) {
      multiply_all();
    } else if (job == 0) {
      fetch_weights();
    } else if (job == 1) {
      write_notes();
    } else {
      gather_rows();
    }
  }

 private:
  __device__ void init_barriers() {
    for (int stage = 0; stage < stages_; ++stage) {
      ptx::barrier_init(&control_.stage_filled[stage], arrivals_per_fetch() + kGatherThreads);
      ptx::barrier_init(&control_.stage_freed[stage], kMultiplyWarps);
    }
    for (int note = 0; note < kNotes; ++note) {
      ptx::barrier_init(&control_.note_written[note], kWarp);
      ptx::barrier_init(&control_.note_used[note], kMultiplyWarps);
    }
  }

  __device__ char* weights_of_stage() const {
    return ptx::dynamic_shared() + stage_.index * kStageBytes;
  }
  __device__ char* rows_of_stage() const { return weights_of_stage() + kSlabs * kTileBytes; }
  __device__ void await_free_stage() const {
    ptx::barrier_wait(&control_.stage_freed[stage_.index], stage_.parity ^ 1);
  }
  __device__ bool tasks_are_known() const {
    return gemm_.groups == nullptr || gemm_.groups_are_ready;
  }

  // Weights depend on no other kernel, so the first stages fill while the previous one still runs.
  __device__ void fetch_weights() {
    if (!tasks_are_known()) ptx::await_prior_kernels();
    bool is_first = tasks_are_known();
    for_each_task<kSlabs, kRows>(gemm_, [&](const GemmTask& task) {
      const int64_t slab_bytes = int64_t{task.matrix.lines} * kTileBytes;
      const int slabs = min(kSlabs, task.matrix.slabs() - task.first_slab);
      const char* tiles =
          task.matrix.tiles + task.first_slab * slab_bytes + task.first_line * kTileBytes;
#pragma unroll 1
      for (int line = 0; line < task.lines; ++line, stage_.advance(stages_)) {
        if (kSlabs == 1 && is_first && line >= stages_ && lane_index() == 0)
          ptx::prefetch_bulk(tiles + line * kTileBytes, (task.lines - line) * kTileBytes);
        is_first = is_first && line < stages_;
        await_free_stage();
        fetch_tiles(weights_of_stage(), tiles + line * kTileBytes, kTileBytes, slabs, slab_bytes,
                    &control_.stage_filled[stage_.index]);
      }
      is_first = false;
    });
    if (!ptx::on_hopper()) ptx::wait_for_copies();
  }

  // Places past a task's rows keep what they held; their sums are never stored.
  __device__ void gather_rows() {
    constexpr int kRowsAtOnce = kGatherThreads / kChunksPerLine;
    const int first_row = thread_index() % kGatherThreads / kChunksPerLine;
    const int byte = thread_index() % kChunksPerLine * kChunkBytes;
    if (!tasks_are_known()) ptx::await_prior_kernels();
    for_each_task<kSlabs, kRows>(gemm_, [&](const GemmTask& task) {
      const char* sources[kRows / kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
        const int row = min(first_row + i * kRowsAtOnce, task.rows - 1);
        const int source = entry_of(gemm_, task, row) / gemm_.entries_per_row;
        sources[i] = task.matrix.int8 ? reinterpret_cast<const char*>(gemm_.in.codes[source])
                                      : reinterpret_cast<const char*>(gemm_.in.values[source]);
      }
      ptx::await_prior_kernels();
#pragma unroll 1
      for (int line = 0; line < task.lines; ++line, stage_.advance(stages_)) {
        await_free_stage();
        char* const target = rows_of_stage() + offset_in_tile(first_row, byte);
        const int offset = (task.first_line + line) * kLineBytes + byte;
#pragma unroll
        for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
          if (first_row + i * kRowsAtOnce < task.rows)
            ptx::copy_async(target + i * kRowsAtOnce * kLineBytes, sources[i] + offset);
        }
        ptx::barrier_arrive_after_copies(&control_.stage_filled[stage_.index]);
      }
    });
    ptx::wait_for_copies();
  }

  __device__ char* result_of(const GemmTask& task, int entry) const {
    if (gemm_.epilogue == Epilogue::kSwiglu && !task.requantize)
      return reinterpret_cast<char*>(gemm_.hidden.values[entry]);
    const int split_rows = gemm_.groups == nullptr ? task.group * gemm_.rows : 0;
    const int64_t row = entry % gemm_.entries_per_result + split_rows;
    const int value_bytes = gemm_.epilogue == Epilogue::kBf16 ? 2 : 4;
    return static_cast<char*>(gemm_.results[entry / gemm_.entries_per_result]) +
           row * padded_cols(gemm_.result_cols) * value_bytes;
  }

  __device__ void write_notes() {
    // In this order, the next kernel may read early whatever this one may read.
    ptx::await_prior_kernels();
    ptx::let_next_kernel_start();
    RingCursor place;
    const auto write = [&](const GemmTask& task) {
      ptx::barrier_wait(&control_.note_used[place.index], place.parity ^ 1);
      TaskNote<kRows>& note = control_.notes[place.index];
      if (lane_index() == 0) note.task = task;
      for (int row = lane_index(); row < task.rows; row += kWarp) {
        const int entry = entry_of(gemm_, task, row);
        note.entries[row] = entry;
        note.results[row] = result_of(task, entry);
        note.scales[row] = task.matrix.int8 ? gemm_.in.scales[entry / gemm_.entries_per_row] : 1;
      }
      ptx::barrier_arrive(&control_.note_written[place.index]);
      place.advance(kNotes);
    };
    for_each_task<kSlabs, kRows>(gemm_, write);
    write(GemmTask{});
  }

  __device__ void multiply_all() {
    for (RingCursor place;; place.advance(kNotes)) {
      ptx::barrier_wait(&control_.note_written[place.index], place.parity);
      const TaskNote<kRows>& note = control_.notes[place.index];
      if (note.task.rows == 0) return;
      multiply_and_store(note);
      if (note.task.requantize && ends_its_group(note.task))
        requantize_group<kWarpgroups == 1 ? 2 : 4>(gemm_, note, kMultiplyWarps);
      __syncwarp();
      if (lane_index() == 0) ptx::barrier_arrive(&control_.note_used[place.index]);
    }
  }

  __device__ static int first_own_slab() { return thread_index() / kWarpgroup * kOwnSlabs; }

  __device__ void multiply_and_store(const TaskNote<kRows>& note) {
    const MatrixView& matrix = note.task.matrix;
    float2 scales[kOwnSlabs];
    for (int i = 0; i < kOwnSlabs; ++i)
      scales[i] = load_pair(matrix, matrix.scales, note.task.first_slab + first_own_slab() + i);
    float sums[kOwnSlabs][kRows / 2];
    matrix.int8 ? multiply<int32_t>(note.task.lines, sums) : multiply<float>(note.task.lines, sums);
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i)
      store_sums(gemm_, sums[i], note, note.task.first_slab + first_own_slab() + i, scales[i]);
  }

  template <typename T>
  __device__ void multiply(int lines, float (&results)[kOwnSlabs][kRows / 2]) {
    T sums[kOwnSlabs][kRows / 2] = {};
    int held = -1;  // the stage whose products may still be running
    const auto free_held = [&] {
      if (held >= 0 && lane_index() == 0) ptx::barrier_arrive(&control_.stage_freed[held]);
    };
#pragma unroll 1
    for (; lines > 0; --lines, stage_.advance(stages_)) {
      ptx::barrier_wait(&control_.stage_filled[stage_.index], stage_.parity);
      ptx::fence_async_proxy();
      const char* weights = weights_of_stage() + first_own_slab() * kTileBytes;
      begin_products(sums);
#pragma unroll
      for (int i = 0; i < kOwnSlabs; ++i)
        add_product(sums[i], weights + i * kTileBytes, rows_of_stage());
      commit_products();
      await_products<1>(sums);
      free_held();
      held = stage_.index;
    }
    await_products<0>(sums);
    free_held();
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
#pragma unroll
      for (int j = 0; j < kRows / 2; ++j) results[i][j] = static_cast<float>(sums[i][j]);
    }
  }

  __device__ bool ends_its_group(const GemmTask& task) const {
    ptx::sync_threads(1, kMultiplyWarps * kWarp);
    if (thread_index() == 0) {
      __threadfence();
      control_.finished_tiles = atomicAdd(&gemm_.finished_tiles[task.group], 1) + 1;
      __threadfence();
    }
    ptx::sync_threads(1, kMultiplyWarps * kWarp);
    return control_.finished_tiles == ceil_div(task.matrix.slabs(), kSlabs);
  }

  const Gemm& gemm_;
  const int stages_;
  Control& control_;
  RingCursor stage_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocksPerMultiprocessor)
    gemm_kernel(const __grid_constant__ Gemm gemm, int stages) {
  Block(gemm, stages).run();
}

template <int kShape>
void run_if_shaped(const Gpu& gpu, const Gemm& gemm) {
  using Block = GemmBlock<kGemmShapes[kShape].outputs, kGemmShapes[kShape].rows>;
  if (gemm.shape != kGemmShapes[kShape]) return;
  // Several small blocks leave room for the short kernels that run between GEMMs.
  constexpr int kBlocks = Block::kBlocksPerMultiprocessor;
  constexpr int kControlBytes = sizeof(typename Block::Control);
  const int budget = kBlocks == 1 ? gpu.shared_bytes : gpu.shared_bytes * 7 / 8 / kBlocks;
  const int stages = std::clamp((budget - kControlBytes) / Block::kStageBytes, 2, kMaxStages);
  const int tasks =
      gemm.groups != nullptr ? gemm.most_groups * gemm.column_tiles : dense_task_count(gemm);
  const Grid grid = {.blocks = dim3(std::min(tasks, kBlocks * gpu.multiprocessors)),
                     .threads = Block::kThreads,
                     .shared_bytes = stages * Block::kStageBytes + kControlBytes};
  if (tasks > 0) launch(gpu, gemm_kernel<Block>, grid, gemm, stages);
}

}  // namespace

void run_gemm(const Gpu& gpu, const Gemm& gemm) {
  [&]<int... kShapes>(std::integer_sequence<int, kShapes...>) {
    (run_if_shaped<kShapes>(gpu, gemm), ...);
  }
  (std::make_integer_sequence<int, std::size(kGemmShapes)>());
}

GemmShape largest_gemm_shape(const Gpu& gpu) {
  constexpr int kLeastStages = 3;
  const bool fits = gpu.shared_bytes > kLeastStages * GemmBlock<256, 128>::kStageBytes + (8 << 10);
  return fits ? GemmShape{256, 128} : GemmShape{128, 128};
}

}  // namespace sluice::cuda
