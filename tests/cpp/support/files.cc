#include "support/files.h"

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <vector>

#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/random_tensors.h"

namespace sluice::test {
namespace {

// Keeps every tensor that the model asks for.
class SafetensorsWriter : public RandomTensors {
 public:
  SafetensorsWriter() : RandomTensors([](const std::string&, Role) { return DType::kBf16; }) {}

  Weight take(const std::string& name, const Shape& shape, Role role) override {
    Weight weight = RandomTensors::take(name, shape, role);
    const size_t begin = data_.size();
    data_.resize(begin + weight.bytes(DType::kBf16));
    weight.read(0, weight.rows, &data_[begin], nullptr);
    entries_.push_back(concat('"', name, R"(":{"dtype":"BF16","shape":[)", join(shape),
                              R"(],"data_offsets":[)", begin, ',', data_.size(), "]}"));
    return weight;
  }

  std::string file() const {
    const std::string header = concat('{', join(entries_), '}');
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data_;
  }

 private:
  std::vector<std::string> entries_;
  std::string data_;
};

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "sluice-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void ScratchFolder::write(const std::string& name, const std::string& content) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << content;
}

std::string ScratchFolder::read(const std::string& name) const {
  std::ifstream file(path_ / name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_checkpoint(const ScratchFolder& folder, const std::string& config) {
  SafetensorsWriter writer;
  describe_weights(random_checkpoint(config).spec, writer);
  folder.write("config.json", config);
  folder.write("generation_config.json", R"({"do_sample": false})");
  folder.write("model.safetensors", writer.file());
}

}  // namespace sluice::test
