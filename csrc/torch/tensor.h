// What every binding takes from torch's stable interface.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace tinsmith::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

}  // namespace tinsmith::binding
