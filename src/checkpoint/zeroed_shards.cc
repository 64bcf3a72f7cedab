#include "checkpoint/zeroed_shards.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

constexpr int64_t kProbesPerShard = 512;
constexpr int64_t kSampleBytes = 32;  // too many to be all zero by chance
constexpr int64_t kShortestDamage = 512;
constexpr int64_t kScanBytes = 64 << 10;
constexpr int kMatricesOfAnExpert = 3;

// Biases, zero-centred norms and zero points may well be all zero.
bool is_weight_matrix(const StoredTensor& tensor) {
  constexpr std::array kZeroPoints = {"_offset", "_zero_point", "zeros", "_bias"};
  return tensor.shape.size() >= 2 && std::ranges::none_of(kZeroPoints, [&](const char* ending) {
           return tensor.name.ends_with(ending);
         });
}

bool has_a_row_per_token(const StoredTensor& tensor) {
  return tensor.name.find("embed_tokens.") != std::string::npos ||
         tensor.name.find("lm_head.") != std::string::npos || tensor.name == "token_embd.weight" ||
         tensor.name == "output.weight" ||
         tensor.name.find(".ngram_embedding.") != std::string::npos ||
         tensor.name == "per_layer_token_embd.weight";
}

// Each of a stack of experts is a matrix of its own.
int64_t bytes_per_matrix(const StoredTensor& tensor) {
  return tensor.bytes / std::max<int64_t>(1, tensor.shape.size() == 3 ? tensor.shape[0] : 1);
}

int64_t bytes_per_row(const StoredTensor& tensor) {
  const int64_t rows = tensor.shape.size() < 2 ? 1 : tensor.shape[tensor.shape.size() == 3 ? 1 : 0];
  return bytes_per_matrix(tensor) / std::max<int64_t>(1, rows);
}

bool is_value(char byte) { return byte != 0; }

bool ends_in_zeros(const StoredTensor& tensor) {
  std::vector<char> bytes(std::min(tensor.bytes, kSampleBytes));
  tensor.shard->read(tensor.offset + tensor.bytes - std::ssize(bytes), std::ssize(bytes),
                     bytes.data());
  return std::ranges::none_of(bytes, is_value);
}

class ZeroScan {
 public:
  ZeroScan(const TensorIndex& index, std::vector<const StoredTensor*> tensors)
      : index_(index), tensors_(std::move(tensors)), shard_(*tensors_.front()->shard) {
    std::ranges::sort(tensors_, {}, &StoredTensor::offset);
    data_ = {tensors_.front()->offset, tensors_.back()->offset + tensors_.back()->bytes};
  }

  void check() const {
    const int64_t stride = std::max(data_.size() / kProbesPerShard, kShortestDamage / 2);
    const int64_t last = std::max(data_.begin, data_.end - kSampleBytes);
    int64_t hole = 0;
    for (int64_t at = data_.begin; at <= last;) {
      if (count_values(at) == 0) {
        const Range zeros = {zeros_begin(at), zeros_end(at)};
        if (is_damage(zeros)) refuse(zeros);
        at = zeros.end;
      }
      if (at >= last) return;
      if (hole <= at) hole = shard_.next_hole(at + 1);
      at = std::min({at + stride, hole, last});
    }
  }

 private:
  struct Range {
    int64_t begin = 0;
    int64_t end = 0;

    int64_t size() const { return end - begin; }
  };

  std::vector<char> read(int64_t begin, int64_t end) const {
    std::vector<char> bytes(std::min(end, data_.end) - begin);
    shard_.read(begin, std::ssize(bytes), bytes.data());
    return bytes;
  }

  // The bytes that are not zero, in the sample that starts here.
  int64_t count_values(int64_t at) const {
    return std::ranges::count_if(read(at, at + kSampleBytes), is_value);
  }

  int64_t zeros_begin(int64_t at) const {
    while (at > data_.begin) {
      const std::vector<char> bytes = read(std::max(data_.begin, at - kScanBytes), at);
      const auto value = std::find_if(bytes.rbegin(), bytes.rend(), is_value);
      at -= value - bytes.rbegin();
      if (value != bytes.rend()) break;
    }
    return at;
  }

  int64_t zeros_end(int64_t at) const {
    for (at = shard_.next_data(at); at < data_.end; at = shard_.next_data(at)) {
      const std::vector<char> bytes = read(at, at + kScanBytes);
      const auto value = std::ranges::find_if(bytes, is_value);
      at += value - bytes.begin();
      if (value != bytes.end()) break;
    }
    return std::min(at, data_.end);
  }

  const StoredTensor& tensor_at(int64_t at) const {
    return **std::prev(std::ranges::upper_bound(tensors_, at, {}, &StoredTensor::offset));
  }

  // Where a run of zeros meets values.
  struct Edge {
    const StoredTensor* tensor = nullptr;
    int64_t matrix = 0;  // its index in a stack
    bool cuts_matrix = false;
    bool cuts_row = false;  // at columns that are in use in the next row
  };

  // `sample` is the first or the last of a run of zeros, and `outward` is -1 or 1 to match.
  Edge edge_at(int64_t sample, int outward) const {
    const StoredTensor& tensor = tensor_at(sample);
    const int64_t row_bytes = std::max<int64_t>(1, bytes_per_row(tensor));
    const int64_t matrix_bytes = std::max<int64_t>(1, bytes_per_matrix(tensor));
    // Whether the sample stays in one row or matrix when it moves outward.
    const auto stays_within = [&](int64_t piece_bytes, int64_t distance) {
      const int64_t moved = sample + outward * distance;
      const int64_t first = std::min(sample, moved) - tensor.offset;
      const int64_t last = std::max(sample, moved) + kSampleBytes - 1 - tensor.offset;
      return first >= 0 && last < tensor.bytes && first / piece_bytes == last / piece_bytes;
    };
    const auto meets_values = [&](int64_t distance) {
      // F32 that was widened from BF16 is half zero bytes.
      return stays_within(matrix_bytes, distance) &&
             count_values(sample + outward * distance) > kSampleBytes / 4;
    };
    return {.tensor = &tensor,
            .matrix = (sample - tensor.offset) / matrix_bytes,
            .cuts_matrix = meets_values(kSampleBytes),
            .cuts_row = stays_within(row_bytes, 1) && meets_values(row_bytes)};
  }

  // A vocabulary is padded by a little, and any other size in every matrix that has it.
  bool is_padding(const StoredTensor& tensor, Range zeros) const {
    if (has_a_row_per_token(tensor)) return zeros.size() < tensor.bytes / 4;
    return std::ranges::any_of(index_, [&](const auto& entry) {
      const StoredTensor& other = entry.second;
      return &other != &tensor && other.shape == tensor.shape && ends_in_zeros(other);
    });
  }

  bool is_damage(Range zeros) const {
    const bool is_whole = zeros.size() == data_.size();
    if (!is_whole && zeros.size() < kShortestDamage) return false;
    const auto matrices = std::ranges::count_if(tensors_, [&](const StoredTensor* tensor) {
      return tensor->offset >= zeros.begin && tensor->offset + tensor->bytes <= zeros.end &&
             is_weight_matrix(*tensor);
    });
    if (is_whole) return matrices > 0;
    const bool is_tail = zeros.end == data_.end;
    if ((is_tail || zeros.begin == data_.begin) && matrices > kMatricesOfAnExpert) return true;

    const Edge first = edge_at(zeros.begin, -1);
    const Edge last = edge_at(zeros.end - kSampleBytes, 1);
    for (const Edge& edge : {first, last}) {
      if (edge.cuts_matrix && matrices > 0) return true;
      if (edge.cuts_row && (is_tail || zeros.size() >= 2 * bytes_per_row(*edge.tensor)))
        return true;
    }
    const bool runs_on =
        last.cuts_matrix && (last.tensor != first.tensor || last.matrix != first.matrix);
    return first.cuts_matrix && (is_tail || runs_on) && !is_padding(*first.tensor, zeros);
  }

  [[noreturn]] void refuse(Range zeros) const {
    throw CheckpointError(concat(shard_.name(), " is damaged: it has only zeros from byte ",
                                 zeros.begin, " to ", zeros.end,
                                 ", as after a download that did not finish; download it again"));
  }

  const TensorIndex& index_;
  std::vector<const StoredTensor*> tensors_;  // in the file's order
  const Shard& shard_;
  Range data_;
};

}  // namespace

void check_not_zeroed(const TensorIndex& index) {
  std::map<std::string, std::vector<const StoredTensor*>> tensors_by_shard;
  for (const auto& [name, tensor] : index) {
    if (tensor.bytes > 0) tensors_by_shard[tensor.shard->name()].push_back(&tensor);
  }
  for (auto& [shard, tensors] : tensors_by_shard) ZeroScan(index, std::move(tensors)).check();
}

}  // namespace sluice
