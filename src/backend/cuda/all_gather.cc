#include "backend/cuda/all_gather.h"

#include "backend/cuda/kernels/pieces.h"

namespace sluice::cuda {
namespace {

void place_in(const Gpu& gpu, const Pieces& pieces, int rows, const CudaBuffer& out) {
  if (out.holds_floats()) {
    place_pieces(gpu, pieces, rows, out.floats());
  } else if (out.is_encoded()) {
    place_pieces(gpu, pieces, rows, out.encoded());
  } else {
    place_pieces(gpu, pieces, rows, out.bf16());
  }
}

}  // namespace

AllGather::AllGather(const Context& context, Transport& transport, int tp_size)
    : context_(context), members_(transport, tp_size), group_(members_, context.gpu().stream) {}

size_t AllGather::scratch_bytes(int rows, int cols, int tp_size) {
  return sizeof(float) * (rows + tp_size) * (padded_cols(cols) + tp_size * kRowGranule);
}

void AllGather::run(const Gather& gather, const CudaBuffer& own, CudaBuffer& whole) const {
  whole.set_cols(gather.cols);
  if (gather.rows == 0) return;
  const auto wants = [&](int member) { return member == 0 || !gather.only_to_first; };
  const auto bytes_of = [&](const Piece& piece) {
    return (own.holds_floats() ? sizeof(float) : sizeof(Bf16)) * piece.rows.size *
           padded_cols(piece.cols.size);
  };
  BumpAllocator scratch = context_.scratch();
  Pieces pieces;
  pieces.count = members_.size();
  group_.exchange([&] {
    for (int peer = 0; peer < pieces.count; ++peer) {
      const Piece& piece = gather.pieces[peer];
      void* data = peer == rank() ? own.data() : scratch.take<char>(bytes_of(piece));
      pieces.sources[peer] = {data, piece.rows.first, piece.rows.end(), piece.cols.first,
                              piece.cols.size};
      if (peer == rank()) continue;
      if (wants(peer)) group_.send(peer, own.data(), bytes_of(gather.pieces[rank()]));
      if (wants(rank())) group_.receive(peer, data, bytes_of(piece));
    }
  });
  if (wants(rank())) place_in(context_.gpu(), pieces, gather.rows, whole);
}

void copy_rows(const Gpu& gpu, const CudaBuffer& from, Range rows, CudaBuffer& to) {
  const int cols = from.floats().cols;
  to.set_cols(cols);
  place_in(gpu, {1, {{from.data(), -rows.first, rows.size, 0, cols}}}, rows.size, to);
}

}  // namespace sluice::cuda
