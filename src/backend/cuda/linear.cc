#include "backend/cuda/linear.h"

#include <algorithm>

#include "base/numbers.h"

namespace sluice::cuda {

CudaLinear::CudaLinear(Context& context, Packer& packer, std::span<const Weight> parts)
    : context_(context), inputs_(parts.front().cols) {
  std::vector<MatrixSource> sources;
  for (const Weight& part : parts) {
    if (sources.empty() || sources.back().parts.back()->format != part.format)
      sources.emplace_back();
    sources.back().parts.push_back(&part);
  }
  matrices_ = packer.pack(sources);
  for (MatrixView& view : matrices_.views) {
    view.first_column = outputs_;
    outputs_ += view.outputs;
  }
}

int CudaLinear::column_tiles(GemmShape shape) const {
  int tiles = 0;
  for (const MatrixView& view : matrices_.views) tiles += ceil_div(view.outputs, shape.outputs);
  return tiles;
}

GemmShape CudaLinear::shape_for(int rows) const {
  const GemmShape largest = largest_gemm_shape(context_.gpu());
  if (column_tiles(largest) * (rows / largest.rows) >= context_.gpu().multiprocessors)
    return largest;
  for (const GemmShape shape : kGemmShapes) {
    if (rows <= shape.rows || shape.rows == largest.rows) return shape;
  }
  return largest;
}

Gemm CudaLinear::gemm_for(const EncodedRows& in, int rows, float scale) const {
  Gemm gemm;
  gemm.shape = shape_for(rows);
  gemm.reads_weights_once = rows <= gemm.shape.rows;
  gemm.in = in;
  gemm.rows = rows;
  std::ranges::copy(matrices_.views, gemm.parts);
  gemm.column_tiles = column_tiles(gemm.shape);
  gemm.scale = scale;
  gemm.result_cols = outputs_;
  return gemm;
}

void CudaLinear::apply(const EncodedRows& in, int rows, float scale, CudaBuffer& out) const {
  out.set_cols(outputs_);
  Gemm gemm = gemm_for(in, rows, scale);
  gemm.epilogue = out.holds_floats() ? Epilogue::kF32 : Epilogue::kBf16;
  gemm.results[0] = out.floats().data;
  run_gemm(context_.gpu(), gemm);
}

Branch CudaLinear::apply_split(const EncodedRows& in, int rows, float scale, int splits) const {
  Branch branch;
  branch.shares = {context_.scratch().take<float>(0), outputs_};
  branch.splits = splits;
  Gemm gemm = gemm_for(in, rows, scale);
  gemm.splits = splits;
  gemm.epilogue = Epilogue::kF32;
  gemm.results[0] = branch.shares.data;
  run_gemm(context_.gpu(), gemm);
  return branch;
}

int CudaLinear::max_splits() const {
  constexpr int kMaxSplits = 4;
  return std::min(kMaxSplits, std::ranges::min(matrices_.views, {}, &MatrixView::lines).lines);
}

int CudaLinear::splits_to_fill_device(int rows) const {
  const GemmShape shape = shape_for(rows);
  const int tasks = column_tiles(shape) * ceil_div(rows, shape.rows);
  return std::clamp(context_.gpu().multiprocessors / std::max(1, tasks), 1, max_splits());
}

size_t branch_scratch_bytes(const Context& context, int outputs) {
  const size_t whole = size_t{1} * context.limits().max_batched_tokens * padded_cols(outputs);
  const size_t split = size_t{256} * 128 * context.gpu().multiprocessors;
  return sizeof(float) * std::max(whole, split);
}

}  // namespace sluice::cuda
