#include "backend/ascend/communicator.h"

#include <algorithm>

#include "base/text.h"
#include "comm/messages.h"

namespace sluice::ascend {
namespace {

void check_hccl(hccl::Result result, const char* call, const Tensor& rows = {}) {
  if (result == hccl::Result::kSuccess) return;
  throw_cann_error(static_cast<int>(result),
                   rows.present() ? concat(call, '(', rows.describe(), ')') : call);
}

hccl::DataType hccl_type(Type type) {
  switch (type) {
    case Type::kBf16:
      return hccl::DataType::kBf16;
    case Type::kF16:
      return hccl::DataType::kF16;
    case Type::kF32:
      return hccl::DataType::kF32;
    case Type::kInt32:
      return hccl::DataType::kInt32;
    case Type::kInt64:
      return hccl::DataType::kInt64;
    default:
      return hccl::DataType::kInt8;
  }
}

// HCCL waits minutes for a rank that never comes, so rank 0 first hears from them all.
hccl::RootInfo share_root_info(Transport& transport) {
  hccl::RootInfo root{};
  Message message;
  if (transport.rank() > 0) {
    message.send(transport, 0);
    message.receive(transport, 0);
    message.take(root);
    return root;
  }
  for (int rank = 1; rank < transport.size(); ++rank) message.receive(transport, rank);
  check_hccl(collectives().HcclGetRootInfo(&root), "HcclGetRootInfo");
  message.clear();
  message.put(root);
  for (int rank = 1; rank < transport.size(); ++rank) message.send(transport, rank);
  return root;
}

// In elements.
struct Splits {
  Splits(const std::vector<uint64_t>& rows, uint64_t row_size) {
    for (const uint64_t count : rows) {
      counts.push_back(count * row_size);
      offsets.push_back(total_rows * row_size);
      total_rows += count;
    }
  }

  std::vector<uint64_t> counts, offsets;
  int64_t total_rows = 0;
};

}  // namespace

Communicator::Communicator(Context& context, Transport& transport)
    : context_(context), ranks_(transport.size()) {
  const hccl::Library& library = collectives();
  const hccl::RootInfo root = share_root_info(transport);
  check_hccl(library.HcclCommInitRootInfo(ranks_, &root, transport.rank(), &handle_),
             "HcclCommInitRootInfo");
  const hccl::Result named = library.HcclGetCommName(handle_, name_.data());
  if (named != hccl::Result::kSuccess) library.HcclCommDestroy(handle_);
  check_hccl(named, "HcclGetCommName");
}

Communicator::~Communicator() {
  if (context_.stream().finish()) collectives().HcclCommDestroy(handle_);
}

Tensor Communicator::all_gather(const Tensor& rows) {
  Dims dims = rows.dims;
  dims[0] *= ranks_;
  Tensor all = context_.scratch(rows.type, dims);
  check_hccl(collectives().HcclAllGather(rows.data(), all.data(), rows.size(), hccl_type(rows.type),
                                         handle_, context_.queue()),
             "HcclAllGather", rows);
  return all;
}

Tensor Communicator::all_to_all(const Tensor& rows, const std::vector<uint64_t>& sent,
                                const std::vector<uint64_t>& received) {
  const uint64_t row_size = rows.size() / rows.dims[0];
  const Splits out(sent, row_size);
  const Splits in(received, row_size);
  Dims dims = rows.dims;
  dims[0] = std::max<int64_t>(in.total_rows, 1);
  Tensor arrived = context_.scratch(rows.type, dims);
  const hccl::DataType type = hccl_type(rows.type);
  check_hccl(collectives().HcclAlltoAllV(rows.data(), out.counts.data(), out.offsets.data(), type,
                                         arrived.data(), in.counts.data(), in.offsets.data(), type,
                                         handle_, context_.queue()),
             "HcclAlltoAllV", rows);
  return arrived;
}

}  // namespace sluice::ascend
