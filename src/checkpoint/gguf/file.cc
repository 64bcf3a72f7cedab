#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <utility>
#include <vector>

#include "base/text.h"
#include "checkpoint/gguf/ggml_types.h"
#include "checkpoint/stored_rows.h"
#include "sluice/error.h"

namespace sluice::gguf {
namespace {

namespace fs = std::filesystem;

// A vocabulary of 250,000 tokens takes 11 MB, and 750,000 values.
constexpr int64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxValues = 1 << 22;
constexpr int64_t kMaxEntries = 1 << 16;  // keys, or tensors
constexpr int64_t kMaxNameBytes = 1 << 10;
constexpr int64_t kMaxAxes = 4;
constexpr int64_t kMaxAxis = 1 << 30;
constexpr int kMaxAlignment = 1 << 30;

enum class ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

class HeaderReader {
 public:
  explicit HeaderReader(const fs::path& path)
      : shard_(std::make_shared<const Shard>(path)), size_(shard_->size()) {
    check_start();
    const int64_t tensor_count = count("the number of tensors", kMaxEntries);
    const int64_t key_count = count("the number of keys", kMaxEntries);
    for (int64_t i = 0; i < key_count; ++i) read_key();
    for (int64_t i = 0; i < tensor_count; ++i) read_tensor();

    const Fields fields(metadata, shard_->name() + ": ");
    const int alignment = fields.integer("general.alignment", 1, kMaxAlignment, 32);
    if (!std::has_single_bit(static_cast<unsigned>(alignment)))
      fields.refuse("general.alignment", "expected a power of two");
    data_start_ = round_up<int64_t>(end, alignment);
    for (StoredTensor& tensor : tensors) tensor.offset += data_start_;
  }

  bool has_data() const { return size_ > data_start_; }

  Json metadata = Json::object();
  std::vector<StoredTensor> tensors;
  int64_t end = 0;  // of what has been read

 private:
  [[noreturn]] void refuse(const std::string& problem) const {
    throw CheckpointError(concat(shard_->name(), ' ', problem));
  }

  // Valid until the next call.
  std::string_view take(int64_t bytes) {
    constexpr int64_t kReadBytes = 1 << 20;
    if (bytes > size_ - end) {
      refuse(concat("is truncated: it ends at byte ", size_, ", inside its header at ", place_,
                    "; download it again"));
    }
    if (bytes > kMaxHeaderBytes - end)
      refuse(concat("has a header of more than ", kMaxHeaderBytes, " bytes, at ", place_));
    if (end + bytes > buffer_start_ + std::ssize(buffer_)) {
      buffer_start_ = end;
      buffer_.resize(std::min(std::max(bytes, kReadBytes), size_ - end));
      shard_->read(end, std::ssize(buffer_), buffer_.data());
    }
    return std::string_view(buffer_).substr(std::exchange(end, end + bytes) - buffer_start_, bytes);
  }

  template <typename T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    return value;
  }

  template <typename Stored = uint64_t>
  int64_t count(const char* what, int64_t limit) {
    const uint64_t value = number<Stored>();
    if (std::cmp_greater(value, limit)) {
      refuse(concat("is damaged or too large: at ", place_, ", ", what, " is ", value,
                    ", and the limit is ", limit));
    }
    return static_cast<int64_t>(value);
  }

  std::string text(int64_t limit) { return std::string(take(count("a text's length", limit))); }

  void check_start() {
    const std::string magic(take(std::min<int64_t>(size_, 4)));
    if (magic == "vers") refuse("is a Git LFS pointer; run `git lfs pull`");
    if (magic == std::string(4, '\0'))
      refuse("starts with zeros, as after a download that did not finish; download it again");
    if (!std::string_view("GGUF").starts_with(magic))
      refuse("is not a GGUF file; for safetensors, give the folder that holds config.json");
    const auto version = number<uint32_t>();
    if (version > 0 && version % (1 << 24) == 0) refuse("is big-endian, which is not implemented");
    if (version != 2 && version != 3)
      refuse(concat("has GGUF version ", version, ", and only 2 and 3 are implemented"));
  }

  Json scalar(ValueType type) {
    switch (type) {
      case ValueType::kU8:
        return number<uint8_t>();
      case ValueType::kI8:
        return number<int8_t>();
      case ValueType::kU16:
        return number<uint16_t>();
      case ValueType::kI16:
        return number<int16_t>();
      case ValueType::kU32:
        return number<uint32_t>();
      case ValueType::kI32:
        return number<int32_t>();
      case ValueType::kU64:
        return number<uint64_t>();
      case ValueType::kI64:
        return number<int64_t>();
      case ValueType::kF32:
        return finite_or_text(number<float>());
      case ValueType::kF64:
        return finite_or_text(number<double>());
      case ValueType::kBool:
        return number<uint8_t>() != 0;
      case ValueType::kString:
        return text(kMaxHeaderBytes);
      default:
        refuse(
            concat("is damaged: ", place_, " has a value of type ", static_cast<uint32_t>(type)));
    }
  }

  // JSON has no other numbers. Whatever needs this one then refuses it by name.
  static Json finite_or_text(double value) {
    return std::isfinite(value) ? Json(value) : Json(concat(value));
  }

  void read_key() {
    const std::string key = text(kMaxNameBytes);
    place_ = "key " + key;
    if (metadata.contains(key)) refuse(concat("has the ", place_, " twice"));
    Json& value = metadata[key];
    if (const auto type = number<ValueType>(); type != ValueType::kArray) {
      value = scalar(type);
      return;
    }
    const auto type = number<ValueType>();
    const int64_t length = count("the length of the array", values_left_);
    values_left_ -= length;
    value = Json::array();
    for (int64_t i = 0; i < length; ++i) value.push_back(scalar(type));
  }

  void read_tensor() {
    constexpr int64_t kMaxBytes = int64_t{1} << 50;
    StoredTensor& tensor = tensors.emplace_back();
    tensor.name = text(kMaxNameBytes);
    tensor.shard = shard_;
    place_ = "tensor " + tensor.name;
    tensor.shape.resize(count<uint32_t>("the number of axes", kMaxAxes));
    double values = 1;  // a double cannot wrap round
    for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); ++size) {
      *size = count("the length of an axis", kMaxAxis);
      values *= static_cast<double>(*size);
    }
    const auto id = number<uint32_t>();
    tensor.offset = count("the offset", kMaxBytes);
    const GgmlType* type = find_ggml_type(id);
    if (type == nullptr) {
      refuse_tensor(tensor, concat("has ggml type ", id, ", which is not implemented; download a ",
                                   "file that llama.cpp itself can run, such as a Q4_K_M"));
    }
    if (tensor.shape.empty()) tensor.shape = {1};
    if (tensor.shape.back() % type->block_cols != 0 || values > kMaxBytes) {
      refuse_tensor(tensor, concat("has shape [", join(tensor.shape), "], which ", type->name,
                                   " cannot hold"));
    }
    tensor.dtype = type->name;
    tensor.bytes = static_cast<int64_t>(values) / type->block_cols * type->block_bytes;
  }

  std::shared_ptr<const Shard> shard_;
  int64_t size_;
  int64_t data_start_ = 0;
  std::string buffer_;
  int64_t buffer_start_ = 0;
  int64_t values_left_ = kMaxValues;
  std::string place_ = "the start";
};

// Parts are named NAME-00001-of-00003.gguf, and so on.
std::vector<fs::path> parts_of(const fs::path& path, const Fields& metadata) {
  constexpr int kMaxParts = 999;
  const int count = metadata.integer("split.count", 0, kMaxParts, 1);
  if (count <= 1) return {path};
  const auto ending = [&](int part) {
    return concat(std::setfill('0'), '-', std::setw(5), part + 1, "-of-", std::setw(5), count,
                  ".gguf");
  };
  const std::string name = path.string();
  const std::string own = ending(metadata.integer("split.no", 0, count - 1));
  if (!name.ends_with(own))
    metadata.refuse("split.count", concat("to find the other parts, its name must end in ", own));
  std::vector<fs::path> parts;
  parts.reserve(count);
  for (int part = 0; part < count; ++part)
    parts.emplace_back(name.substr(0, name.size() - own.size()) + ending(part));
  return parts;
}

void add_tensors(std::vector<StoredTensor> tensors, File& file) {
  std::ranges::sort(tensors, {}, &StoredTensor::offset);
  int64_t used = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset < used) refuse_tensor(tensor, "overlaps the tensor before it");
    used = tensor.offset + tensor.bytes;
    if (file.has_data && used > tensor.shard->size()) {
      refuse_tensor(tensor, concat("ends at byte ", used, ", but the file is truncated at ",
                                   tensor.shard->size(), "; download it again"));
    }
    if (!file.tensors.try_emplace(tensor.name, tensor).second)
      refuse_tensor(tensor, "is stored twice");
    if (std::ssize(file.tensors) > kMaxEntries)
      refuse_tensor(tensor, concat("is past the limit of ", kMaxEntries, " tensors"));
  }
}

}  // namespace

File open(const fs::path& path) {
  HeaderReader header(path);
  const std::vector<fs::path> parts = parts_of(path, Fields(header.metadata, path.string() + ": "));
  if (parts.front() != path) header = HeaderReader(parts.front());
  File file = {.name = parts.front().string(),
               .metadata = std::move(header.metadata),
               .tensors = {},
               .has_data = false};
  std::vector<std::vector<StoredTensor>> tensors;
  for (const fs::path& part : parts) {
    if (!tensors.empty()) header = HeaderReader(part);
    file.has_data |= header.has_data();
    tensors.push_back(std::exchange(header.tensors, {}));
  }
  for (std::vector<StoredTensor>& own : tensors) add_tensors(std::move(own), file);
  return file;
}

int64_t header_bytes(const fs::path& path) { return HeaderReader(path).end; }

}  // namespace sluice::gguf
