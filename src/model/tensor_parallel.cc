#include "model/tensor_parallel.h"

#include <algorithm>

namespace sluice {

TensorParallel::TensorParallel(Backend& backend, const ModelSpec& spec, int tp_size)
    : ops_(*backend.ops),
      collectives_(backend.collectives.get()),
      partitions_(partition_model(spec, tp_size)),
      rank_(tp_size > 1 ? collectives_->rank() : 0),
      pieces_(tp_size) {
  if (!is_divided()) return;
  gathered_ = ops_.make_buffer(BufferKind::kMatrixInput, spec.widest_branch());
  for (Owned<Buffer>* buffer : {&part_, &branch_, &embedded_})
    *buffer = ops_.make_buffer(BufferKind::kResidual, spec.hidden_size);
  shared_results_ = ops_.make_buffer(BufferKind::kProjection, spec.hidden_size);
  own_logits_ = ops_.make_buffer(BufferKind::kLogits, partition().vocabulary.size);
}

Gather TensorParallel::by_columns(int rows, Range Partition::*columns) {
  for (size_t rank = 0; rank < partitions_.size(); ++rank)
    pieces_[rank] = {{0, rows}, partitions_[rank].*columns};
  return {rows, pieces_.back().cols.end(), pieces_};
}

Gather TensorParallel::by_rows(int rows, int shift) {
  const auto ranks = static_cast<int>(partitions_.size());
  const int cols = partitions_.back().hidden.end();
  for (int rank = 0; rank < ranks; ++rank)
    pieces_[rank] = {Range::part_of(rows, ranks, (rank + shift) % ranks), {0, cols}};
  return {rows, cols, pieces_};
}

// A token's row is zero on all ranks but one, so adding them rounds nothing. Ranks take turns at
// each part of the rows, which keeps the messages independent of the tokens, as graphs need.
void TensorParallel::embed(const ForwardBatch& batch, const Linear& table, float scale,
                           Buffer& residual) {
  ops_.embed(batch, table, partition().vocabulary, scale, is_divided() ? *embedded_ : residual);
  if (!is_divided()) return;
  for (int turn = 0; turn < std::ssize(partitions_); ++turn) {
    const Gather rows = by_rows(batch.rows, turn);
    collectives_->copy_rows(*embedded_, rows.pieces[rank_].rows, *part_);
    collectives_->all_gather(rows, *part_, turn == 0 ? residual : *branch_);
    if (turn > 0) collectives_->add(batch, *branch_, {residual});
  }
}

const Buffer& TensorParallel::gather(const ForwardBatch& batch, Range Partition::*columns,
                                     const Buffer& own) {
  const Gather all = by_columns(batch.rows, columns);
  if (all.pieces.front().cols.size == all.cols) return own;  // then every rank has them all
  collectives_->all_gather(all, own, *gathered_);
  return *gathered_;
}

void TensorParallel::add_linear(const ForwardBatch& batch, const Linear& linear, const Buffer& in,
                                const ResidualAdd& add) {
  if (!is_divided()) return ops_.add_linear(batch, linear, in, add);
  ops_.linear(batch, linear, in, add.scale, *part_);
  collectives_->all_gather(by_columns(batch.rows, &Partition::hidden), *part_, *branch_);
  collectives_->add(batch, *branch_, {add.residual, 1, add.norm, add.normed});
}

const Buffer& TensorParallel::shared_results(const ForwardBatch& batch, const Linear& down,
                                             const Buffer& in, Buffer& spare) {
  ops_.linear(batch, down, in, 1, spare);
  collectives_->all_gather(by_columns(batch.rows, &Partition::hidden), spare, *shared_results_);
  collectives_->copy_rows(*shared_results_, by_rows(batch.rows).pieces[rank_].rows, spare);
  return spare;
}

void TensorParallel::on_own_tokens(const ForwardBatch& batch, const ResidualAdd& add, Experts run) {
  const Gather all = by_rows(batch.rows);
  const Range own = all.pieces[rank_].rows;
  collectives_->copy_rows(add.residual, own, *part_);
  run({batch.step, own.size, batch.metadata}, own.first, {*part_, add.scale});
  collectives_->all_gather(all, *part_, add.residual);
  if (add.norm != nullptr) ops_.norm(batch, *add.norm, add.residual, *add.normed);
}

void TensorParallel::logits(const ForwardBatch& batch, const Linear& head, int wanted_tokens,
                            const Buffer& in, float scale, Buffer& out) {
  const Range wanted = {0, std::max(0, wanted_tokens - partition().vocabulary.first)};
  ops_.partial_linear(batch, head, wanted, in, scale, is_divided() ? *own_logits_ : out);
  if (!is_divided()) return;
  Gather all = by_columns(batch.step.outputs(), &Partition::vocabulary);
  all.only_to_first = true;
  collectives_->all_gather(all, *own_logits_, out);
}

}  // namespace sluice
