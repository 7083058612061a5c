// A short depthwise convolution along the tokens, which sees only the current one and those before it in its sample:
// y[t] = activation(bias + the sum over j of weight[taps - 1 - j] x[t - j]).
//
// The lanes are channels, and walk through a band of tokens with the last inputs in registers. The backward pass makes
// the same walk, a little further, and so needs nothing of the forward pass but its inputs.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR int kConvTaps = 4;       // at most
TS_CONSTEXPR u32 kConvBand = 64;      // tokens of an item
TS_CONSTEXPR u32 kConvChannels = 64;  // of an item

struct CausalConvShared {
  u64 batch_stride;  // of x; all else is contiguous
  u64 token_stride;
  u32 length;
  u32 channels;
  u32 taps;
  u32 bands;         // in a row
  u32 state_length;  // 0 without a state
  u32 has_bias;
  u32 has_segments;
  u32 silu;
  u32 backward;
  u32 sums_wanted;
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/exponential.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kConvAhead = kStretchesAhead * kStretchesAbreast;  // tokens that are read together

template <int Type, int WeightType>
struct ConvTensors {
  const TS_DEVICE Stored<Type>* x;
  const TS_DEVICE Stored<WeightType>* weight;
  const TS_DEVICE Stored<WeightType>* bias;
  const TS_DEVICE int* segments;
  const TS_DEVICE Stored<Type>* grad_output;
  TS_DEVICE Stored<Type>* output;
  TS_DEVICE Stored<Type>* state;
  TS_DEVICE Stored<kFloat32>* sums;
};

struct ConvPlace {
  u64 row;
  u32 band;
  u32 channel;
  u32 count;  // of the channels from that one on
  u32 lane;
};

// Element j belongs to the token j places before the current one.
struct ConvWindow {
  F32 back[kConvTaps];
};

TS_FUNCTION void slide(TS_THREAD ConvWindow& window, F32 newest) {
  TS_UNROLL
  for (int j = kConvTaps - 1; j > 0; --j) window.back[j] = window.back[j - 1];
  window.back[0] = newest;
}

struct ConvWalk {
  ConvWindow weights;
  ConvWindow inputs;
  ConvWindow input_grads;
  ConvWindow weight_grads;
  F32 bias;
  F32 bias_grad;
  u32 seen;  // how many of the window's tokens count
};

struct ConvToken {
  F32 x[kStretchesAbreast];
  F32 grad_output[kStretchesAbreast];
  bool starts;  // a sample
};

// Of one of the stretches abreast, which may be empty.
TS_FUNCTION ConvPlace beside(ConvPlace place, u32 stretch) {
  place.channel += stretch * kStretchLanes;
  place.count = left_of(place.count, stretch * kStretchLanes);
  return place;
}

TS_FUNCTION u64 tap_offset(TS_CONSTANT CausalConvShared& shared, ConvPlace place, int back) {
  return u64(place.channel) * shared.taps + (shared.taps - 1U - u32(back));
}

TS_FUNCTION u64 token_offset(TS_CONSTANT CausalConvShared& shared, ConvPlace place, u32 token) {
  return (place.row * shared.length + token) * shared.channels + place.channel;
}

template <int Type, int WeightType>
TS_FUNCTION ConvWalk start_walk(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared,
                                ConvPlace place) {
  ConvWalk walk = {};
  walk.seen = shared.taps;
  walk.bias = read_stretch<WeightType>(tensors.bias + place.channel, shared.has_bias * place.count, place.lane);
  const u32 kept = shared.state_length;
  TS_UNROLL
  for (int j = 0; j < kConvTaps; ++j) {
    if (u32(j) >= shared.taps) continue;
    walk.weights.back[j] =
        read_stretch<WeightType>(tensors.weight + tap_offset(shared, place, j), place.count, place.lane, shared.taps);
    if (place.band != 0U || u32(j) >= kept) continue;
    const u64 earlier = (place.row * shared.channels + place.channel) * kept + (kept - 1U - u32(j));
    walk.inputs.back[j] = read_stretch<Type>(tensors.state + earlier, place.count, place.lane, kept);
  }
  return walk;
}

// Past the row's end it is zeros.
template <int Type, int WeightType, bool Backward>
TS_FUNCTION ConvToken read_token(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared,
                                 ConvPlace place, u32 token) {
  const u64 index = place.row * shared.length + token;
  const TS_DEVICE Stored<Type>* x =
      tensors.x + (place.row * shared.batch_stride + token * shared.token_stride + place.channel);
  const TS_DEVICE Stored<Type>* grad_output = tensors.grad_output + token_offset(shared, place, token);
  ConvToken read = {};
  TS_UNROLL
  for (u32 stretch = 0U; stretch < kStretchesAbreast; ++stretch) {
    const u32 count = token < shared.length ? beside(place, stretch).count : 0U;
    read.x[stretch] = read_stretch<Type>(x + stretch * kStretchLanes, count, place.lane);
    if (Backward)
      read.grad_output[stretch] = read_stretch<Type>(grad_output + stretch * kStretchLanes, count, place.lane);
  }
  if (shared.has_segments != 0U && token != 0U && token < shared.length)
    read.starts = tensors.segments[index] != tensors.segments[index - 1U];
  return read;
}

// Returns y; or in the backward pass, the gradient of the window's oldest input, which is then complete. A token
// counts for the weight's gradient if it is `own`, and not of a neighbouring band.
template <bool Backward>
TS_FUNCTION F32 take_token(TS_THREAD ConvWalk& walk, ConvToken token, u32 stretch, TS_CONSTANT CausalConvShared& shared,
                           bool own) {
  slide(walk.inputs, token.x[stretch]);
  walk.seen = token.starts ? 1U : walk.seen < shared.taps ? walk.seen + 1U : walk.seen;
  F32 sum = walk.bias;
  TS_UNROLL
  for (int j = kConvTaps - 1; j >= 0; --j) {
    if (u32(j) < walk.seen) sum = fused(walk.weights.back[j], walk.inputs.back[j], sum);
  }
  const Sigmoid opening = sigmoid(sum);
  if (!Backward) return shared.silu != 0U ? sum * opening.value : sum;

  const F32 grad_output = token.grad_output[stretch];
  const F32 grad_sum = shared.silu != 0U ? grad_output * fused(sum, opening.slope, opening.value) : grad_output;
  slide(walk.input_grads, splat(0.0F));
  TS_UNROLL
  for (int j = 0; j < kConvTaps; ++j) {
    if (u32(j) >= walk.seen) continue;
    walk.input_grads.back[j] = fused(walk.weights.back[j], grad_sum, walk.input_grads.back[j]);
    if (own) walk.weight_grads.back[j] = fused(walk.inputs.back[j], grad_sum, walk.weight_grads.back[j]);
  }
  if (own) walk.bias_grad += grad_sum;
  return walk.input_grads.back[kConvTaps - 1];
}

template <int Type, int WeightType>
TS_FUNCTION void write_sums(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared,
                            ConvPlace place, const TS_THREAD ConvWalk& walk) {
  const u64 weights = u64(shared.taps) * shared.channels;
  TS_DEVICE Stored<kFloat32>* sums =
      tensors.sums + (place.row * shared.bands + place.band) * (weights + shared.channels);
  TS_UNROLL
  for (int j = 0; j < kConvTaps; ++j) {
    if (u32(j) >= shared.taps) continue;
    write_stretch<kFloat32>(sums + tap_offset(shared, place, j), place.count, place.lane, walk.weight_grads.back[j],
                            shared.taps);
  }
  write_stretch<kFloat32>(sums + weights + place.channel, place.count, place.lane, walk.bias_grad);
}

template <int Type, int WeightType, bool Backward>
TS_FUNCTION void convolve_band(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared,
                               ConvPlace place) {
  const u32 reach = u32(kConvTaps - 1);
  const u32 lag = Backward ? reach : 0U;  // of a result behind its token
  const u32 begin = place.band * kConvBand;
  const u32 end = shared.length - begin < kConvBand ? shared.length : begin + kConvBand;
  ConvWalk walks[kStretchesAbreast];
  TS_UNROLL
  for (u32 stretch = 0U; stretch < kStretchesAbreast; ++stretch) {
    walks[stretch] = start_walk(tensors, shared, beside(place, stretch));
  }
  TS_ROLLED
  for (u32 first = begin == 0U ? 0U : begin - reach; first < end + lag; first += kConvAhead) {
    ConvToken tokens[kConvAhead];
    TS_UNROLL
    for (u32 k = 0U; k < kConvAhead; ++k)
      tokens[k] = read_token<Type, WeightType, Backward>(tensors, shared, place, first + k);
    TS_UNROLL
    for (u32 k = 0U; k < kConvAhead; ++k) {
      const u32 token = first + k;
      const bool writes = token >= begin + lag && token < end + lag;
      TS_DEVICE Stored<Type>* output = tensors.output + token_offset(shared, place, writes ? token - lag : 0U);
      TS_UNROLL
      for (u32 stretch = 0U; stretch < kStretchesAbreast; ++stretch) {
        const F32 result =
            take_token<Backward>(walks[stretch], tokens[k], stretch, shared, token >= begin && token < end);
        write_stretch<Type>(output + stretch * kStretchLanes, writes ? beside(place, stretch).count : 0U, place.lane,
                            result);
      }
    }
  }

  if (!Backward || shared.sums_wanted == 0U) return;
  TS_UNROLL
  for (u32 stretch = 0U; stretch < kStretchesAbreast; ++stretch) {
    write_sums(tensors, shared, beside(place, stretch), walks[stretch]);
  }
}

// Leaves the newest inputs in the state. Only the first band reads it, so only that band may call this.
template <int Type, int WeightType>
TS_FUNCTION void advance_state(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared,
                               ConvPlace place) {
  const u32 kept = shared.state_length;
  TS_DEVICE Stored<Type>* state = tensors.state + (place.row * shared.channels + place.channel) * kept;
  const TS_DEVICE Stored<Type>* x = tensors.x + place.row * shared.batch_stride + place.channel;
  for (u32 slot = 0U; slot < kept; ++slot) {
    const u32 from = slot + shared.length;  // in the state and x, end to end
    const F32 input = from < kept
                          ? read_stretch<Type>(state + from, place.count, place.lane, kept)
                          : read_stretch<Type>(x + (from - kept) * shared.token_stride, place.count, place.lane);
    write_stretch<Type>(state + slot, place.count, place.lane, input, kept);
  }
}

template <int Type, int WeightType>
TS_FUNCTION void convolve(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared, u64 item,
                          u32 lane) {
  const u32 across = (shared.channels + kConvChannels - 1U) / kConvChannels;
  const u32 first = u32(item % across) * kConvChannels;
  const u64 band = item / across;
  for (u32 channel = first; channel < first + kConvChannels && channel < shared.channels;
       channel += kStretchesAbreast * kStretchLanes) {
    const ConvPlace place = {band / shared.bands, u32(band % shared.bands), channel, shared.channels - channel, lane};
    if (shared.backward != 0U) {
      convolve_band<Type, WeightType, true>(tensors, shared, place);
    } else {
      convolve_band<Type, WeightType, false>(tensors, shared, place);
      for (u32 stretch = 0U; place.band == 0U && stretch < kStretchesAbreast; ++stretch) {
        advance_state(tensors, shared, beside(place, stretch));
      }
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// Metal wants every slot bound, so the handle of a tensor that is absent is another's.
struct CausalConvCall {
  Operand x{};       // [rows, length, channels]
  Operand weight{};  // [channels, taps], of the type of x, or fp32
  void* bias = nullptr;
  void* segments = nullptr;
  void* grad_output = nullptr;
  void* output = nullptr;  // y, or the gradient of x
  void* state = nullptr;   // [rows, channels, state_length]: the inputs before x, the newest last
  void* sums = nullptr;    // fp32; for each band, its part of the weight's gradient and then of the bias's
  u64 rows = 0;
  CausalConvShared shared{};

  [[nodiscard]] Work work() const {
    return {shared.backward != 0 ? "causal_conv_backward" : "causal_conv",
            rows * shared.bands * divide_up(shared.channels, kConvChannels),
            u64{kConvChannels} * (shared.length < kConvBand ? shared.length : kConvBand)};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
