// Damaged files, at every place. The Python tests check the wording for each kind of fault.

#include "checkpoint/checkpoint.h"

#include "base/numbers.h"
#include "sluice/error.h"
#include "support/files.h"
#include "support/matchers.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

class DamagedCheckpoint : public testing::Test {
 protected:
  DamagedCheckpoint() { test::write_checkpoint(folder_, test::tiny_config()); }

  void read_everything() const {
    open_checkpoint(folder_.path()).weights.for_each([](const Weight& weight) {
      weight.read_floats();
    });
  }

  // Changes one of a file's first bytes at a time. Any exception but CheckpointError escapes.
  int count_refusals(const std::string& file, size_t first_bytes) const {
    constexpr std::string_view kReplacements = "0179-.e\"[]{},\xFF";
    const std::string whole = folder_.read(file);
    int refusals = 0;
    for (uint64_t trial = 0; trial < kTrials; ++trial) {
      std::string damaged = whole;
      damaged[mix_bits(trial) % first_bytes] = kReplacements[trial % kReplacements.size()];
      folder_.write(file, damaged);
      try {
        read_everything();
      } catch (const CheckpointError&) {
        ++refusals;
      }
    }
    return refusals;
  }

  static constexpr int kTrials = 300;
  test::ScratchFolder folder_;
};

TEST_F(DamagedCheckpoint, AnyTruncationIsRefused) {
  EXPECT_NO_THROW(read_everything());
  const std::string whole = folder_.read("model.safetensors");
  for (size_t cut = 1; cut <= whole.size(); cut += 1 + cut / 4) {
    for (const size_t kept : {cut - 1, whole.size() - cut}) {
      folder_.write("model.safetensors", whole.substr(0, kept));
      EXPECT_THAT([&] { read_everything(); }, test::refuses<CheckpointError>("truncated")) << kept;
    }
  }
}

TEST_F(DamagedCheckpoint, AShardThatShrinksWhileLoadingIsRefused) {
  const Checkpoint checkpoint = open_checkpoint(folder_.path());
  std::filesystem::resize_file(folder_.path() / "model.safetensors", 100);
  EXPECT_THAT([&] { checkpoint.weights.head.read_floats(); },
              test::refuses<CheckpointError>("truncated"));
}

// A few changes are harmless, such as a digit for itself.
TEST_F(DamagedCheckpoint, AChangedHeaderIsRefusedCleanly) {
  const size_t header_end = folder_.read("model.safetensors").find("]}}");
  EXPECT_GT(count_refusals("model.safetensors", header_end), kTrials * 9 / 10);
}

TEST_F(DamagedCheckpoint, AChangedConfigIsRefusedCleanly) {
  EXPECT_GT(count_refusals("config.json", test::tiny_config().size()), kTrials * 8 / 10);
}

}  // namespace
}  // namespace sluice
