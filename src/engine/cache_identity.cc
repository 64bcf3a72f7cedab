#include "engine/cache_identity.h"

#include <link.h>

#include <sstream>

#include "base/text.h"
#include "executor/handshake.h"

namespace sluice {
namespace {

// The machine code and constants of this library, its plugins and libm. Unlike a number that must
// be raised, this cannot miss a change to a kernel.
std::string code_version() {
  std::set<size_t> hashes;
  const auto add_object = [](dl_phdr_info* object, size_t, void* found) {
    const std::span headers(object->dlpi_phdr, object->dlpi_phnum);
    const auto own_address = reinterpret_cast<uintptr_t>(&code_version) - object->dlpi_addr;
    const bool is_own = std::ranges::any_of(headers, [&](const auto& header) {
      return header.p_type == PT_LOAD && own_address - header.p_vaddr < header.p_memsz;
    });
    const std::string name = std::filesystem::path(object->dlpi_name).filename();
    if (!is_own && !name.starts_with("libsluice") && !name.starts_with("libm.")) return 0;
    for (const auto& header : headers) {
      if (header.p_type != PT_LOAD || (header.p_flags & PF_W) != 0) continue;
      const auto* start = reinterpret_cast<const char*>(object->dlpi_addr + header.p_vaddr);
      static_cast<std::set<size_t>*>(found)->insert(
          std::hash<std::string_view>()({start, header.p_filesz}));
    }
    return 0;
  };
  dl_iterate_phdr(add_object, &hashes);
  return join(hashes);
}

void describe_weights(const auto& weights, const std::vector<TensorPlan>& tensors,
                      std::ostream& text) {
  auto tensor = tensors.begin();
  weights.for_each([&](const Weight& weight) {
    const auto [format, rotation] = *tensor++;
    text << weight.files_version << dtype_name(format) << ' ' << rotation << ' ';
  });
  text << '\n';
}

}  // namespace

Digest cache_identity(const Checkpoint& checkpoint, const Plan& plan) {
  std::ostringstream text;
  const Device& device = plan.device;
  text << join(std::vector{code_version(), checkpoint.config, concat(fingerprint(checkpoint)),
                           device.profile.label, device.isa, device.operators, concat(plan.tp_size),
                           plan.expert_device().isa},
               "\n")
       << '\n';
  describe_weights(checkpoint.weights, plan.tensors, text);
  if (plan.speculation.uses_head && checkpoint.draft)
    describe_weights(*checkpoint.draft, plan.speculation.tensors, text);
  if (plan.vision && checkpoint.vision) {
    describe_weights(*checkpoint.vision, plan.vision->tensors, text);
    text << std::hexfloat;
    for (int channel = 0; channel < kImageChannels; ++channel)
      text << plan.vision->spec.mean[channel] << plan.vision->spec.deviation[channel];
  }
  if (plan.moe && plan.moe->lossy)
    text << wire_name(plan.moe->normal_wire) << wire_name(plan.moe->low_latency_wire);
  // Only the CPU's bits are the same for every number of ranks and every path.
  if (!device.profile.uses_host_memory) text << plan.ranks << (plan.moe && plan.moe->fused);
  return sha256(std::as_bytes(std::span(text.view())));
}

}  // namespace sluice
