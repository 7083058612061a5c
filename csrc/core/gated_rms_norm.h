// y = x r weight activation(gate), where r is as in core/rms_norm.h and the activation is SiLU or the sigmoid.
//
// It is made for the short rows of a head: a GPU keeps one in registers, and finds a longer one in the cache the second
// time.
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

// Some neighbouring stretches of a row, which are all read before any is used. Past its end they are zeros.
struct GatedStretches {
  F32 x[kStretchesAhead];
  F32 gate[kStretchesAhead];
  F32 weight[kStretchesAhead];
  F32 grad_output[kStretchesAhead];
};

template <int Type, int WeightType, bool Backward>
TS_FUNCTION GatedStretches read_gated(GatedNormTensors<Type, WeightType> tensors, u64 first, u32 at, u32 width,
                                      u32 lane) {
  GatedStretches read = {};
  TS_UNROLL
  for (u32 k = 0U; k < kStretchesAhead; ++k) {
    const u32 step = k * kStretchLanes;
    const u32 count = left_of(width - at, step);
    read.x[k] = read_stretch<Type>(tensors.x + first + at + step, count, lane);
    read.gate[k] = read_stretch<Type>(tensors.gate + first + at + step, count, lane);
    read.weight[k] = read_stretch<WeightType>(tensors.weight + at + step, count, lane);
    if (Backward) read.grad_output[k] = read_stretch<Type>(tensors.grad_output + first + at + step, count, lane);
  }
  return read;
}

// `rank` is the row's place in its band.
template <int Type, int WeightType, bool Backward>
TS_FUNCTION void gated_norm_row(GatedNormTensors<Type, WeightType> tensors, TS_CONSTANT GatedNormShared& shared,
                                u64 band, u32 rank, u32 lane) {
  const u32 width = shared.norm.width;
  const u32 together = kStretchesAhead * kStretchLanes;
  const u64 first = (band * shared.norm.band_rows + rank) * width;
  NormSums sums = {};
  GatedStretches read = {};
  TS_ROLLED
  for (u32 at = 0U; at < width; at += together) {
    read = read_gated<Type, WeightType, Backward>(tensors, first, at, width, lane);
    TS_UNROLL
    for (u32 k = 0U; k < kStretchesAhead; ++k) {
      F32 pulled = splat(0.0F);
      if (Backward) pulled = read.grad_output[k] * gate_activation(read.gate[k], shared.silu).value * read.weight[k];
      sums = with_element(sums, read.x[k], pulled);
    }
  }
  sums.squares = stretch_sum(sums.squares);
  if (Backward) sums.products = stretch_sum(sums.products);
  const NormScales scales = norm_scales(sums, shared.norm);

  TS_ROLLED
  for (u32 at = 0U; at < width; at += together) {
    if (width > together) read = read_gated<Type, WeightType, Backward>(tensors, first, at, width, lane);
    TS_UNROLL
    for (u32 k = 0U; k < kStretchesAhead; ++k) {
      const u32 step = k * kStretchLanes;
      const u32 count = left_of(width - at, step);
      const F32 unit = read.x[k] * scales.inverse;
      const F32 weight = read.weight[k];
      const Sigmoid opening = gate_activation(read.gate[k], shared.silu);
      TS_DEVICE Stored<Type>* output = tensors.output + first + at + step;
      if (!Backward) {
        write_stretch<Type>(output, count, lane, unit * weight * opening.value);
        continue;
      }
      const F32 gated = read.grad_output[k] * opening.value;
      write_stretch<Type>(output, count, lane, norm_gradient(unit, gated * weight, scales));
      write_stretch<Type>(tensors.grad_gate + first + at + step, count, lane,
                          read.grad_output[k] * unit * weight * opening.slope);
      if (shared.norm.sums_wanted == 0U) continue;
      TS_DEVICE Stored<kFloat32>* sum = tensors.sums + band * width + at + step;
      write_stretch<kFloat32>(sum, count, lane,
                              fused(gated, unit, read_stretch<kFloat32>(sum, rank == 0U ? 0U : count, lane)));
    }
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
