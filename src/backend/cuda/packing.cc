#include "backend/cuda/packing.h"

#include <algorithm>
#include <cstring>

#include "base/numbers.h"

namespace sluice::cuda {
namespace {

constexpr int kPieceBytes = 2 << 20;
constexpr int kMaxThreads = 16;  // enough to saturate PCIe

int row_bytes_of(const Weight& weight) { return weight.cols * dtype_bytes(weight.format); }
size_t slab_bytes_of(const MatrixView& view) { return size_t{kTileBytes} * view.lines; }

MatrixView shape_of(const MatrixSource& source) {
  const Weight& first = *source.parts.front();
  int outputs = 0;
  for (const Weight* part : source.parts) outputs += part->rows;
  return {.outputs = round_up(outputs, source.granule),
          .lines = ceil_div(row_bytes_of(first), kLineBytes),
          .int8 = first.format == DType::kInt8};
}

// Calls visit(part, first, step): row r of the part is output first + r x step.
template <typename Visit>
void for_each_part(const MatrixSource& source, Visit visit) {
  int first = 0;
  for (const Weight* part : source.parts) {
    visit(*part, first, source.interleaved ? static_cast<int>(source.parts.size()) : 1);
    first += source.interleaved ? 1 : part->rows;
  }
}

// A run of one matrix's slabs.
struct Piece {
  const MatrixSource* source;
  const MatrixView* view;
  int first_output;
  int outputs;
  size_t tile_offset;
  size_t scale_offset;  // of the matrix

  size_t bytes() const { return outputs / kTileRows * slab_bytes_of(*view); }
};

void place_row(const char* row, int row_bytes, int tile_row, char* slab) {
  for (int byte = 0; byte < row_bytes; byte += kChunkBytes) {
    char* target =
        slab + byte / kLineBytes * kTileBytes + offset_in_tile(tile_row, byte % kLineBytes);
    if (byte + kChunkBytes <= row_bytes) {
      std::memcpy(target, row + byte, kChunkBytes);
    } else {
      std::memcpy(target, row + byte, row_bytes - byte);
    }
  }
}

void tile_piece(const Piece& piece, char* tiles, float* scales) {
  std::memset(tiles, 0, piece.bytes());
  for_each_part(*piece.source, [&](const Weight& part, int first, int step) {
    const auto row_at = [&](int output) {
      return std::clamp(ceil_div(output - first, step), 0, part.rows);
    };
    const int row_bytes = row_bytes_of(part);
    const int end = row_at(piece.first_output + piece.outputs);
    std::vector<char> rows(size_t{kTileRows} * row_bytes);
    std::vector<float> row_scales(kTileRows);
    for (int start = row_at(piece.first_output); start < end; start += kTileRows) {
      const int count = std::min(kTileRows, end - start);
      part.read(start, count, rows.data(), row_scales.data());
      for (int i = 0; i < count; ++i) {
        const int output = first + (start + i) * step;
        place_row(&rows[size_t{1} * i * row_bytes], row_bytes, tile_row_of_output(output),
                  tiles + (output - piece.first_output) / kTileRows * slab_bytes_of(*piece.view));
        if (piece.view->int8) scales[piece.scale_offset + output] = row_scales[i];
      }
    }
  });
}

// Returns whether any part has a bias.
bool append_bias(const MatrixSource& source, int outputs, std::vector<float>& vectors) {
  if (std::ranges::none_of(source.parts, [](const Weight* part) { return part->bias != nullptr; }))
    return false;
  const size_t offset = vectors.size();
  vectors.resize(offset + outputs);
  for_each_part(source, [&](const Weight& part, int first, int step) {
    const std::vector<float> bias = part.bias ? part.bias->read_floats() : std::vector<float>();
    for (size_t row = 0; row < bias.size(); ++row) vectors[offset + first + row * step] = bias[row];
  });
  return true;
}

}  // namespace

Packer::Packer(const Context& context, int threads)
    : context_(context), pool_(std::min(threads, kMaxThreads)), staging_(pool_.size()) {}

PackedMatrices Packer::pack(const std::vector<MatrixSource>& sources) {
  PackedMatrices packed;
  packed.views.reserve(sources.size());
  std::vector<Piece> pieces;
  std::vector<float> vectors;
  std::vector<bool> biased;
  size_t tile_bytes = 0;
  for (const MatrixSource& source : sources) {
    const MatrixView& view = packed.views.emplace_back(shape_of(source));
    const int outputs = view.slabs() * kTileRows;
    const int step = kTileRows * std::max(1, kPieceBytes / static_cast<int>(slab_bytes_of(view)));
    for (int first = 0; first < outputs; first += step) {
      pieces.push_back(
          {&source, &view, first, std::min(step, outputs - first), tile_bytes, vectors.size()});
      tile_bytes += pieces.back().bytes();
    }
    vectors.resize(vectors.size() + outputs, 1);
    biased.push_back(append_bias(source, outputs, vectors));
  }

  packed.tiles = DeviceMemory(tile_bytes);
  int device = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  pool_.run(static_cast<int>(pieces.size()), [&](int index, int thread) {
    const Piece& piece = pieces[index];
    check(cudaSetDevice(device), "choosing the GPU");
    PinnedMemory& staging = staging_[thread];
    if (staging.bytes() < piece.bytes()) staging = PinnedMemory(piece.bytes());
    tile_piece(piece, staging.data(), vectors.data());
    check(cudaMemcpy(packed.tiles.data() + piece.tile_offset, staging.data(), piece.bytes(),
                     cudaMemcpyHostToDevice),
          "copying weights");
  });
  packed.vectors = context_.copy_of(vectors);

  for (const Piece& piece : pieces) {
    if (piece.first_output > 0) continue;
    const size_t index = piece.source - sources.data();
    MatrixView& view = packed.views[index];
    view.tiles = packed.tiles.data() + piece.tile_offset;
    view.scales = packed.vectors.data<float>() + piece.scale_offset;
    if (biased[index]) view.bias = view.scales + view.slabs() * kTileRows;
  }
  return packed;
}

}  // namespace sluice::cuda
