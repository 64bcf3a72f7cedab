// Fuzzes the GGUF reader. The sanitized build checks its use of memory.

#include <gtest/gtest.h>

#include <random>

#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/ggml_types.h"
#include "sluice/error.h"
#include "support/files.h"

namespace sluice {
namespace {

// A Qwen3.5 with one layer of each kind and an MTP head.
class TinyGguf {
 public:
  TinyGguf() {
    constexpr uint32_t kU32 = 4;
    constexpr uint32_t kString = 8;
    constexpr uint32_t kArray = 9;
    put(keys_, "general.architecture", kString, "qwen35");
    put(keys_, "tokenizer.ggml.tokens", kArray, kString, uint64_t{2}, "a", "<|im_end|>");
    for (const auto& [key, value] : kSizes) put(keys_, concat("qwen35.", key), kU32, value);

    add("token_embd.weight", {32, 2}, "Q8_0");
    add("output_norm.weight", {32});
    for (const std::string block : {"blk.0.", "blk.1.", "blk.2."}) {
      for (const char* name : {"attn_norm", "post_attention_norm"})
        add(block + name + ".weight", {32});
      for (const char* name : {"gate", "up"})
        add(block + "ffn_" + name + ".weight", {32, 256}, "MXFP4");
      add(block + "ffn_down.weight", {256, 32}, "IQ2_XS");
      if (block == "blk.0.") continue;
      add(block + "attn_qkv.weight", {32, 128}, "Q5_1");
      add(block + "attn_output.weight", {32, 32}, "IQ4_NL");
      for (const char* name : {"q", "k"}) add(block + "attn_" + name + "_norm.weight", {32});
    }
    add("blk.0.attn_qkv_gate.weight", {32, 528}, "Q4_0");
    add("blk.0.ssm_beta_alpha.weight", {32, 8});
    add("blk.0.ssm_out.weight", {256, 32}, "Q4_K");
    add("blk.0.ssm_conv1d.weight", {2, 272});
    add("blk.0.ssm_norm.weight", {64});
    for (const char* name : {"blk.0.ssm_a", "blk.0.ssm_dt.bias"}) add(name, {4});
    add("blk.2.nextn.eh_proj.weight", {64, 32}, "NVFP4");
    for (const char* name : {"blk.2.nextn.enorm.weight", "blk.2.nextn.hnorm.weight"})
      add(name, {32});
  }

  std::string header() const {
    std::string bytes = "GGUF";
    put(bytes, uint32_t{3}, tensor_count_, uint64_t{2 + std::size(kSizes)});
    return bytes + keys_ + tensors_;
  }

  // This byte makes a small negative number of every float.
  std::string whole() const { return header() + std::string(32 + data_bytes_, '\xA9'); }

 private:
  static constexpr std::pair<const char*, uint32_t> kSizes[] = {
      {"block_count", 3},        {"nextn_predict_layers", 1},  {"context_length", 64},
      {"embedding_length", 32},  {"feed_forward_length", 256}, {"attention.head_count", 1},
      {"ssm.conv_kernel", 2},    {"ssm.state_size", 4},        {"ssm.group_count", 2},
      {"ssm.time_step_rank", 4}, {"ssm.inner_size", 256}};

  template <typename... Values>
  static void put(std::string& bytes, const Values&... values) {
    const auto put_one = [&]<typename T>(const T& value) {
      if constexpr (std::is_integral_v<T>) {
        bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
      } else {
        put(bytes, uint64_t{std::string_view(value).size()});
        bytes += value;
      }
    };
    (put_one(values), ...);
  }

  void add(const std::string& name, const std::vector<uint64_t>& axes,
           const char* type_name = "F32") {
    const gguf::GgmlType& type = gguf::ggml_type_named(type_name);
    put(tensors_, name, static_cast<uint32_t>(axes.size()));
    uint64_t values = 1;
    for (const uint64_t axis : axes) {
      put(tensors_, axis);
      values *= axis;
    }
    put(tensors_, type.id, data_bytes_);
    data_bytes_ += round_up<uint64_t>(values / type.block_cols * type.block_bytes, 32);
    ++tensor_count_;
  }

  std::string keys_;
  std::string tensors_;
  uint64_t tensor_count_ = 0;
  uint64_t data_bytes_ = 0;
};

// Any exception but CheckpointError fails the test.
bool loads(const test::ScratchFolder& folder, const std::string& bytes) {
  folder.write("model.gguf", bytes);
  try {
    const Checkpoint checkpoint = open_checkpoint(folder.path() / "model.gguf");
    const auto read = [](const Weight& weight) { weight.read_floats(); };
    checkpoint.weights.for_each(read);
    if (checkpoint.draft) checkpoint.draft->for_each(read);
    return checkpoint.draft.has_value();
  } catch (const CheckpointError& error) {
    EXPECT_TRUE(std::string_view(error.what()).find("model.gguf") != std::string_view::npos ||
                std::string_view(error.what()).starts_with("tensor "))
        << error.what();
    return false;
  }
}

TEST(Gguf, EveryCutHeaderIsRefused) {
  const test::ScratchFolder folder;
  const TinyGguf file;
  const std::string whole = file.whole();
  ASSERT_TRUE(loads(folder, whole));
  for (size_t size = 0; size <= file.header().size(); ++size)
    EXPECT_FALSE(loads(folder, whole.substr(0, size))) << size;
}

TEST(Gguf, ADamagedHeaderLoadsOrIsRefusedByName) {
  const test::ScratchFolder folder;
  const TinyGguf file;
  const size_t header_bytes = file.header().size();
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kTries = 4000;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::string bytes = file.whole();
    for (int change = 0; change <= attempt % 3; ++change) {
      char& byte = bytes[random() % header_bytes];
      const auto any = static_cast<char>(random());
      const char choices[] = {
          0, 1, -1, any, static_cast<char>(byte + 1), static_cast<char>(byte * 2)};
      byte = choices[random() % std::size(choices)];
    }
    refused += loads(folder, bytes) ? 0 : 1;
  }
  EXPECT_GT(refused, kTries / 2);
  EXPECT_LT(refused, kTries);
}

}  // namespace
}  // namespace sluice
