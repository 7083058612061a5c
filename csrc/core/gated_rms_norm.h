// y = x r weight activation(gate), where r is as in core/rms_norm.h and the activation is SiLU or the sigmoid.
//
// It is made for the short rows of a head: the lanes pass over a row twice, and find it in the cache the second time.
#pragma once

#include "core/rms_norm.h"

namespace tinsmith {

struct GatedNormShared {
  RmsNormShared norm;  // its strides are unused: all tensors are contiguous
  u32 silu;
  u32 backward;
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/exponential.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type, int WeightType>
struct GatedNormTensors {
  const TS_DEVICE Stored<Type>* x;
  const TS_DEVICE Stored<Type>* gate;
  const TS_DEVICE Stored<WeightType>* weight;
  const TS_DEVICE Stored<Type>* grad_output;
  TS_DEVICE Stored<Type>* output;
  TS_DEVICE Stored<Type>* grad_gate;
  TS_DEVICE Stored<kFloat32>* sums;
};

TS_FUNCTION Sigmoid gate_activation(F32 gate, u32 silu) {
  const Sigmoid plain = sigmoid(gate);
  const Sigmoid weighted = {gate * plain.value, fused(gate, plain.slope, plain.value)};
  return silu != 0U ? weighted : plain;
}

// `rank` is the row's place in its band.
template <int Type, int WeightType, bool Backward>
TS_FUNCTION void gated_norm_row(GatedNormTensors<Type, WeightType> tensors, TS_CONSTANT GatedNormShared& shared,
                                u64 band, u32 rank, u32 lane) {
  const u32 width = shared.norm.width;
  const u64 first = (band * shared.norm.band_rows + rank) * width;
  NormSums sums = {};
  for (u32 at = 0U; at < width; at += kStretchLanes) {
    const F32 x = read_stretch<Type>(tensors.x + first + at, width - at, lane);
    F32 pulled = splat(0.0F);
    if (Backward) {
      const F32 gate = read_stretch<Type>(tensors.gate + first + at, width - at, lane);
      const F32 grad_output = read_stretch<Type>(tensors.grad_output + first + at, width - at, lane);
      const F32 weight = read_stretch<WeightType>(tensors.weight + at, width - at, lane);
      pulled = grad_output * gate_activation(gate, shared.silu).value * weight;
    }
    sums = with_element(sums, x, pulled);
  }
  sums.squares = stretch_sum(sums.squares);
  if (Backward) sums.products = stretch_sum(sums.products);
  const NormScales scales = norm_scales(sums, shared.norm);

  for (u32 at = 0U; at < width; at += kStretchLanes) {
    const u32 count = width - at;
    const F32 unit = read_stretch<Type>(tensors.x + first + at, count, lane) * scales.inverse;
    const F32 weight = read_stretch<WeightType>(tensors.weight + at, count, lane);
    const Sigmoid opening = gate_activation(read_stretch<Type>(tensors.gate + first + at, count, lane), shared.silu);
    if (!Backward) {
      write_stretch<Type>(tensors.output + first + at, count, lane, unit * weight * opening.value);
      continue;
    }
    const F32 grad_output = read_stretch<Type>(tensors.grad_output + first + at, count, lane);
    const F32 gated = grad_output * opening.value;
    write_stretch<Type>(tensors.output + first + at, count, lane, norm_gradient(unit, gated * weight, scales));
    write_stretch<Type>(tensors.grad_gate + first + at, count, lane, grad_output * unit * weight * opening.slope);
    if (shared.norm.sums_wanted == 0U) continue;
    TS_DEVICE Stored<kFloat32>* sum = tensors.sums + band * width + at;
    write_stretch<kFloat32>(sum, count, lane,
                            fused(gated, unit, read_stretch<kFloat32>(sum, rank == 0U ? 0U : count, lane)));
  }
}

template <int Type, int WeightType>
TS_FUNCTION void gated_norm_band(GatedNormTensors<Type, WeightType> tensors, TS_CONSTANT GatedNormShared& shared,
                                 u64 band, u32 lane) {
  for (u32 rank = 0U; rank < shared.norm.band_rows && band * shared.norm.band_rows + rank < shared.norm.rows; ++rank) {
    if (shared.backward != 0U) {
      gated_norm_row<Type, WeightType, true>(tensors, shared, band, rank, lane);
    } else {
      gated_norm_row<Type, WeightType, false>(tensors, shared, band, rank, lane);
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// Metal wants every slot bound, so the handle of a tensor that is absent is the output's.
struct GatedNormCall {
  Operand x{};
  Operand weight{};  // of the type of x, or fp32
  void* gate = nullptr;
  void* grad_output = nullptr;
  void* output = nullptr;  // y, or the gradient of x
  void* grad_gate = nullptr;
  void* sums = nullptr;  // fp32 [bands, width], whose columns add up to the weight's gradient
  GatedNormShared shared{};

  // An item is a band.
  [[nodiscard]] Work work() const {
    return {shared.backward != 0 ? "gated_rms_norm_backward" : "gated_rms_norm",
            divide_up(shared.norm.rows, shared.norm.band_rows), u64{shared.norm.band_rows} * shared.norm.width};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
