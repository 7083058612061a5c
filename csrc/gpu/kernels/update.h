// An optimizer's step on a GPU: a few threads load one block, run core/rules.h on it and store it.
#pragma once

#include "gpu/kernels/registers.h"
// The rules are written over the lanes above.
#include "core/rules.h"
#include "gpu/kernels/update_int8.h"

namespace tinsmith {
namespace TS_LANES {

template <int WeightType, int GradientType, class Format>
struct UpdateBlock {
  enum : int { kCount = kUpdatePerThread, kLanes = Format::kBlock / kUpdatePerThread, kRun = TS_LANES::kRun };
  Registers<Stored<WeightType>, kUpdatePerThread> weights;
  Registers<Stored<GradientType>, kUpdatePerThread> gradients;
  Registers<u32, kUpdatePerThread> factors;
  Registers<typename Format::First, kUpdatePerThread / Format::kPerWord> first;
  Registers<typename Format::Second, kUpdatePerThread> second;
  Header header;
};

template <class Element, int Count>
TS_FUNCTION void load_share(TS_THREAD Registers<Element, Count>& registers, const TS_DEVICE Element* tensor,
                            TS_CONSTANT Layout& layout, Share share, bool wide) {
  if (wide) {
    load_runs(registers, tensor + share.first, share.stride);
  } else {
    gather(registers, tensor, layout, share);
  }
}

template <class Element, int Count>
TS_FUNCTION void store_share(TS_DEVICE Element* tensor, TS_CONSTANT Layout& layout, Share share, bool wide,
                             const TS_THREAD Registers<Element, Count>& registers) {
  if (wide) {
    store_runs(tensor + share.first, share.stride, registers);
  } else {
    scatter(tensor, layout, share, registers);
  }
}

// Each element's factor is its row's times its column's. `start` is the slice's first element.
TS_FUNCTION void load_factors(TS_THREAD Registers<u32, kUpdatePerThread>& registers, const TS_DEVICE u32* factors,
                              TS_CONSTANT FactorPlace& place, Share share, u64 start, bool wide) {
  if (wide) {
    TS_UNROLL
    for (int first = 0; first < kUpdatePerThread; first += kRun) {
      const u32 index = place.column + u32(index_in(share, first) - start);
      const float row = as_float(factors[place.row_at + index / place.columns]);
      const Run<kFloat32> run = read_run<kFloat32>(factors + place.columns_at + index % place.columns, kRowRun, 1U);
      TS_UNROLL
      for (int k = 0; k < kRun; ++k) put(registers, first + k, as_bits(value_at<kFloat32>(run, k) * row));
    }
    return;
  }
  TS_ROLLED
  for (int k = 0; k < kUpdatePerThread; ++k) {
    const u64 element = index_in(share, k) < share.count ? index_in(share, k) : share.count - 1U;
    const u32 index = place.column + u32(element - start);
    const float row = as_float(factors[place.row_at + index / place.columns]);
    shift_in(registers, as_bits(as_float(factors[place.columns_at + index % place.columns]) * row));
  }
}

// If `Int8`, `weights` are the bytes of a quantized weight, which the rule sees as fp32.
template <int WeightType, int GradientType, int Bits, int Moments, bool Int8>
TS_FUNCTION void update(TS_DEVICE Stored<WeightType>* weights, const TS_DEVICE Stored<GradientType>* gradients,
                        TS_DEVICE typename StateFormat<Bits, Moments>::First* first,
                        TS_DEVICE typename StateFormat<Bits, Moments>::Second* second, const TS_DEVICE u32* factors,
                        TS_DEVICE u32* non_finite_flag, TS_CONSTANT UpdateShared& shared,
                        TS_CONSTANT UpdateDispatch& dispatch, TS_GROUP UpdateScratch& scratch, u32 group,
                        u32 thread_index) {
  TS_CONSTANT UpdateItem& place = dispatch.item;
  using Format = StateFormat<Bits, Moments>;
  using Block = UpdateBlock<WeightType, GradientType, Format>;
  using Second = typename Format::Second;
  const bool quantized = Format::kQuantized != 0;
  const u32 size = u32(Format::kBlock);
  const u32 block_threads = u32(Block::kLanes);
  const UpdateItem item = {place.start, place.count, place.noise_key, place.rate, place.correction, place.wide};

  const u64 start = item.start + u64(group) * kUpdateTile + thread_index / block_threads * size;
  const Share share = {start + thread_index % block_threads * u32(kRun), item.count, block_threads * u32(kRun)};
  const bool present = start < item.count;
  const bool whole = start + size <= item.count;
  const bool wide_weights = whole && (item.wide & kWideWeights) != 0U;
  const u64 header = start / size * u64(Format::kHeaderWords);
  const bool stateful = Bits != 0;
  // Where two elements share a word, a thread's second run lies in the words of its first.
  const Share first_share = {share.first - (Format::kPerWord == 2 ? start / 2U : 0U), share.count, share.stride};

  // Threads past the tensor's end work on zeros: others of their SIMD group need them in their exchanges.
  Block block = {};
  TS_DEVICE u8* const bytes = reinterpret_cast<TS_DEVICE u8*>(weights);
  Int8Share codes = {};
  if (Int8) codes = load_int8(bytes, int8_places(dispatch.codes), share);
  if (present) {
    load_share(block.gradients, gradients, shared.gradients, share, whole && (item.wide & kWideGradients) != 0U);
    if (stateful) load_share(block.first, first, shared.state, first_share, whole || quantized);
    if (!Int8) load_share(block.weights, weights, shared.weights, share, wide_weights);
    if (Moments == 1 && (shared.flags & kFactored) != 0U) {
      load_factors(block.factors, factors, dispatch.factors, share, item.start,
                   whole && (item.wide & kWideFactors) != 0U);
    }
    if (quantized) block.header.unit = as_float(u32(second[header]));
    if (quantized && Moments == 2) {
      block.header.origin = u32(second[header + 1]);
      block.header.gap = u32(second[header + 2]);
    } else if (Moments == 2) {
      load_share(block.second, second, shared.state, share, whole);
    }
  }

  if (Int8) widen_int8(block.weights, codes);

  bool non_finite = false;
  update_block<WeightType, GradientType, Format>(block, shared, item, u32(share.first), non_finite);

  if (Int8) {
    store_int8(bytes, int8_places(dispatch.codes), share, block, codes, noise_counter(item.noise_key, u32(share.first)),
               scratch, thread_index);
  }
  if (present) {
    if (!Int8) store_share(weights, shared.weights, share, wide_weights, block.weights);
    if (stateful) store_share(first, shared.state, first_share, whole || quantized, block.first);
    if (!quantized) {
      if (Moments == 2) store_share(second, shared.state, share, whole, block.second);
    } else if (thread_index % block_threads == 0U) {
      second[header] = Second(as_bits(block.header.unit));
      if (Moments == 2) {
        second[header + 1] = Second(block.header.origin);
        second[header + 2] = Second(block.header.gap);
      }
    }
    if (non_finite) non_finite_flag[0] = 1U;
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
