// An Adam step as the host describes it to a back end, and the scalars that follow from it. Host only.
#pragma once

#include <vector>

#include "core/adam_arguments.h"
#include "core/operand.h"
#include "core/state_format.h"
#include "tinsmith/optim.h"

namespace tinsmith {

struct AdamTensor {
  Operand weights;
  Operand gradients;  // of the weights' type, or fp32
  void* first = nullptr;
  void* second = nullptr;  // both as Operand::handle, and aligned to kWideBytes
  int bits = 32;
  u64 step = 1;    // this step's number, from 1
  u64 index = 0;   // the parameter's place in its optimizer
  u64 offset = 0;  // of the first element in the whole parameter, where this is a part of it
};

struct AdamCall {
  AdamOptions options;
  double gradient_scale = 1;
  std::vector<AdamTensor> tensors;
};

struct StateBytes {
  u64 first;
  u64 second;
};

constexpr u64 block_elements(int bits) { return bits == 4 ? +StateFormat<4>::kBlock : +StateFormat<8>::kBlock; }

StateBytes state_bytes(u64 count, int bits);

// Throws std::invalid_argument, naming the option.
void check_options(const AdamOptions& options);

AdamShared adam_shared(const AdamCall& call, const AdamTensor& tensor);
AdamItem adam_item(const AdamCall& call, const AdamTensor& tensor);

}  // namespace tinsmith
