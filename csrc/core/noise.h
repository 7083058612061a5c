// The noise of stochastic rounding: a hash of a key and the element's index, never a generator with state.
//
// The host derives the key from seed, step and parameter with a strong hash (update.cpp). Everything here is a
// bijection of it, so an element's noise is uniform and independent from step to step however cheap this mixing is;
// it only has to keep neighbours from rounding together.
#pragma once

#include "core/dialect.h"

namespace tinsmith {

// From one element's noise counter to the next one's: 2^32 over the golden ratio, made odd.
TS_CONSTEXPR u32 kNoiseStride = 0x9e3779b1U;

#ifdef TS_LANES
namespace TS_LANES {

TS_CONSTEXPR u32 kNoiseMixer = 0x7feb352dU;
TS_CONSTEXPR u32 kNoiseSecondMixer = 0x915f77f5U;

// Three samples for one element. Each is good in its top 16 bits at least.
struct Noise {
  U32 weight;
  U32 first;
  U32 second;
};

// Counters add: that of index a + b is noise_counter(key, a) + b * kNoiseStride.
TS_FUNCTION U32 noise_counter(u32 key, U32 index) { return index * kNoiseStride + key; }

TS_FUNCTION Noise noise_of(U32 hash) {
  const Noise noise = {hash, hash << 16, hash * kNoiseSecondMixer};
  return noise;
}

TS_FUNCTION Noise sample_noise(U32 counter) { return noise_of((counter ^ counter >> 16) * kNoiseMixer); }

}  // namespace TS_LANES
#endif  // TS_LANES

}  // namespace tinsmith
