#include "bindings/moe.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/files.h"
#include "diagnostics/moe_benchmark.h"
#include "sluice/moe.h"

namespace sluice::bindings {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using AnyArray = nb::ndarray<nb::ro>;

// A view that keeps its array alive.
struct HeldTensor {
  // numpy cannot export BF16, so such an array comes as 16-bit integers, with `holds_bf16` set.
  HeldTensor(const std::string& name, AnyArray held, bool holds_bf16) : array(std::move(held)) {
    using Code = nb::dlpack::dtype_code;
    struct Known {
      Code code;
      int bits;
      ElementType type;
    };
    constexpr std::array<Known, 6> kKnown = {{{Code::Bfloat, 16, ElementType::kBf16},
                                              {Code::Float, 16, ElementType::kF16},
                                              {Code::Float, 32, ElementType::kF32},
                                              {Code::Int, 8, ElementType::kInt8},
                                              {Code::Int, 32, ElementType::kInt32},
                                              {Code::Int, 64, ElementType::kInt64}}};
    if (array.device_type() != nb::device::cpu::value) {
      throw RequestError(name + " is not in the CPU's memory");
    }
    const Code code = holds_bf16 ? Code::Bfloat : static_cast<Code>(array.dtype().code);
    const auto* known = std::ranges::find_if(kKnown, [&](const Known& candidate) {
      return candidate.code == code && candidate.bits == array.dtype().bits;
    });
    if (known == kKnown.end()) {
      throw RequestError(name + " has a dtype other than bf16, f16, f32, int8, int32 or int64");
    }
    view.data = array.data();
    view.type = known->type;
    for (size_t axis = 0; axis < array.ndim(); ++axis) {
      view.shape.push_back(static_cast<int64_t>(array.shape(axis)));
      view.strides.push_back(array.stride(axis));
    }
  }

  AnyArray array;
  TensorView view;
};

using HeldMatrix = std::pair<const HeldTensor*, std::optional<const HeldTensor*>>;

std::optional<TensorView> view_of(std::optional<const HeldTensor*> tensor) {
  return tensor ? std::optional((*tensor)->view) : std::nullopt;
}

FfnView ffn_of(const std::vector<HeldMatrix>& matrices) {
  const auto matrix = [&](int i) {
    return MatrixView{matrices.at(i).first->view, view_of(matrices.at(i).second)};
  };
  return {matrix(0), matrix(1), matrix(2)};
}

void bind_group(nb::module_& module) {
  nb::class_<MoeOptions>(module, "MoeOptions")
      .def(nb::init<>())
      .def_rw("threads", &MoeOptions::threads)
      .def_rw("quantize", &MoeOptions::quantize)
      .def_rw("moe", &MoeOptions::moe)
      .def_rw("dispatch_mode", &MoeOptions::dispatch_mode)
      .def_rw("dispatch_dtype", &MoeOptions::dispatch_dtype)
      .def_rw("max_num_batched_tokens", &MoeOptions::max_num_batched_tokens);

  nb::class_<HeldTensor>(module, "Tensor")
      .def(nb::init<const std::string&, AnyArray, bool>(), "name"_a, "array"_a, "holds_bf16"_a)
      .def_prop_ro("shape", [](const HeldTensor& tensor) { return tensor.view.shape; });

  nb::class_<MoeGroup>(module, "MoeGroup")
      .def(nb::init<const MoeOptions&>(), "options"_a)
      .def_static("join", &MoeGroup::join, "name"_a, "rank"_a, "size"_a, "options"_a, "timeout"_a,
                  WithoutGil())
      .def_static("join_mpi", &MoeGroup::join_mpi, "communicator"_a, "options"_a, WithoutGil())
      .def("rank", &MoeGroup::rank)
      .def("size", &MoeGroup::size)
      .def(
          "local_experts",
          [](const MoeGroup& group, int experts) {
            const ExpertRange range = group.local_experts(experts);
            return std::pair(range.begin, range.end);
          },
          "experts"_a)
      .def(
          "pack",
          [](MoeGroup& group, int experts, int top_k, const std::vector<HeldMatrix>& routed,
             const std::optional<std::vector<HeldMatrix>>& shared) {
            return group.pack({experts, top_k, ffn_of(routed),
                               shared ? std::optional(ffn_of(*shared)) : std::nullopt});
          },
          "experts"_a, "top_k"_a, "routed"_a, "shared"_a.none(), WithoutGil())
      .def(
          "dispatch_ffn_combine",
          [](MoeGroup& group, int layer, const HeldTensor& hidden, const HeldTensor& expert_ids,
             const HeldTensor& weights, std::optional<const HeldTensor*> shared_weights,
             const nb::ndarray<float, nb::c_contig, nb::device::cpu>& out) {
            group.dispatch_ffn_combine(
                layer, {hidden.view, expert_ids.view, weights.view, view_of(shared_weights)},
                {out.data(), out.size()});
          },
          "layer"_a, "hidden"_a, "expert_ids"_a, "weights"_a, "shared_weights"_a.none(),
          "out"_a.noconvert(), WithoutGil())
      .def("refuse", &MoeGroup::refuse, "reason"_a, WithoutGil());
}

}  // namespace

void bind_moe(nb::module_& module) {
  bind_group(module);

  nb::class_<MoeBenchmarkOptions>(module, "MoeBenchmarkOptions")
      .def(nb::init<>())
      .def_rw("hidden_size", &MoeBenchmarkOptions::hidden_size)
      .def_rw("width", &MoeBenchmarkOptions::width)
      .def_rw("shared_width", &MoeBenchmarkOptions::shared_width)
      .def_rw("experts", &MoeBenchmarkOptions::experts)
      .def_rw("top_k", &MoeBenchmarkOptions::top_k)
      .def_rw("ranks", &MoeBenchmarkOptions::ranks)
      .def_rw("tokens", &MoeBenchmarkOptions::tokens)
      .def_rw("skew", &MoeBenchmarkOptions::skew)
      .def_rw("link", &MoeBenchmarkOptions::link)
      .def_rw("repeat", &MoeBenchmarkOptions::repeat)
      .def_rw("trace", &MoeBenchmarkOptions::trace);

  module.def("run_moe_benchmark", &run_moe_benchmark, "benchmark"_a, "options"_a, WithoutGil());
  module.def("replace_file", &replace_file, "file"_a, "content"_a);
}

}  // namespace sluice::bindings
