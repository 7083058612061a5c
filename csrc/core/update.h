// An optimizer's step, and what every rule does to one block, for a GPU thread and a CPU vector alike: scaling the
// gradient, the non-finite guard, and moving a weight with stochastic rounding.
//
// A `Block` is a back end's view of the elements. Its fields `weights`, `gradients`, `factors`, `first` and `second`
// answer to get(field, k) and put(field, k, bits) for k below Block::kCount, and `header` is the quantized state's.
// Block::kLanes lanes share the block, in runs of Block::kRun neighbouring elements.
//
// A rule is an overload of apply_rule for its state's format: see core/adam.h and core/momentum.h.
#pragma once

#include "core/noise.h"
#include "core/types.h"

namespace tinsmith {

// What the tensors of one batch have in common.
struct UpdateShared {
  float beta1;             // what the first moment keeps of itself
  float first_gain;        // and what it takes of the gradient
  float keep;              // 1 - lr * decoupled weight decay
  float coupled_decay;     // the L2 term
  float gradient_scale;    // clipping, loss scale and the sign of `maximize`
  float largest_gradient;  // once it is scaled
  // Adam's:
  float beta2;
  float second_gain;  // sqrt(1 - beta2)
  float epsilon;
  float ratio_limit;  // exact Adam keeps |m| <= ratio_limit * sqrt(v)
  // The other rules':
  float carry;  // the moment's share of the direction
  float blend;  // the gradient's
  u32 flags;
  u32 padding;
  Layout weights;
  Layout gradients;
  Layout state;  // always contiguous
};

TS_CONSTEXPR u32 kSignedDirection = 1;
TS_CONSTEXPR u32 kFactored = 2;  // Adafactor: each gradient is first multiplied by its factor from core/factors.h

// One tensor, or a slice of one.
struct UpdateItem {
  u64 start;  // the slice's first element
  u64 count;  // the whole tensor's elements
  u32 noise_key;
  float rate;        // lr; for Adam, over 1 - beta1^step
  float correction;  // for Adam, 1 / sqrt(1 - beta2^step); otherwise what dampening leaves of the gradient
  u32 wide;          // which operands are contiguous and aligned for 16-byte access
};

TS_CONSTEXPR u32 kWideWeights = 1;
TS_CONSTEXPR u32 kWideGradients = 2;
TS_CONSTEXPR u32 kWideFactors = 4;  // no run crosses a row's end

// Where a slice's first element finds its factors.
struct FactorPlace {
  u32 columns_at;
  u32 row_at;
  u32 columns;
  u32 column;
};

// Where a tensor lies in an int8 weight, of which it may be a part.
struct CodePlace {
  u32 first_group;
  u32 blocks;  // of the whole weight
};

struct UpdateDispatch {
  UpdateItem item;
  FactorPlace factors;
  CodePlace codes;
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/formats.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kAtLeastTwoBit = 0x40000000U;  // set in every float that is >= 2, infinite or NaN

// Makes the gradients safe to square and returns the scale that is still to be applied to them. Ordinary gradients
// are below 2, which one OR per element shows, and need nothing done.
template <int WeightType, int GradientType, class Block>
TS_FUNCTION float read_gradients(TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared, TS_THREAD F32* gradients,
                                 TS_THREAD bool& non_finite) {
  U32 seen = splat(0U);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    gradients[k] = widen<GradientType>(get(block.gradients, k));
    seen |= as_bits(gradients[k]);
  }
  if (!any_lane(seen & kAtLeastTwoBit) && shared.coupled_decay == 0.0F) return shared.gradient_scale;

  U32 faults = splat(0U);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    faults |= non_finite_mask(gradients[k]);
    const F32 decay = finite_or_zero(widen<WeightType>(get(block.weights, k))) * shared.coupled_decay;
    const F32 scaled = fused(finite_or_zero(gradients[k]), splat(shared.gradient_scale), decay);
    gradients[k] = clamp_magnitude(scaled, splat(shared.largest_gradient));
  }
  non_finite = non_finite || any_lane(faults);
  return 1.0F;
}

template <class Block>
TS_FUNCTION Noise element_noise(U32 counter, int k) {
  return sample_noise(counter + u32(k / Block::kRun * Block::kLanes * Block::kRun + k % Block::kRun) * kNoiseStride);
}

TS_FUNCTION F32 moved_weight(F32 weight, F32 direction, float keep, float rate) {
  return fused(direction, splat(-rate), weight * keep);
}

template <int WeightType, class Block>
TS_FUNCTION void move_weight(TS_THREAD Block& block, int k, F32 direction, U32 noise, float keep, float rate) {
  const F32 weight = moved_weight(widen<WeightType>(get(block.weights, k)), direction, keep, rate);
  put(block.weights, k, narrow<WeightType>(weight, noise));
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include <variant>
#include <vector>

#include "core/operand.h"
#include "tinsmith/optim.h"

namespace tinsmith {

// Lion, SGD or Adafactor, in the terms of core/momentum.h.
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
  bool factored = false;  // Adafactor, likewise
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
  // If not 0, `weights` has the handle of a whole int8 weight of so many elements, and the type fp32.
  u64 int8_count = 0;
  // For Adafactor: the whole parameter's columns, and the place of its factors.
  u64 columns = 0;
  u64 factors_at = 0;
};

struct UpdateCall {
  std::variant<AdamOptions, MomentumOptions> options;
  double gradient_scale = 1;
  std::vector<UpdateTensor> tensors;
  void* factors = nullptr;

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
MomentumOptions checked(const AdafactorOptions& options);

UpdateShared update_shared(const UpdateCall& call, const UpdateTensor& tensor);
// For the slice that begins at the tensor's element `start`.
UpdateDispatch update_dispatch(const UpdateCall& call, const UpdateTensor& tensor, u64 start = 0);

}  // namespace tinsmith
#endif  // TS_HOST
