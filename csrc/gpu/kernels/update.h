// An optimizer's step on a GPU: a few threads load one block, run core/rules.h on it and store it.
#pragma once

#include "gpu/kernels/registers.h"
// The rules are written over the lanes above.
#include "core/rules.h"
#include "gpu/kernels/update_shape.h"

namespace tinsmith {
namespace TS_LANES {

template <int WeightType, int GradientType, class Format>
struct UpdateBlock {
  enum : int { kCount = kUpdatePerThread, kLanes = Format::kBlock / kUpdatePerThread, kRun = TS_LANES::kRun };
  Registers<Stored<WeightType>, kUpdatePerThread> weights;
  Registers<Stored<GradientType>, kUpdatePerThread> gradients;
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

template <int WeightType, int GradientType, int Bits, int Moments>
TS_FUNCTION void update(TS_DEVICE Stored<WeightType>* weights, const TS_DEVICE Stored<GradientType>* gradients,
                        TS_DEVICE typename StateFormat<Bits, Moments>::First* first,
                        TS_DEVICE typename StateFormat<Bits, Moments>::Second* second, TS_DEVICE u32* non_finite_flag,
                        TS_CONSTANT UpdateShared& shared, TS_CONSTANT UpdateItem& place, u32 group, u32 thread_index) {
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
  const bool stateful = Moments == 2 || (shared.flags & kStateless) == 0U;
  // Where two elements share a word, a thread's second run lies in the words of its first.
  const Share first_share = {share.first - (Format::kPerWord == 2 ? start / 2U : 0U), share.count, share.stride};

  // Threads past the tensor's end work on zeros: others of their SIMD group need them in their exchanges.
  Block block = {};
  if (present) {
    load_share(block.gradients, gradients, shared.gradients, share, whole && (item.wide & kWideGradients) != 0U);
    if (stateful) load_share(block.first, first, shared.state, first_share, whole || quantized);
    load_share(block.weights, weights, shared.weights, share, wide_weights);
    if (quantized) block.header.unit = as_float(u32(second[header]));
    if (quantized && Moments == 2) {
      block.header.origin = u32(second[header + 1]);
      block.header.gap = u32(second[header + 2]);
    } else if (Moments == 2) {
      load_share(block.second, second, shared.state, share, whole);
    }
  }

  bool non_finite = false;
  update_block<WeightType, GradientType, Format>(block, shared, item, u32(share.first), non_finite);

  if (present) {
    store_share(weights, shared.weights, share, wide_weights, block.weights);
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
