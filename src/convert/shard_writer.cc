#include "convert/shard_writer.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "base/text.h"
#include "checkpoint/json_file.h"

namespace sluice {
namespace {

constexpr int64_t kShardBytes = int64_t{4} << 30;

std::vector<std::vector<size_t>> deal_into_shards(const std::vector<TensorToWrite>& tensors) {
  std::vector<std::vector<size_t>> shards(1);
  int64_t filled = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (filled > 0 && filled + tensors[index].bytes > kShardBytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(index);
    filled += tensors[index].bytes;
  }
  return shards;
}

std::string shard_name(size_t index, size_t count) {
  if (count == 1) return "model.safetensors";
  return concat("model-", std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count,
                ".safetensors");
}

}  // namespace

ShardWriter::ShardWriter(const DraftFolder& folder, const std::vector<TensorToWrite>& tensors)
    : places_(tensors.size()) {
  const std::vector<std::vector<size_t>> shards = deal_into_shards(tensors);
  Json index;
  int64_t total = 0;
  for (const std::vector<size_t>& members : shards) {
    const std::string name = shard_name(files_.size(), shards.size());
    add_shard(folder.create(name), tensors, members);
    for (const size_t member : members) {
      index["weight_map"][tensors[member].name] = name;
      total += tensors[member].bytes;
    }
  }
  index["metadata"]["total_size"] = total;
  if (shards.size() > 1) folder.write("model.safetensors.index.json", index.dump(2) + '\n');
}

void ShardWriter::add_shard(DraftFile file, const std::vector<TensorToWrite>& tensors,
                            std::vector<size_t> members) {
  // The format allows no gaps, so the roundest sizes go first, which leaves every tensor aligned.
  std::ranges::sort(members, {}, [&](size_t member) {
    return std::pair(-std::countr_zero(static_cast<uint64_t>(tensors[member].bytes | 8)), member);
  });
  Json header;
  header["__metadata__"]["format"] = "pt";
  int64_t end = 0;
  for (const size_t member : members) {
    const TensorToWrite& tensor = tensors[member];
    Json& entry = header[tensor.name];
    entry["dtype"] = tensor.dtype;
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = Shape{end, end + tensor.bytes};
    places_[member] = {files_.size(), end};
    end += tensor.bytes;
  }
  std::string text = header.dump();
  text.resize(round_up<size_t>(text.size(), 8), ' ');
  const int64_t length = std::ssize(text);
  file.write(0, &length, 8);
  file.write(8, text.data(), length);
  for (const size_t member : members) places_[member].offset += 8 + length;
  files_.push_back(std::move(file));
}

void ShardWriter::write(size_t tensor, int64_t offset, const void* data, int64_t bytes) const {
  files_[places_[tensor].file].write(places_[tensor].offset + offset, data, bytes);
}

void ShardWriter::flush() const {
  for (const DraftFile& file : files_) file.flush();
}

}  // namespace sluice
