// libhccl: communicators and collectives.
#include <cstring>

#include "core/group.h"
#include "core/machine.h"
#include "core/tensor.h"

#define EXPECT_POINTERS(...) STAND_IN_EXPECT(kHcclNullPointer, "expected", __VA_ARGS__)
#define EXPECT_PARAMETER(...) STAND_IN_EXPECT(kHcclParameter, "expected", __VA_ARGS__)

namespace stand_in {
namespace {

constexpr int64_t kDefaultWindowMebibytes = 200;

// HCCL numbers its types differently from ACL.
Type type_of(int hccl_type) {
  switch (hccl_type) {
    case 0:
      return kInt8;
    case 2:
      return kInt32;
    case 3:
      return kF16;
    case 4:
      return kF32;
    case 5:
      return kInt64;
    case 7:
      return kUint8;
    case 11:
      return kBf16;
    case 15:
    case 16:
      EXPECT_PARAMETER(chip() == Chip::kA5);
      return hccl_type == 15 ? kFp8E4M3 : kFp8E5M2;
    default:
      fail(kHcclParameter, "type %d is not modelled", hccl_type);
  }
}

std::shared_ptr<Group> group_for_collectives(const void* communicator) {
  auto group = look_up<Group>(communicator, kHcclParameter);
  group->reserve_for("HCCL's collectives");
  return group;
}

// A stretch of device memory.
struct Part {
  Address address;
  int64_t bytes;

  std::string read() const { return {device_bytes(address, bytes), static_cast<size_t>(bytes)}; }

  void write(const std::string& message, int sender) const {
    if (std::ssize(message) != bytes)
      fail(kKernelFault, "rank %d sent %zu bytes, not %ld", sender, message.size(), bytes);
    message.copy(device_bytes(address, bytes), bytes);
  }
};

std::vector<Part> parts_of(const void* buffer, const uint64_t* counts, const uint64_t* offsets,
                           Type type, int ranks) {
  EXPECT_POINTERS(buffer != nullptr && counts != nullptr && offsets != nullptr);
  std::vector<Part> parts(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    EXPECT_PARAMETER(counts[rank] <= UINT32_MAX);
    parts[rank] = {address_of(buffer) + offsets[rank] * size_of(type),
                   static_cast<int64_t>(counts[rank]) * size_of(type)};
  }
  return parts;
}

}  // namespace

CANN_API Status HcclGetRootInfo(char* root_info) {
  return entry(__func__, kHcclInternal, [&] {
    EXPECT_POINTERS(root_info != nullptr);
    current_device();
    Group::make_root_info(root_info);
  });
}

CANN_API Status HcclCommInitRootInfo(uint32_t ranks, const char* root_info, uint32_t rank,
                                     void** communicator) {
  return entry(__func__, kHcclInternal, [&] {
    EXPECT_POINTERS(root_info != nullptr && communicator != nullptr);
    const int64_t window = setting("HCCL_BUFFSIZE", kDefaultWindowMebibytes) * kMebibyte;
    *communicator = Group::join(root_info, ranks, rank, window);
  });
}

CANN_API Status HcclCommDestroy(void* communicator) {
  return entry(__func__, kHcclInternal, [&] { Group::leave(communicator); });
}

CANN_API Status HcclGetCommName(void* communicator, char* name) {
  return entry(__func__, kHcclInternal, [&] {
    constexpr size_t kNameBytes = 128;
    EXPECT_POINTERS(name != nullptr);
    std::memset(name, 0, kNameBytes);
    look_up<Group>(communicator, kHcclParameter)->name().copy(name, kNameBytes - 1);
  });
}

CANN_API Status HcclAllGather(void* send, void* receive, uint64_t count, int hccl_type,
                              void* communicator, void* stream) {
  return entry(__func__, kHcclInternal, [&] {
    EXPECT_POINTERS(send != nullptr && receive != nullptr);
    const auto group = group_for_collectives(communicator);
    const Type type = type_of(hccl_type);
    const int64_t bytes = count * size_of(type);
    group->enqueue(Stream::current(stream), "HcclAllGather", [=] {
      const auto messages = group->gather(text("HcclAllGather of %s", name_of(type)),
                                          Part{address_of(send), bytes}.read());
      for (int rank = 0; rank < group->ranks(); ++rank)
        Part{address_of(receive) + rank * bytes, bytes}.write(messages[rank], rank);
    });
  });
}

CANN_API Status HcclAlltoAllV(const void* send, const uint64_t* send_counts,
                              const uint64_t* send_offsets, int send_type, const void* receive,
                              const uint64_t* receive_counts, const uint64_t* receive_offsets,
                              int receive_type, void* communicator, void* stream) {
  return entry(__func__, kHcclInternal, [&] {
    EXPECT_PARAMETER(send != receive && send_type == receive_type);
    const auto group = group_for_collectives(communicator);
    const Type type = type_of(send_type);
    const int ranks = group->ranks();
    const auto outgoing = parts_of(send, send_counts, send_offsets, type, ranks);
    const auto incoming = parts_of(receive, receive_counts, receive_offsets, type, ranks);
    log_event(text("dispatched.%s", name_of(type)));
    group->enqueue(Stream::current(stream), "HcclAlltoAllV", [=] {
      for (int target = 0; target < ranks; ++target) {
        const auto messages =
            group->gather(text("HcclAlltoAllV of %s", name_of(type)), outgoing[target].read());
        if (target != group->rank()) continue;
        for (int rank = 0; rank < ranks; ++rank) incoming[rank].write(messages[rank], rank);
      }
    });
  });
}

}  // namespace stand_in
