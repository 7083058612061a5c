// One call of attention, as the host code of every back end receives it. Host only.
#pragma once

#include "core/attention_arguments.h"

namespace tinsmith {

// Tensors are Operand::handle values. An absent mask is any tensor.
struct AttentionOperands {
  AttentionShared shared{};  // but for the grid
  int type = kFloat32;
  void* query = nullptr;
  void* key = nullptr;
  void* value = nullptr;
  void* bias = nullptr;
  void* key_mask = nullptr;
  void* segments = nullptr;
  void* output = nullptr;
  void* statistics = nullptr;
};

struct AttentionGradients {
  void* grad_output = nullptr;
  void* terms = nullptr;  // a GPU's scratch, of four floats for each query
  void* grad_query = nullptr;
  void* grad_key = nullptr;
  void* grad_value = nullptr;
};

}  // namespace tinsmith
