#include "checkpoint/safetensors.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <set>
#include <system_error>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "checkpoint/json_file.h"
#include "checkpoint/read_ahead.h"
#include "sluice/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int64_t kLengthBytes = 8;

// 0 for a dtype that is not known here; such a tensor is refused only if the model needs it.
int element_bytes(const std::string& dtype) {
  if (dtype == "F64" || dtype == "I64" || dtype == "U64") return 8;
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 4;
  if (dtype == "BF16" || dtype == "F16" || dtype == "I16" || dtype == "U16") return 2;
  if (dtype == "I8" || dtype == "U8" || dtype == "BOOL" || dtype.starts_with("F8_")) return 1;
  return 0;
}

std::vector<int64_t> read_sizes(const Fields& entry, const std::string& key) {
  const Json* list = entry.find(key);
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() && item.get<int64_t>() >= 0;
  };
  if (list == nullptr || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    entry.refuse(key, "expected a list of whole numbers");
  }
  return list->get<std::vector<int64_t>>();
}

std::string read_header(const Shard& shard) {
  const int64_t size = shard.size();
  if (size < kLengthBytes) {
    throw CheckpointError(concat(shard.name(), " is truncated: it has only ", size, " bytes"));
  }
  std::string start(kLengthBytes, '\0');
  shard.read(0, kLengthBytes, start.data());
  if (start == "version ") {
    throw CheckpointError(concat(shard.name(), " is a Git LFS pointer; run `git lfs pull`"));
  }
  uint64_t length = 0;
  shard.read(0, kLengthBytes, &length);
  if (length == 0) {
    throw CheckpointError(concat(shard.name(), " is damaged: it starts with zeros, as after a ",
                                 "download that did not finish; download it again"));
  }
  if (length > kMaxJsonBytes) {
    throw CheckpointError(
        concat(shard.name(), " is not a safetensors file: its header claims ", length, " bytes"));
  }
  const auto bytes = static_cast<int64_t>(length);
  if (bytes > size - kLengthBytes) {
    throw CheckpointError(concat(shard.name(), " is truncated: its header claims ", bytes,
                                 " bytes and the file has ", size, "; download it again"));
  }
  std::string header(length, '\0');
  shard.read(kLengthBytes, bytes, header.data());
  return header;
}

StoredTensor read_entry(const std::string& name, const Fields& entry,
                        const std::shared_ptr<const Shard>& shard, int64_t data_start,
                        int64_t data_bytes) {
  const std::vector<int64_t> range = read_sizes(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1])
    entry.refuse("data_offsets", "expected [begin, end]");
  if (range[1] > data_bytes) {
    entry.refuse("data_offsets", concat("that is outside the file, which has ", data_bytes,
                                        " bytes of data: it is truncated or damaged"));
  }
  StoredTensor tensor = {.name = name,
                         .dtype = entry.text("dtype"),
                         .shape = read_sizes(entry, "shape"),
                         .shard = shard,
                         .offset = data_start + range[0],
                         .bytes = range[1] - range[0]};
  double implied = element_bytes(tensor.dtype);  // a double cannot wrap round
  for (const int64_t size : tensor.shape) implied *= static_cast<double>(size);
  if (element_bytes(tensor.dtype) != 0 && implied != static_cast<double>(tensor.bytes)) {
    entry.refuse("shape",
                 concat("as ", tensor.dtype, " that does not match its ", tensor.bytes, " bytes"));
  }
  return tensor;
}

void add_shard(const fs::path& path, TensorIndex& index) {
  const auto shard = std::make_shared<const Shard>(path);
  const std::string text = read_header(*shard);
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(text.size());
  const int64_t data_bytes = shard->size() - data_start;
  const Json json = parse_json_object(text, "the header of " + shard->name());
  const Fields header(json, shard->name() + ": ");

  std::vector<const StoredTensor*> tensors;
  for (const auto& item : json.items()) {
    const std::string& name = item.key();
    if (name == "__metadata__") continue;
    const auto [place, added] = index.try_emplace(
        name, read_entry(name, header.object(name), shard, data_start, data_bytes));
    if (!added) {
      throw CheckpointError(concat("tensor ", name, " is in both ", place->second.shard->name(),
                                   " and ", shard->name()));
    }
    if (place->second.bytes > 0) tensors.push_back(&place->second);
  }

  std::ranges::sort(tensors, {}, &StoredTensor::offset);
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i - 1]->offset + tensors[i - 1]->bytes > tensors[i]->offset) {
      throw CheckpointError(concat(shard->name(), ": tensors ", tensors[i - 1]->name, " and ",
                                   tensors[i]->name, " overlap"));
    }
  }
}

TensorIndex read_indexed_shards(const fs::path& index_file) {
  const Json json = read_json_object(index_file);
  const Fields map = Fields(json, index_file.string() + ": ").object("weight_map");
  std::set<std::string> files;
  for (const auto& item : map.json().items()) {
    const fs::path file = map.text(item.key());
    if (file.is_absolute() || *file.lexically_normal().begin() == "..") {
      map.refuse(item.key(), "a shard must be inside the model's folder");
    }
    files.insert(file.string());
  }
  // Tools that merge the shards may leave the old index behind.
  const fs::path folder = index_file.parent_path();
  const auto is_present = [&](const std::string& file) {
    std::error_code ignored;
    return fs::exists(folder / file, ignored);
  };
  if (std::ranges::none_of(files, is_present) && is_present("model.safetensors")) {
    return read_shard_index(folder / "model.safetensors");
  }
  TensorIndex index;
  for (const std::string& file : files) add_shard(folder / file, index);
  for (const auto& item : map.json().items()) {
    if (!index.contains(item.key())) map.refuse(item.key(), "that file has no such tensor");
  }
  if (index.empty()) throw CheckpointError(concat(index_file.string(), " lists no tensors"));
  return index;
}

}  // namespace

Shard::Shard(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    throw CheckpointError(errno == ENOENT ? concat("shard ", name(), " is missing")
                                          : concat("cannot open ", name(), ": ",
                                                   std::generic_category().message(errno)));
  }
  struct stat status = {};
  fstat(descriptor_, &status);
  for (const int64_t field : {static_cast<int64_t>(status.st_ino), status.st_size,
                              status.st_mtim.tv_sec, status.st_mtim.tv_nsec})
    version_ = mix_bits(version_ + field);
}

Shard::~Shard() {
  close(descriptor_);
  if (direct_descriptor_ < 0) return;
  read_ahead_->forget(direct_descriptor_);
  close(direct_descriptor_);
}

int64_t Shard::size() const {
  struct stat status = {};
  fstat(descriptor_, &status);
  return status.st_size;
}

void Shard::read(int64_t offset, int64_t bytes, void* out) const {
  if (direct_descriptor_ >= 0 && read_ahead_->copy(direct_descriptor_, offset, bytes, out)) return;
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(out) + done, bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      throw CheckpointError(
          concat("cannot read ", name(), " at byte ", offset + done, ": ",
                 got == 0 ? "it is truncated" : std::generic_category().message(errno)));
    }
    done += got;
  }
}

void Shard::prefetch(int64_t offset, int64_t bytes) const {
  // Linux reads no more for one piece of advice than its read-ahead, which is this by default.
  constexpr int64_t kPieceBytes = 128 << 10;
  if (bytes > kPieceBytes && bytes <= ReadAhead::kRingBytes / 4) {
    std::call_once(direct_once_, [&] {
      read_ahead_ = ReadAhead::shared();
      // By the descriptor, since the name may now be another file's.
      direct_descriptor_ =
          open(concat("/proc/self/fd/", descriptor_).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
    });
    if (direct_descriptor_ >= 0) return read_ahead_->start(direct_descriptor_, offset, bytes);
  }
  for (int64_t done = 0; done < bytes; done += kPieceBytes)
    posix_fadvise(descriptor_, offset + done, std::min(kPieceBytes, bytes - done),
                  POSIX_FADV_WILLNEED);
}

void StoredTensor::prefetch(int64_t first_row, int count, int64_t rows) const {
  const double stride = static_cast<double>(bytes) / static_cast<double>(rows);
  shard->prefetch(offset + static_cast<int64_t>(stride * static_cast<double>(first_row)),
                  static_cast<int64_t>(stride * count));
}

int64_t Shard::next_hole(int64_t offset) const {
  const int64_t found = lseek(descriptor_, offset, SEEK_HOLE);
  return found < 0 ? size() : found;
}

int64_t Shard::next_data(int64_t offset) const {
  const int64_t found = lseek(descriptor_, offset, SEEK_DATA);
  if (found >= 0) return found;
  return errno == ENXIO ? size() : offset;
}

uint64_t version_of_files(const TensorIndex& index) {
  uint64_t version = 0;
  for (const auto& entry : index) version = mix_bits(version + entry.second.shard->version());
  return version;
}

TensorIndex read_shard_index(const fs::path& file) {
  TensorIndex index;
  add_shard(file, index);
  return index;
}

std::vector<fs::path> find_files(const fs::path& folder, std::string_view prefix,
                                 std::string_view suffix) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    // Hidden files are not the model's: macOS leaves a "._" twin beside each one that it copies.
    if (name.starts_with(prefix) && name.ends_with(suffix) && !name.starts_with('.')) {
      files.push_back(entry.path());
    }
  }
  if (error) throw CheckpointError(concat("cannot list ", folder.string(), ": ", error.message()));
  std::ranges::sort(files);
  return files;
}

TensorIndex read_tensor_index(const fs::path& folder) {
  // The usual names come first, since other copies of the weights may lie beside them.
  for (const char* prefix : {"quant_model", "model", ""}) {
    const auto indexes = find_files(folder, prefix, ".safetensors.index.json");
    if (!indexes.empty()) return read_indexed_shards(indexes.front());
    TensorIndex index;
    const auto files = find_files(folder, prefix, ".safetensors");
    for (const fs::path& file : files) add_shard(file, index);
    if (!index.empty()) return index;
    if (!files.empty()) throw CheckpointError(concat(files.front().string(), " holds no tensors"));
  }
  return {};
}

}  // namespace sluice
