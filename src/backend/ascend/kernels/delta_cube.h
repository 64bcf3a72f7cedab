#pragma once

// The products of the chunked delta rule, all in FP32. See delta_chunks.h.

#include "backend/ascend/kernels/cube.h"
#include "backend/ascend/kernels/delta_views.h"

namespace sluice::ascend::kernels {

class ChunkProducts {
 public:
  AICORE explicit ChunkProducts(const DeltaLaunch& launch) : launch_(launch), views_(launch) {}

  AICORE void find_dots() {
    const int group = launch_.value_heads / launch_.key_heads;
    for (int task = cube_index(); task < launch_.chunks * launch_.key_heads; task += cube_cores()) {
      const int index = task / launch_.key_heads;
      const int head = task % launch_.key_heads * group;
      const auto chunk = read_entry<DeltaChunk>(launch_.chunk_table, index);
      const Matrix<float> keys = views_.keys(chunk.first_row, head);
      for (int of_keys = 0; of_keys < 2; ++of_keys) {
        cube_.begin(chunk.rows, chunk.rows);
        cube_.add(of_keys != 0 ? keys : views_.queries(chunk.first_row, head), keys,
                  launch_.key_dim);
        cube_.store(views_.dots(index, head).at(of_keys * kChunkTokens));
      }
    }
  }

  AICORE void scan() {
    Turns turns(cube_index(), cube_cores());
    for (int index = 0; index < launch_.sequences; ++index) {
      const auto sequence = read_entry<DeltaSequence>(launch_.sequence_table, index);
      const int heads = sequence.chunks > 0 ? launch_.value_heads : 0;
      for (int head = turns.first_of(heads); head < heads; head += cube_cores()) {
        int slot = sequence.read_slot;
        for (int chunk = 0; chunk < sequence.chunks; ++chunk)
          slot = advance(sequence.first_chunk + chunk, head, views_.state(slot, head));
      }
    }
  }

 private:
  // States are stored transposed, and so are the reads and the updates. Returns the state's slot.
  AICORE int advance(int index, int head, Matrix<float> state) {
    const auto chunk = read_entry<DeltaChunk>(launch_.chunk_table, index);
    const int key_dim = launch_.key_dim;
    const int value_dim = launch_.value_dim;
    const auto reads =
        Matrix<float>{launch_.updates, kChunkTokens}.at(2 * cube_index() * kMaxDeltaDim);
    const Matrix<float> updates = reads.at(kMaxDeltaDim);
#define SLUICE_MATRIX(name) views_.of_chunk(index, head, offsetof(ChunkMatrices, name))

    cube_.begin(value_dim, chunk.rows);
    cube_.add(state, views_.keys(chunk.first_row, head), key_dim);
    cube_.store(reads);

    cube_.begin(value_dim, chunk.rows);
    cube_.add(SLUICE_MATRIX(values_by_dim), SLUICE_MATRIX(solver), chunk.rows);
    cube_.await_stores();
    cube_.add(reads, SLUICE_MATRIX(state_solver), chunk.rows);
    cube_.store(updates);

    cube_.begin(chunk.rows, value_dim);
    cube_.add(SLUICE_MATRIX(queries), state, key_dim);
    cube_.await_stores();
    cube_.add(SLUICE_MATRIX(attention), updates, chunk.rows);
    cube_.store(views_.results(chunk.first_row, head));

    for (int dim = 0; dim < key_dim; dim += kChunkTokens) {
      const int dims = lesser(kChunkTokens, key_dim - dim);
      cube_.begin(value_dim, dims);
      cube_.add(state.at(0, dim), SLUICE_MATRIX(whole_decay), dims);
      cube_.add(updates, SLUICE_MATRIX(keys_by_dim).at(dim), chunk.rows);
      cube_.store(views_.state(chunk.slot, head).at(0, dim));
    }
    cube_.await_stores();
#undef SLUICE_MATRIX
    return chunk.slot;
  }

  const DeltaLaunch& launch_;
  const DeltaViews views_;
  Cube<float> cube_;
};

AICORE inline void run_on_cube(const DeltaLaunch& launch) {
  if (launch.stage == kDots) ChunkProducts(launch).find_dots();
  if (launch.stage == kScan && launch.chunks > 0) ChunkProducts(launch).scan();
}

}  // namespace sluice::ascend::kernels
