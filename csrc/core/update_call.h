// An optimizer's step as the host describes it to a back end, and the scalars that follow from it. Host only.
#pragma once

#include <variant>
#include <vector>

#include "core/operand.h"
#include "core/update_arguments.h"
#include "tinsmith/optim.h"

namespace tinsmith {

// Lion or SGD, in the terms of core/momentum.h.
struct MomentumOptions {
  double lr = 0;
  double decay = 0;
  double gain = 0;
  double carry = 0;
  double blend = 0;
  double dampening = 0;  // the share of the gradient that is dropped, from the second step on
  double weight_decay = 0;
  bool only_sign = false;  // Lion, whose weight decay is also decoupled
  u64 seed = 0;
};

struct UpdateTensor {
  Operand weights;
  Operand gradients;  // of the weights' type, or fp32
  void* first = nullptr;
  void* second = nullptr;  // both as Operand::handle, and aligned to kWideBytes; null where the state has no such array
  int bits = 32;           // 0 for no state
  u64 step = 1;            // this step's number, from 1
  u64 index = 0;           // the parameter's place in its optimizer
  u64 offset = 0;          // of the first element in the whole parameter, where this is a part of it

  [[nodiscard]] int kernel_bits() const { return bits == 0 ? 32 : bits; }
};

struct UpdateCall {
  std::variant<AdamOptions, MomentumOptions> options;
  double gradient_scale = 1;
  std::vector<UpdateTensor> tensors;

  [[nodiscard]] int moments() const { return std::holds_alternative<AdamOptions>(options) ? 2 : 1; }
};

// What kernels are named and counted by.
constexpr const char* update_op(int moments) { return moments == 2 ? "adam" : "momentum"; }

struct StateBytes {
  u64 first;
  u64 second;
};

StateBytes state_bytes(u64 count, int bits, int moments);

// Each throws std::invalid_argument, naming the option.
void check_options(const AdamOptions& options);
MomentumOptions checked(const LionOptions& options);
MomentumOptions checked(const SgdOptions& options);

UpdateShared update_shared(const UpdateCall& call, const UpdateTensor& tensor);
UpdateItem update_item(const UpdateCall& call, const UpdateTensor& tensor);

}  // namespace tinsmith
