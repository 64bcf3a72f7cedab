#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace sluice {

class ReadAhead;

// An open file. Reads copy, rather than map, so that the file never adds to resident memory.
class Shard {
 public:
  explicit Shard(std::filesystem::path path);
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;
  ~Shard();

  std::string name() const { return path_.string(); }
  int64_t size() const;
  // It differs for another file, and once this one has been written to.
  uint64_t version() const { return version_; }
  void read(int64_t offset, int64_t bytes, void* out) const;
  void prefetch(int64_t offset, int64_t bytes) const;
  // Where the next hole of a sparse file, or the next data, starts from `offset` on; else the size.
  int64_t next_hole(int64_t offset) const;
  int64_t next_data(int64_t offset) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  uint64_t version_ = 0;
  // Set by the first large prefetch, if the file system takes O_DIRECT.
  mutable std::once_flag direct_once_;
  mutable std::shared_ptr<ReadAhead> read_ahead_;
  mutable std::atomic<int> direct_descriptor_ = -1;
};

struct StoredTensor {
  // Prefetches what holds those of its `rows` rows.
  void prefetch(int64_t first_row, int count, int64_t rows) const;

  std::string name;
  std::string dtype;  // as safetensors spells it
  std::vector<int64_t> shape;
  std::shared_ptr<const Shard> shard;
  int64_t offset = 0;  // in the file
  int64_t bytes = 0;
};

using TensorIndex = std::map<std::string, StoredTensor>;

// It changes whenever any of their files does.
uint64_t version_of_files(const TensorIndex& index);

// The tensors of a model folder, with every header checked against its file. Empty if the folder
// has no safetensors file and no index.
TensorIndex read_tensor_index(const std::filesystem::path& folder);

TensorIndex read_shard_index(const std::filesystem::path& file);

// The files of `folder` whose names start and end so, in order.
std::vector<std::filesystem::path> find_files(const std::filesystem::path& folder,
                                              std::string_view prefix, std::string_view suffix);

}  // namespace sluice
