// Each kind of mistake that the stand-in exists to catch is caught. Its arithmetic is checked by
// the back end's tests, against the reference.
#include <gtest/gtest.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <thread>

#include "test/device.h"

namespace cann_test {
namespace {

using Floats = std::vector<float>;

constexpr const char* kA2 = "Ascend910B3";
constexpr const char* kA3 = "Ascend910_9391";
constexpr const char* kA5 = "Ascend950DT_9591";
constexpr int64_t kZero = 0;
constexpr int64_t kOne = 1;

class StandIn : public testing::Test {
 protected:
  void SetUp() override { set("CANN_STAND_IN_LOG", log_.c_str()); }

  void TearDown() override {
    for (const char* variable : variables_) unsetenv(variable);
    unlink(log_.c_str());
  }

  void set(const char* variable, const char* value) {
    variables_.push_back(variable);
    setenv(variable, value, true);
  }

  int64_t logged(const std::string& event) const {
    std::ifstream lines(log_);
    std::string process, device, name;
    int64_t total = 0;
    for (int64_t amount = 0; lines >> process >> device >> name >> amount;)
      if (name == event) total += amount;
    return total;
  }

 private:
  std::string log_ = testing::TempDir() + "stand_in_" + std::to_string(getpid());
  std::vector<const char*> variables_;
};

bool error_says(const char* words) { return recent_error().find(words) != std::string::npos; }

struct Rank {
  Rank(int index, const std::string& root) : id(index), device(index) {
    EXPECT_EQ(call("HcclCommInitRootInfo", 2, root.data(), id, &communicator), 0) << recent_error();
    call("HcclGetCommName", communicator, group);
  }
  ~Rank() { call("HcclCommDestroy", communicator); }

  int gather(char* sent, char* received) {
    return call("HcclAllGather", sent, received, kOne, /*FP32*/ 4, communicator, device.stream);
  }

  int id;
  Device device;
  Handle communicator = nullptr;
  char group[128] = {};
};

std::string make_root() {
  const Device device;
  std::string root(4108, 0);
  call("HcclGetRootInfo", root.data());
  return root;
}

void on_two_ranks(const std::function<void(Rank&)>& body) {
  const std::string root = make_root();
  const auto run = [&](int id) {
    Rank rank(id, root);
    body(rank);
  };
  std::thread second(run, 1);
  run(0);
  second.join();
}

TEST_F(StandIn, WorkWaitsForTheSynchronisationAndFreshMemoryIsPoison) {
  Device device;
  Handle x = device.tensor(kF32, {2}, {2, 3});
  Handle y = device.tensor(kF32, {2});
  ASSERT_EQ(device.run("aclnnMul", x, x, y), 0);
  EXPECT_TRUE(std::isnan(device.read(y)[0]));
  ASSERT_EQ(device.synchronize(), 0);
  EXPECT_EQ(device.read(y), (Floats{4, 9}));
  EXPECT_EQ(logged("aclnnMul"), 1);
  EXPECT_EQ(logged("synchronize"), 1);
}

TEST_F(StandIn, ACopyReadsPinnedMemoryLate) {
  Device device;
  float* pinned = nullptr;
  call("aclrtMallocHost", &pinned, sizeof(float));
  char* memory = device.allocate(sizeof(float));
  *pinned = 1;
  call("aclrtMemcpyAsync", memory, sizeof(float), pinned, sizeof(float), kToDevice, device.stream);
  *pinned = 2;
  device.synchronize();
  EXPECT_EQ(device.read(device.view(memory, kF32, {1})), Floats{2});
  call("aclrtFreeHost", pinned);
}

TEST_F(StandIn, TheHostCannotReadDeviceMemory) {
  Device device;
  char* memory = device.allocate(1);
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  EXPECT_EQ(syscall(SYS_write, ends[1], memory, 1), -1);
  EXPECT_EQ(errno, EFAULT);
  for (const int end : ends) close(end);
}

TEST_F(StandIn, TensorsAreCheckedWhenTheWorkRuns) {
  const auto fault_of = [](const std::function<Handle(Device&, char*)>& make_output) {
    Device device;
    char* memory = device.allocate(16);
    Handle x = device.view(memory, kF32, {2});
    EXPECT_EQ(device.run("aclnnExp", x, make_output(device, memory)), 0);
    EXPECT_EQ(device.synchronize(), kFault);
    return recent_error();
  };
  const auto past_the_end = [](Device& on, char* memory) {
    return on.view(memory + 12, kF32, {2});
  };
  const auto overlapping = [](Device& on, char* memory) { return on.view(memory + 4, kF32, {2}); };
  const auto freed = [](Device& on, char*) {
    char* memory = on.allocate(8);
    call("aclrtFree", memory);
    return on.view(memory, kF32, {2});
  };
  EXPECT_NE(fault_of(past_the_end).find("not in a live device allocation"), std::string::npos);
  EXPECT_NE(fault_of(freed).find("not in a live device allocation"), std::string::npos);
  EXPECT_NE(fault_of(overlapping).find("argument 2 overlaps argument 1"), std::string::npos);
}

TEST_F(StandIn, AnExecutorIsUsedOnceAndSpoilsItsWorkspace) {
  Device device;
  Handle x = device.tensor(kF32, {2}, {1});
  Handle y = device.tensor(kF32, {1});
  uint64_t bytes = 0;
  Handle executor = nullptr;
  const auto plan = [&] { call("aclnnSwiGluGetWorkspaceSize", x, kZero, y, &bytes, &executor); };
  plan();
  char* workspace = device.allocate(bytes);
  EXPECT_EQ(call("aclnnSwiGlu", workspace, bytes - 1, executor, device.stream), kInvalid);

  call("aclrtMemsetAsync", workspace, bytes, 0, sizeof(float), device.stream);
  plan();
  EXPECT_EQ(call("aclnnSwiGlu", workspace, bytes, executor, device.stream), 0);
  EXPECT_EQ(call("aclnnSwiGlu", workspace, bytes, executor, device.stream), kInvalid);
  EXPECT_EQ(device.synchronize(), 0);
  EXPECT_TRUE(std::isnan(device.read(device.view(workspace, kF32, {1}))[0]));

  plan();
  call("aclDestroyTensor", x);
  EXPECT_EQ(call("aclnnSwiGlu", workspace, bytes, executor, device.stream), kInvalid);
  EXPECT_TRUE(error_says("destroyed between phases"));
}

TEST_F(StandIn, LeaksAndStaleHandlesAreLogged) {
  Handle array = call<Handle>("aclCreateIntArray", &kOne, uint64_t{1});
  {
    Device device;
    device.list(device.tensor(kF32, {1}));
    EXPECT_EQ(logged("live.memory"), 1);
  }
  EXPECT_EQ(logged("live.memory") + logged("live.stream") + logged("live.device"), 0);
  EXPECT_EQ(logged("live.descriptor"), 1);
  EXPECT_EQ(call("aclDestroyIntArray", array), 0);
  EXPECT_EQ(logged("error"), 0);
  EXPECT_EQ(call("aclDestroyIntArray", array), kInvalid);
  EXPECT_EQ(logged("error"), 1);
}

TEST_F(StandIn, TheEnvironmentDescribesTheMachine) {
  set("ASCEND_RT_VISIBLE_DEVICES", "1,3,8,4");
  uint32_t count = 0;
  call("aclrtGetDeviceCount", &count);
  EXPECT_EQ(count, 2u);
  set("CANN_STAND_IN_SOC", "Ascend9999");
  EXPECT_STREQ(call<const char*>("aclrtGetSocName"), "Ascend9999");

  set("CANN_STAND_IN_FAIL", "aclrtGetSocName,aclnnExp:run");
  EXPECT_EQ(call<const char*>("aclrtGetSocName"), nullptr);
  Device device;
  Handle x = device.tensor(kF32, {1});
  EXPECT_EQ(device.run("aclnnExp", x, x), 0);
  EXPECT_EQ(device.synchronize(), kFault);
  std::thread([&] { EXPECT_EQ(device.synchronize(), 107002); }).join();  // no device is set there
}

TEST_F(StandIn, NzWeightsAreReadAsTiles) {
  Device device;
  Floats stored(16 * 32);
  stored[16 * 16 + 3 * 16 + 1] = 5;  // second strip, row 3, column 1
  Floats row(16);
  row[3] = 2;
  Floats expected(32);
  expected[17] = 10;
  Handle x = device.tensor(kBf16, {1, 16}, row);
  Handle y = device.tensor(kF32, {1, 32});
  const auto multiply = [&](const Dims& tiles) {
    return device.run("aclnnMatmulWeightNz", x, device.tensor(kBf16, {16, 32}, stored, tiles), y,
                      int8_t{0});
  };
  EXPECT_EQ(multiply({}), kInvalid);
  EXPECT_EQ(multiply({1, 2, 16, 16}), kInvalid);
  EXPECT_EQ(multiply({2, 1, 16, 16}), 0);
  device.synchronize();
  EXPECT_EQ(device.read(y), expected);
}

TEST_F(StandIn, EachChipHasItsOwnTypes) {
  const auto grouped_matmul = [&](const char* soc, Type rows, Type scale) {
    set("CANN_STAND_IN_SOC", soc);
    Device device;
    const auto list = [&](Type type, const Dims& dims, const Dims& tiles = {}) {
      return device.list(device.tensor(type, dims, {}, tiles));
    };
    return device.run("aclnnGroupedMatmulWeightNz", list(rows, {4, 16}),
                      list(kInt8, {2, 16, 32}, {2, 1, 1, 16, 32}), nullptr, list(scale, {2, 32}),
                      nullptr, nullptr, nullptr, list(kF32, {4}), device.tensor(kInt64, {2}),
                      nullptr, nullptr, nullptr, int64_t{3}, kZero, kOne, kZero, nullptr, kZero,
                      list(kBf16, {4, 32}), nullptr, nullptr);
  };
  EXPECT_EQ(grouped_matmul(kA2, kInt8, kBf16), 0);
  EXPECT_EQ(grouped_matmul(kA2, kInt8, kF32), kInvalid);
  EXPECT_EQ(grouped_matmul(kA3, kInt8, kF32), kInvalid);
  EXPECT_EQ(grouped_matmul(kA5, kInt8, kF32), 0);
  EXPECT_EQ(grouped_matmul(kA5, kFp8, kF32), kInvalid);
  EXPECT_TRUE(error_says("argument 1: fp8[4, 16]; argument 2: int8[2, 16, 32] NZ"));
}

TEST_F(StandIn, TheRecurrentRuleTakesAnF32StateFromRelease92) {
  const auto two_tokens = [&](const char* release, const Floats& lengths) {
    set("CANN_STAND_IN_RELEASE", release);
    Device device;
    Handle ones = device.tensor(kBf16, {2, 1, 1}, {1});
    const int status = device.run(
        "aclnnRecurrentGatedDeltaRule", ones, ones, ones, device.tensor(kBf16, {2, 1}, {0.5}),
        device.tensor(kF32, {2, 1, 1, 1}, {0}),
        device.tensor(kInt32, {std::ssize(lengths)}, lengths), device.tensor(kInt32, {2}, {0, 1}),
        nullptr, nullptr, device.tensor(kInt32, {1}, {1}), 1.0f, device.tensor(kBf16, {2, 1, 1}));
    return status != 0 ? status : device.synchronize();
  };
  EXPECT_EQ(two_tokens("9.1", {2}), kInvalid);
  EXPECT_EQ(two_tokens("9.2", {2}), 0);
  EXPECT_EQ(two_tokens("9.2", {1}), kFault);
  EXPECT_EQ(two_tokens("9.2", {0, 2}), kInvalid);
}

TEST_F(StandIn, AGraphKeepsItsArgumentsUntilAGroupIsUpdated) {
  constexpr int kRelaxed = 2;
  constexpr int kCaptured = 107027;
  Device device;
  Handle two = device.tensor(kF32, {1}, {2});
  Handle three = device.tensor(kF32, {1}, {3});
  Handle y = device.tensor(kF32, {1}, {0});
  Handle graph = nullptr;
  Handle group = nullptr;
  const auto replayed = [&] {
    EXPECT_EQ(call("aclmdlRIExecuteAsync", graph, device.stream) + device.synchronize(), 0);
    return device.read(y)[0];
  };
  const auto update = [&](const char* op, auto... operands) {
    call("aclmdlRICaptureTaskUpdateBegin", device.stream, group);
    device.run(op, operands..., y);
    return call("aclmdlRICaptureTaskUpdateEnd", device.stream);
  };
  call("aclmdlRICaptureBegin", device.stream, kRelaxed);
  call("aclmdlRICaptureTaskGrpBegin", device.stream);
  device.run("aclnnMul", two, two, y);
  call("aclmdlRICaptureTaskGrpEnd", device.stream, &group);
  ASSERT_EQ(call("aclmdlRICaptureEnd", device.stream, &graph), 0);
  device.synchronize();
  EXPECT_EQ(device.read(y), Floats{0});
  EXPECT_EQ(replayed(), 4);
  EXPECT_EQ(update("aclnnExp", two), kCaptured);
  EXPECT_EQ(update("aclnnMul", two, three), 0);
  EXPECT_EQ(replayed(), 6);
  call("aclmdlRIDestroy", graph);

  call("aclmdlRICaptureBegin", device.stream, kRelaxed);
  EXPECT_EQ(device.synchronize(), kCaptured);
  EXPECT_EQ(call("aclmdlRICaptureEnd", device.stream, &graph), kCaptured);
}

TEST_F(StandIn, DispatchChecksTheWindowAndTheChip) {
  const auto expect_dispatch = [&](const char* soc, const char* window, int64_t hidden,
                                   int status) {
    set("CANN_STAND_IN_SOC", soc);
    set("HCCL_BUFFSIZE", window);
    on_two_ranks([&](Rank& rank) {
      Device& on = rank.device;
      EXPECT_EQ(on.run("aclnnMoeDistributeDispatchV2", on.tensor(kBf16, {128, hidden}),
                       on.tensor(kInt32, {128, 1}, {0}), nullptr, nullptr, nullptr, rank.group,
                       int64_t{2}, int64_t{rank.id}, int64_t{2}, "", kOne, kZero, kZero, kZero,
                       kZero, kZero, kZero, kOne, nullptr, on.tensor(kBf16, {256, hidden}), nullptr,
                       on.tensor(kInt32, {256 * 128}), on.tensor(kInt64, {1}),
                       on.tensor(kInt32, {2}), on.tensor(kInt32, {1}), nullptr),
                status)
          << recent_error();
      if (status != 0) return;
      EXPECT_EQ(on.synchronize(), 0) << recent_error();
      EXPECT_EQ(rank.gather(on.allocate(4), on.allocate(8)), kTiling);  // the window is taken
    });
  };
  expect_dispatch(kA3, "2", 1024, 0);
  expect_dispatch(kA3, "1", 1024, kTiling);
  expect_dispatch(kA3, "200", 512, kTiling);
  expect_dispatch(kA2, "200", 512, 0);
}

TEST_F(StandIn, ProcessesMeetThoughOneNeverSynchronises) {
  const std::string root = make_root();
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const pid_t child = fork();
  Rank rank(child == 0 ? 1 : 0, root);
  char* sent = rank.device.allocate(4);
  char* received = rank.device.allocate(8);
  const float value = 5 + rank.id;
  call("aclrtMemcpy", sent, sizeof value, &value, sizeof value, kToDevice);
  rank.gather(sent, received);
  char signal = 0;
  close(ends[child == 0 ? 1 : 0]);
  if (child == 0) _exit(static_cast<int>(read(ends[0], &signal, 1)));

  EXPECT_EQ(rank.device.synchronize(), 0);
  EXPECT_EQ(rank.device.read(rank.device.view(received, kF32, {2})), (Floats{5, 6}));
  EXPECT_EQ(logged("HcclAllGather"), 2);
  close(ends[1]);
  waitpid(child, nullptr, 0);

  // The peer is gone. A caller's timeout leaves the work queued, and HCCL's own ends it.
  set("HCCL_EXEC_TIMEOUT", "1");
  rank.gather(sent, received);
  EXPECT_EQ(rank.device.synchronize(1), 507046);
  EXPECT_EQ(rank.device.synchronize(), 507014);
}

}  // namespace
}  // namespace cann_test
