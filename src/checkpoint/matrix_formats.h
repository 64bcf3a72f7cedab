#pragma once

#include <string>

#include "base/function_ref.h"
#include "checkpoint/model_weights.h"
#include "checkpoint/quantization.h"
#include "checkpoint/stored_rows.h"

namespace sluice {

// Gives the tensor of a name and marks it as used, or gives null.
using TakeTensor = FunctionRef<const StoredTensor*(const std::string& name)>;

// The names under which the codes of the tensor `name` may be stored.
std::vector<std::string> stored_names(const std::string& name);

// Tells from the tensors themselves how the one called `name` is stored, and checks their shapes.
StoredMatrix describe_matrix(const std::string& name, const Shape& shape, bool may_be_quantized,
                             const DeclaredQuantization& declared, TakeTensor take);

}  // namespace sluice
