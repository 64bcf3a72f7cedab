#include <algorithm>
#include <utility>

#include "comm/mpi_transport.h"
#include "comm/shared_memory.h"
#include "operator/moe_operator.h"
#include "sluice/moe.h"

namespace sluice {

MoeGroup::MoeGroup(std::unique_ptr<MoeOperator> joined) : operator_(std::move(joined)) {}

MoeGroup::MoeGroup(const MoeOptions& options)
    : MoeGroup(std::make_unique<MoeOperator>(nullptr, 1, options)) {}

MoeGroup MoeGroup::join(const std::string& name, int rank, int size, const MoeOptions& options,
                        std::chrono::milliseconds timeout) {
  auto transport = join_shared_memory(name, rank, size, timeout);
  return MoeGroup(std::make_unique<MoeOperator>(std::move(transport), size, options));
}

MoeGroup MoeGroup::join_mpi(int communicator, const MoeOptions& options) {
  auto transport = join_mpi_communicator(communicator);
  const int sharing_ranks = std::min(mpi_ranks_on_this_host(), transport->size());
  return MoeGroup(std::make_unique<MoeOperator>(std::move(transport), sharing_ranks, options));
}

MoeGroup::MoeGroup(MoeGroup&&) noexcept = default;
MoeGroup& MoeGroup::operator=(MoeGroup&&) noexcept = default;
MoeGroup::~MoeGroup() = default;

int MoeGroup::rank() const { return operator_->rank(); }
int MoeGroup::size() const { return operator_->size(); }
ExpertRange MoeGroup::local_experts(int experts) const { return operator_->local_experts(experts); }

int MoeGroup::pack(const MoeLayerView& layer) { return operator_->pack(layer); }

void MoeGroup::dispatch_ffn_combine(int layer, const MoeTokens& tokens, std::span<float> out) {
  operator_->dispatch_ffn_combine(layer, tokens, out);
}

void MoeGroup::refuse(const std::string& reason) { operator_->refuse(reason); }

}  // namespace sluice
