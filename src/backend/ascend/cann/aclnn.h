#pragma once

// The operators that the back end launches. Each lists the parameters of its
// aclnn<Name>GetWorkspaceSize, without the closing workspace size and executor. No package has
// their headers; docs/internals/ascend-backend.md says what they were compared with.

#include <array>
#include <cstdint>
#include <vector>

#include "backend/ascend/tensor.h"

namespace sluice::ascend::aclnn {

// An empty Tensor, List or Ints is passed as null.
using T = Tensor;
struct List {
  Tensor only;
};
struct Scalar {
  float value;
  Type type = Type::kF32;  // or kInt32, for integer tensors
};
using Ints = std::vector<int64_t>;
using Int = int64_t;
using Text = const char*;

struct Symbol {
  const char* name;
};

template <typename... Params>
struct Operator : Symbol {};

// Elementwise. Inputs broadcast and are promoted, and the output may be an input.
inline constexpr Operator<T, T> kCopy{{"InplaceCopy"}};    // to, from; converts
inline constexpr Operator<T, T, Scalar, T> kAdd{{"Add"}};  // a + alpha * b
inline constexpr Operator<T, T, T> kMul{{"Mul"}};
inline constexpr Operator<T, Scalar, T> kScale{{"Muls"}};
inline constexpr Operator<T, Scalar, Scalar, T> kClamp{{"Clamp"}};
inline constexpr Operator<T, float, float, float, T> kNanToNum{{"NanToNum"}};  // NaN, +inf, -inf
inline constexpr Operator<T, T> kExp{{"Exp"}};
inline constexpr Operator<T, T> kSigmoid{{"Sigmoid"}};
inline constexpr Operator<T, T> kSilu{{"Silu"}};
inline constexpr Operator<T, Int, T> kGelu{{"GeluV2"}};                   // 1 for the tanh form
inline constexpr Operator<T, Scalar, Scalar, T> kSoftplus{{"Softplus"}};  // beta, threshold
inline constexpr Operator<T, T, T> kGreater{{"GtTensor"}};

// Along an axis. A bool after the axis keeps it, with size 1.
inline constexpr Operator<T, Ints, bool, acl::DataType, T> kSum{{"ReduceSum"}};
inline constexpr Operator<T, Ints, bool, T> kMax{{"Amax"}};
inline constexpr Operator<T, Int, bool, T> kArgMax{{"ArgMax"}};
inline constexpr Operator<T, Int, acl::DataType, T> kCumsum{{"Cumsum"}};
// x, stable, axis, descending -> values, indices
inline constexpr Operator<T, bool, Int, bool, T, T> kSort{{"Sort"}};
// base, axis, indices, values, reduction -> out
inline constexpr Operator<T, Int, T, T, Int, T> kScatter{{"Scatter"}};
inline constexpr Operator<T, Int, T, T> kIndexSelect{{"IndexSelect"}};
// table, indices [n, 1], rows
inline constexpr Operator<T, T, T> kScatterRows{{"ScatterNdUpdate"}};
// x, gamma, epsilon -> y, 1 / rms
inline constexpr Operator<T, T, double, T, T> kRmsNorm{{"RmsNorm"}};
inline constexpr Operator<T, Int, T> kSwiGlu{{"SwiGlu"}};
// x, smoothing -> codes, scales
inline constexpr Operator<T, T, T, T> kDynamicQuant{{"DynamicQuant"}};

// x, weight -> out; then the cube's math type
using Matmul = Operator<T, T, T, int8_t>;
inline constexpr Matmul kMatmul{{"Matmul"}};
inline constexpr Matmul kMatmulNz{{"MatmulWeightNz"}};
// x, weight, the scales of x, weight and y, their offsets, bias, two transpositions, group size
using QuantMatmul = Operator<T, T, T, T, T, T, T, T, T, bool, bool, Int, T>;
inline constexpr QuantMatmul kQuantMatmul{{"QuantMatmulV5"}};
inline constexpr QuantMatmul kQuantMatmulNz{{"QuantMatmulWeightNz"}};

inline constexpr Operator<T, List, List,             // query, key, value
                          T, T, Ints, Ints,          // position bias, mask, query and key lengths
                          T, T, T, T, T, T, T,       // quantisation
                          T, T, T,                   // block table, left paddings
                          T, T, T, T,                // quantisation of keys and values
                          T, T, Ints, T, T, T,       // shared prefix, separate RoPE parts
                          T, T,                      // query scale, sinks
                          Int, double, Int, Int,     // heads, scale, window before and after
                          Text, Int, Int, Int,       // layout, KV heads, sparse mode, precision
                          Int, Int, bool, Int, Int,  // block size, quantisation and LSE modes
                          Int, T, T>                 // query quantisation -> out, LSE
    kAttention{{"FusedInferAttentionScoreV4"}};
// A5 refuses the versions before this, which only it has.
inline constexpr Operator<T, List, List, T, T, Ints, Ints, T, T, T, T, T, T, T,  // as V4
                          T, T, T, T, T, T, T, T, T, Ints, T, T, T,              // as V4
                          T, T, Ints, Ints,  // query scale, sinks, starts of queries and keys
                          Int, double, Int, Int, Text, Int, Int, Int, Int, Int, bool, Int,
                          Int,       // as V4
                          Int, Int,  // query quantisation, position bias type
                          T, T>
    kAttentionV5{{"FusedInferAttentionScoreV5"}};

// q, k, v, beta, states, lengths, a slot per token, g, gk, accepted tokens, scale -> out
inline constexpr Operator<T, T, T, T, T, T, T, T, T, T, float, T> kRecurrentDelta{
    {"RecurrentGatedDeltaRule"}};
// q, k, v, beta, first state, lengths, g, scale -> out, last state
inline constexpr Operator<T, T, T, T, T, T, T, float, T, T> kChunkDelta{{"ChunkGatedDeltaRule"}};

// logits, finished, k, renormalise, keep the softmax -> weights, experts, softmax
inline constexpr Operator<T, T, Int, Int, bool, T, T, T> kGating{{"MoeGatingTopKSoftmaxV2"}};
inline constexpr Operator<T, T, T, T,          // x, experts, scale, offset
                          Int, Int, Int, Int,  // pairs, capacity, expert count, drop mode
                          Int, bool, Int, Ints,
                          Int,         // count type and flag, quant, range, index type
                          T, T, T, T>  // rows, each pair's row, counts, scales
    kInitRouting{{"MoeInitRoutingV3"}};
// rows, each pair's row, weights, padded, shape -> out
inline constexpr Operator<T, T, T, bool, Ints, T> kUnpermute{{"MoeTokenUnpermute"}};
inline constexpr Operator<List, List, List, List,         // x, weight, bias, scale
                          List, List, List, List,         // offsets, antiquant scale, token scales
                          T, List, List, List,            // groups, activation inputs
                          Int, Int, Int, Int, Ints, Int,  // split, group and list type, the rest
                          List, List, List>               // out, activation outputs
    kGroupedMatmul{{"GroupedMatmulWeightNz"}};
inline constexpr Operator<T, T, T, T, T,                  // x, experts, smoothing, mask, weights
                          Text, Int, Int, Int,            // group, ranks, rank, expert count
                          Text, Int, Int, Int, Int, Int,  // tensor parallelism, shared experts
                          Int, Int, Int, Text,  // quant, global batch, count type, algorithm
                          T, T, T, T, T, T, T>  // rows, scales, notes, counts, three more notes
    kDispatch{{"MoeDistributeDispatchV2"}};
inline constexpr Operator<T, T, T, T, T,                  // rows, experts, two notes, weights
                          T, T, T, T, T, T, T,            // reserved, but for the sixth: a note
                          Text, Int, Int, Int,            // group, ranks, rank, expert count
                          Text, Int, Int, Int, Int, Int,  // tensor parallelism, shared experts
                          Int, Int, Int, Int, Text,       // global batch, three modes, algorithm
                          T>
    kCombine{{"MoeDistributeCombineV2"}};

// Without these nothing runs.
inline constexpr std::array<const Symbol*, 31> kRequired = {
    &kCopy,        &kAdd,           &kMul,    &kScale,        &kClamp,     &kNanToNum,
    &kExp,         &kSigmoid,       &kSilu,   &kSoftplus,     &kGreater,   &kSum,
    &kMax,         &kArgMax,        &kCumsum, &kSort,         &kScatter,   &kIndexSelect,
    &kScatterRows, &kRmsNorm,       &kSwiGlu, &kDynamicQuant, &kMatmul,    &kMatmulNz,
    &kQuantMatmul, &kQuantMatmulNz, &kGating, &kInitRouting,  &kUnpermute, &kGroupedMatmul,
    &kGelu};
// Only some chips and releases have these.
inline constexpr std::array<const Symbol*, 6> kOptional = {
    &kAttention, &kAttentionV5, &kRecurrentDelta, &kChunkDelta, &kDispatch, &kCombine};

}  // namespace sluice::ascend::aclnn
