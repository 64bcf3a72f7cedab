// The methods of Weight that give it another source: its rows or columns rearranged, or a copy.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <utility>

#include "checkpoint/weight.h"

namespace sluice {
namespace {

// A row's place in the whole, and how many rows from there on follow each other in both.
struct RowRun {
  int64_t first;
  int64_t count;
};

template <typename RunAt>
class GatheredRows : public RowSource {
 public:
  GatheredRows(const Weight& whole, RunAt run_at)
      : whole_(whole.source),
        row_bytes_(row_bytes(whole.stored, whole.cols)),
        row_scales_(whole.stored_scaling.per_row(whole.cols)),
        run_at_(std::move(run_at)) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    for_each_run(first_row, count, [&](int64_t first, int rows, int done) {
      whole_->read(first, rows, static_cast<std::byte*>(values) + done * row_bytes_,
                   scales + done * row_scales_);
    });
  }

  void prefetch(int64_t first_row, int count) const override {
    for_each_run(first_row, count,
                 [&](int64_t first, int rows, int) { whole_->prefetch(first, rows); });
  }

 private:
  void for_each_run(int64_t first_row, int count, auto use) const {
    for (int done = 0; done < count;) {
      const RowRun run = run_at_(first_row + done);
      const auto rows = static_cast<int>(std::min<int64_t>(count - done, run.count));
      use(run.first, rows, done);
      done += rows;
    }
  }

  std::shared_ptr<const RowSource> whole_;
  int64_t row_bytes_;
  int64_t row_scales_;
  RunAt run_at_;
};

template <typename RunAt>
Weight with_rows(const Weight& whole, int rows, RunAt run_at) {
  Weight part = whole;
  part.rows = rows;
  part.source = std::make_shared<GatheredRows<RunAt>>(whole, std::move(run_at));
  return part;
}

class RowsInMemory : public RowSource {
 public:
  explicit RowsInMemory(const Weight& weight)
      : stride_(row_bytes(weight.stored, weight.cols)),
        row_scales_(is_quantized(weight.stored) ? weight.stored_scaling.per_row(weight.cols) : 0),
        values_(weight.rows * stride_),
        scales_(weight.rows * row_scales_) {
    constexpr int64_t kRowsAtOnce = 1 << 14;
    for (int64_t first = 0; first < weight.rows; first += kRowsAtOnce) {
      std::vector<float> scales(kRowsAtOnce * weight.stored_scaling.per_row(weight.cols));
      const int64_t count = std::min(kRowsAtOnce, weight.rows - first);
      weight.source->read(first, static_cast<int>(count), &values_[first * stride_], scales.data());
      std::copy_n(scales.begin(), count * row_scales_, scales_.begin() + first * row_scales_);
    }
  }

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    std::memcpy(values, &values_[first_row * stride_], count * stride_);
    std::copy_n(scales_.begin() + first_row * row_scales_, count * row_scales_, scales);
  }

 private:
  int64_t stride_;
  int64_t row_scales_;
  std::vector<std::byte> values_;
  std::vector<float> scales_;
};

class JoinedRows : public RowSource {
 public:
  JoinedRows(const Weight& whole, int joined) : whole_(whole.source), joined_(joined) {}

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    whole_->read(first_row * joined_, count * joined_, values, scales);
  }

 private:
  std::shared_ptr<const RowSource> whole_;
  int joined_;
};

// Runs of `run` columns from each of `starts`. `whole` is read in its `format`.
class GatheredCols : public RowSource {
 public:
  GatheredCols(Weight whole, std::vector<int> starts, int run)
      : whole_(std::move(whole)),
        starts_(std::move(starts)),
        run_(run),
        scaling_(whole_.scaling()) {
    if (scaling_.group > 0) scaling_.group = std::gcd(scaling_.group, run);
  }

  // A group that is cut gives its scale to each piece.
  const Scaling& scaling() const { return scaling_; }

  void read(int64_t first_row, int count, void* values, float* scales) const override {
    const DType dtype = whole_.format;
    const int64_t stride = row_bytes(dtype, whole_.cols);
    const int64_t row_scales = whole_.scaling().per_row(whole_.cols);
    std::vector<std::byte> all_values(count * stride);
    std::vector<float> all_scales(count * row_scales);
    whole_.read(static_cast<int>(first_row), count, all_values.data(), all_scales.data());
    auto* out = static_cast<std::byte*>(values);
    for (int row = 0; row < count; ++row) {
      for (const int start : starts_)
        out = std::copy_n(&all_values[row * stride + row_bytes(dtype, start)],
                          row_bytes(dtype, run_), out);
      if (is_quantized(dtype)) scales = gather_scales(&all_scales[row * row_scales], scales);
    }
  }

 private:
  float* gather_scales(const float* row, float* out) const {
    if (scaling_.group == 0) return std::copy_n(row, 1, out);
    const Scaling before = whole_.scaling();
    const int own = scaling_.per_subgroup();
    for (const int start : starts_) {
      for (int col = start; col < start + run_; col += scaling_.group) {
        const float* group = row + col / before.group * before.per_group();
        const int skipped = before.subgroup > 0 ? col % before.group / before.subgroup : 0;
        out = std::copy_n(group, own, out);
        out = std::copy_n(group + (1 + skipped) * own, scaling_.per_group() - own, out);
      }
    }
    return out;
  }

  Weight whole_;
  std::vector<int> starts_;
  int run_;
  Scaling scaling_;
};

Weight with_cols(Weight part, std::vector<int> starts, int run, bool keeps_codes) {
  part.format = keeps_codes || !is_quantized(part.stored) ? part.stored : DType::kBf16;
  part.rotation = 0;
  const auto cols = static_cast<int>(run * std::ssize(starts));
  const auto source = std::make_shared<GatheredCols>(part, std::move(starts), run);
  if (!keeps_codes) part.ggml_type = nullptr;
  part.source = source;
  part.cols = cols;
  part.stored = part.format;
  part.stored_scaling = source->scaling();
  part.stored_rotation = 0;
  return part;
}

}  // namespace

Weight Weight::strided_rows(int first, int run, int stride, int runs) const {
  return with_rows(*this, run * runs, [=](int64_t row) {
    return RowRun{first + row / run * stride + row % run, run - row % run};
  });
}

Weight Weight::gather_rows(const std::vector<int>& order) const {
  std::vector<RowRun> runs(order.size());
  for (auto row = std::ssize(order) - 1; row >= 0; --row) {
    const bool runs_on = row + 1 < std::ssize(order) && order[row + 1] == order[row] + 1;
    runs[row] = {order[row], runs_on ? runs[row + 1].count + 1 : 1};
  }
  Weight part = with_rows(*this, static_cast<int>(order.size()),
                          [runs = std::move(runs)](int64_t row) { return runs[row]; });
  if (bias) part.bias = std::make_shared<Weight>(bias->gather_cols(order, 1));
  return part;
}

Weight Weight::gather_cols(const std::vector<int>& order, int run) const {
  std::vector<int> starts = order;
  for (int& start : starts) start *= run;
  return with_cols(*this, std::move(starts), run, run % kScaleBlock == 0 && stored_rotation == 0);
}

Weight Weight::in_memory() const {
  Weight copy = *this;
  copy.source = std::make_shared<RowsInMemory>(*this);
  return copy;
}

Weight Weight::join_rows(int count) const {
  Weight joined = *this;
  joined.rows /= count;
  joined.cols *= count;
  joined.source = std::make_shared<JoinedRows>(*this, count);
  return joined;
}

Weight Weight::slice_cols(int first, int count) const {
  return with_cols(*this, {first}, count, /*keeps_codes=*/false);
}

}  // namespace sluice
