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
TS_CONSTEXPR u32 kConvChannels = 32;  // of an item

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

template <int Type, int WeightType, bool Backward>
TS_FUNCTION void convolve_band(ConvTensors<Type, WeightType> tensors, TS_CONSTANT CausalConvShared& shared,
                               ConvPlace place) {
  const u32 reach = u32(kConvTaps - 1);
  const u32 begin = place.band * kConvBand;
  const u32 end = shared.length - begin < kConvBand ? shared.length : begin + kConvBand;
  const TS_DEVICE Stored<Type>* x = tensors.x + place.row * shared.batch_stride + place.channel;
  const u64 first_token = place.row * shared.length;
  const u64 first_state = (place.row * shared.channels + place.channel) * shared.state_length;
  const F32 bias = read_stretch<WeightType>(tensors.bias + place.channel, shared.has_bias * place.count, place.lane);

  ConvWindow weights = {};
  ConvWindow inputs = {};
  ConvWindow input_grads = {};
  ConvWindow weight_grads = {};
  F32 bias_grad = splat(0.0F);
  TS_UNROLL
  for (int j = 0; j < kConvTaps; ++j) {
    if (u32(j) < shared.taps) {
      const u64 tap = u64(place.channel) * shared.taps + (shared.taps - 1U - u32(j));
      weights.back[j] = read_stretch<WeightType>(tensors.weight + tap, place.count, place.lane, shared.taps);
    }
    if (!Backward && begin == 0U && u32(j) < shared.state_length) {
      const u64 earlier = first_state + (shared.state_length - 1U - u32(j));
      inputs.back[j] = read_stretch<Type>(tensors.state + earlier, place.count, place.lane, shared.state_length);
    }
  }

  u32 seen = shared.taps;  // how many of the window's tokens count
  TS_ROLLED
  for (u32 token = begin == 0U ? 0U : begin - reach; token < (Backward ? end + reach : end); ++token) {
    const u32 count = token < shared.length ? place.count : 0U;
    const u64 index = first_token + token;
    const u64 at = index * shared.channels + place.channel;
    slide(inputs, read_stretch<Type>(x + token * shared.token_stride, count, place.lane));
    const F32 grad_output = Backward ? read_stretch<Type>(tensors.grad_output + at, count, place.lane) : splat(0.0F);
    const bool follows = shared.has_segments != 0U && token != 0U && token < shared.length;
    const bool starts = follows && tensors.segments[index] != tensors.segments[index - 1U];
    seen = starts ? 1U : seen < shared.taps ? seen + 1U : seen;
    if (token < begin) continue;

    F32 sum = bias;
    TS_UNROLL
    for (int j = kConvTaps - 1; j >= 0; --j) sum = u32(j) < seen ? fused(weights.back[j], inputs.back[j], sum) : sum;
    const Sigmoid opening = sigmoid(sum);
    if (!Backward) {
      write_stretch<Type>(tensors.output + at, count, place.lane, shared.silu != 0U ? sum * opening.value : sum);
      continue;
    }

    const F32 grad_sum = shared.silu != 0U ? grad_output * fused(sum, opening.slope, opening.value) : grad_output;
    slide(input_grads, splat(0.0F));
    TS_UNROLL
    for (int j = 0; j < kConvTaps; ++j) {
      if (u32(j) >= seen) continue;
      input_grads.back[j] = fused(weights.back[j], grad_sum, input_grads.back[j]);
      if (token < end) weight_grads.back[j] = fused(inputs.back[j], grad_sum, weight_grads.back[j]);
    }
    if (token < end) bias_grad += grad_sum;
    if (token < begin + reach) continue;
    write_stretch<Type>(tensors.output + (at - u64(reach) * shared.channels), place.count, place.lane,
                        input_grads.back[kConvTaps - 1]);
  }

  if (!Backward || shared.sums_wanted == 0U) return;
  TS_DEVICE Stored<kFloat32>* sums =
      tensors.sums + (place.row * shared.bands + place.band) * (shared.taps + 1U) * shared.channels;
  TS_UNROLL
  for (int j = 0; j < kConvTaps; ++j) {
    if (u32(j) >= shared.taps) continue;
    const u64 tap = u64(place.channel) * shared.taps + (shared.taps - 1U - u32(j));
    write_stretch<kFloat32>(sums + tap, place.count, place.lane, weight_grads.back[j], shared.taps);
  }
  write_stretch<kFloat32>(sums + u64(shared.taps) * shared.channels + place.channel, place.count, place.lane,
                          bias_grad);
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
  for (u32 channel = first; channel < first + kConvChannels && channel < shared.channels; channel += kStretchLanes) {
    const ConvPlace place = {band / shared.bands, u32(band % shared.bands), channel, shared.channels - channel, lane};
    if (shared.backward != 0U) {
      convolve_band<Type, WeightType, true>(tensors, shared, place);
    } else {
      convolve_band<Type, WeightType, false>(tensors, shared, place);
      if (place.band == 0U) advance_state(tensors, shared, place);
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
