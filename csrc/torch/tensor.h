// What every binding takes from torch's stable interface.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <cstdint>

#include "tinsmith/runtime.h"

namespace tinsmith::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// On torch's own thread pool, so that torch.set_num_threads holds.
inline void torch_threads(std::size_t count, const RangeFunction& work) {
  torch::stable::parallel_for(0, static_cast<std::int64_t>(count), 1, [&work](std::int64_t begin, std::int64_t end) {
    work(static_cast<std::size_t>(begin), static_cast<std::size_t>(end));
  });
}

}  // namespace tinsmith::binding
