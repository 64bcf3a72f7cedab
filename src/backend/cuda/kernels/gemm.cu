// The one matrix kernel, for dense layers and for experts. A block stays for many tasks, and its
// warps have fixed jobs: one fetches weights, two gather rows, one writes notes on the tasks, and
// the warpgroups multiply. Weights are the left operand, so few rows waste little.

#include <algorithm>

#include "backend/cuda/kernels/gemm_epilogue.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace sluice::cuda {
namespace {

constexpr int kMinStages = 4;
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
  };

  __device__ GemmBlock(const Gemm& gemm, int stages)
      : gemm_(gemm),
        stages_(stages),
        control_(*reinterpret_cast<Control*>(ptx::dynamic_shared() + stages * kStageBytes)) {}

  __device__ void run() {
    if (thread_index() == 0) init_barriers();
    ptx::fence_async_proxy();
    __syncthreads();
    const int job = warp_ - kMultiplyWarps;
    if (job < 0) {
      if constexpr (kOwnSlabs > 1) ptx::claim_registers<216>();
      return multiply_all();
    }
    if constexpr (kOwnSlabs > 1) ptx::keep_only_registers<72>();
    if (job == 0) {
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
  __device__ bool tasks_are_known() const { return gemm_.groups == nullptr; }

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
                    &control_.stage_filled[stage_.index], gemm_.reads_weights_once);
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
    if (gemm_.epilogue == Epilogue::kSwiglu && !task.keeps_floats)
      return reinterpret_cast<char*>(gemm_.hidden[entry]);
    const int split_rows = gemm_.groups == nullptr ? task.group * gemm_.rows : 0;
    const int64_t row = entry % gemm_.entries_per_result + split_rows;
    const int value_bytes = gemm_.epilogue == Epilogue::kBf16 ? 2 : 4;
    return static_cast<char*>(gemm_.results[entry / gemm_.entries_per_result]) +
           row * padded_cols(gemm_.result_cols) * value_bytes;
  }

  __device__ void write_notes() {
    // In this order, no more than one GEMM ever waits for room.
    ptx::await_prior_kernels();
    ptx::let_next_kernel_start();
    RingCursor place;
    const auto next_note = [&]() -> TaskNote<kRows>& {
      ptx::barrier_wait(&control_.note_used[place.index], place.parity ^ 1);
      return control_.notes[place.index];
    };
    for_each_task<kSlabs, kRows>(gemm_, [&](const GemmTask& task) {
      constexpr int kPerLane = ceil_div(kRows, kWarp);
      int entries[kPerLane];
      float scales[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        entries[i] = entry_of(gemm_, task, min(i * kWarp + lane_index(), task.rows - 1));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        scales[i] = task.matrix.int8 ? gemm_.in.scales[entries[i] / gemm_.entries_per_row] : 1;
      TaskNote<kRows>& note = next_note();
      if (lane_index() == 0) note.task = task;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int row = i * kWarp + lane_index();
        if (row >= kRows) break;
        note.results[row] = result_of(task, entries[i]);
        note.scales[row] = scales[i];
      }
      ptx::barrier_arrive(&control_.note_written[place.index]);
      place.advance(kNotes);
    });
    TaskNote<kRows>& last = next_note();
    if (lane_index() == 0) last.task.rows = 0;
    ptx::barrier_arrive(&control_.note_written[place.index]);
  }

  __device__ void multiply_all() {
    for (RingCursor place;; place.advance(kNotes)) {
      ptx::barrier_wait(&control_.note_written[place.index], place.parity);
      const TaskNote<kRows>& note = control_.notes[place.index];
      if (uniform(note.task.rows) == 0) return;
      multiply_and_store(note);
      __syncwarp();
      if (lane_index() == 0) ptx::barrier_arrive(&control_.note_used[place.index]);
    }
  }

  __device__ int first_own_slab() const { return kWarpgroups == 1 ? 0 : warp_ / 4 * kOwnSlabs; }

  __device__ void multiply_and_store(const TaskNote<kRows>& note) {
    const MatrixView& matrix = note.task.matrix;
    float2 scales[kOwnSlabs];
    for (int i = 0; i < kOwnSlabs; ++i)
      scales[i] = load_pair(matrix, matrix.scales, note.task.first_slab + first_own_slab() + i);
    float sums[kOwnSlabs][kRows / 2];
    const int lines = uniform(note.task.lines);
    uniform(matrix.int8) != 0 ? multiply<int32_t>(lines, sums) : multiply<float>(lines, sums);
    store_sums(gemm_, sums, note, note.task.first_slab + first_own_slab(), scales);
  }

  template <typename T>
  __device__ void multiply(int lines, float (&results)[kOwnSlabs][kRows / 2]) {
    T sums[kOwnSlabs][kRows / 2] = {};
    pin_all(sums);
    int held = -1;  // the stage whose products may still be running
    const auto free_held = [&] {
      if (held >= 0 && lane_index() == 0) ptx::barrier_arrive(&control_.stage_freed[held]);
    };
#pragma unroll 1
    do {
      const int offset = stage_.index * kStageBytes;
      const char* weights = ptx::dynamic_shared() + uniform(offset + first_own_slab() * kTileBytes);
      const char* rows = ptx::dynamic_shared() + uniform(offset) + kSlabs * kTileBytes;
      ptx::barrier_wait(&control_.stage_filled[stage_.index], stage_.parity);
      ptx::fence_async_proxy();  // the rows came by cp.async, which is not the proxy of wgmma
      begin_products(sums);
#pragma unroll
      for (int i = 0; i < kOwnSlabs; ++i) add_product(sums[i], weights + i * kTileBytes, rows);
      commit_products();
      await_products<1>(sums);
      free_held();
      held = stage_.index;
      stage_.advance(stages_);
    } while (--lines > 0);
    await_products<0>(sums);
    free_held();
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
#pragma unroll
      for (int j = 0; j < kRows / 2; ++j) results[i][j] = static_cast<float>(sums[i][j]);
    }
  }

  const Gemm& gemm_;
  const int stages_;
  Control& control_;
  const int warp_ = uniform(warp_index());
  RingCursor stage_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocksPerMultiprocessor)
    gemm_kernel(const __grid_constant__ Gemm gemm, int stages) {
  if (Block::kOwnSlabs > 1 && !ptx::on_hopper()) return __trap();
  Block(gemm, stages).run();
}

template <int kShape>
void run_if_shaped(const Gpu& gpu, const Gemm& gemm) {
  using Block = GemmBlock<kGemmShapes[kShape].outputs, kGemmShapes[kShape].rows>;
  if (gemm.shape != kGemmShapes[kShape]) return;
  // Several small blocks leave room for the short kernels that run between GEMMs.
  constexpr int kControlBytes = sizeof(typename Block::Control);
  constexpr int kLeastBytes = kMinStages * Block::kStageBytes + kControlBytes;
  const int shared_budget = gpu.shared_bytes * 7 / 8;
  const int blocks = std::clamp(shared_budget / kLeastBytes, 1, Block::kBlocksPerMultiprocessor);
  const int budget = Block::kWarpgroups > 1 ? gpu.shared_bytes : shared_budget / blocks;
  const int stages = std::min((budget - kControlBytes) / Block::kStageBytes, kMaxStages);
  const int tasks =
      gemm.groups != nullptr ? gemm.group_capacity * gemm.column_tiles : dense_task_count(gemm);
  const Grid grid = {.blocks = dim3(std::min(tasks, blocks * gpu.multiprocessors)),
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

}  // namespace sluice::cuda
