// An optimizer's step on an int8 weight: each group is widened to fp32, takes the usual step, and is rounded back.
#include "cpu/kernels/rows.h"

#include "core/requantize.h"
#include "cpu/update.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const cpu::UpdateSlice& call, u64 begin, u64 end);

namespace {

struct Group {
  u8* codes;
  u8* grid;
  u8* scales;
  u8* ninth_bits;
  u64 blocks;  // zeros fill the last
};

constexpr u64 kWordBits = 32;

TS_FUNCTION F32 levels_at(const Group& group, u64 at) {
  const U32 word = splat(read<u32>(group.ninth_bits + at / kWordBits * sizeof(u32)) >> at % kWordBits);
  return fine_level(load(group.codes + at), word >> lane_indices() & 1U);
}

void widen_group(const Group& group, u32* weights) {
  for (u64 block = 0; block < group.blocks; ++block) {
    const F32 factor = block_factor<kInt8Bits>(splat(read<u32>(group.grid)), splat(u32{group.scales[block]}));
    for (u64 at = block * kWeightBlock; at < (block + 1) * kWeightBlock; at += kWidth) {
      store(weights + at, as_bits(levels_at(group, at) * factor));
    }
  }
}

// `counter` is the noise's, for the group's first weight.
void round_group(const Group& group, const u32* weights, u32 counter) {
  const U32 old_grid = splat(read<u32>(group.grid));
  F32 greatest[kGroupBlocks];
  bool outgrown[kGroupBlocks];
  U32 least_peak = peak_unless_zero(U32{});
  U32 greatest_outgrown{};
  for (u64 block = 0; block < group.blocks; ++block) {
    F32 size{};
    for (u64 at = 0; at < kWeightBlock; at += kWidth) {
      size = greater_magnitude(size, as_float(load(weights + block * kWeightBlock + at)));
    }
    greatest[block] = as_float(reduce_max_signed<kWidth>(as_bits(size)));
    const U32 peak = outgrown_peak(greatest[block], block_factor<kInt8Bits>(old_grid, splat(u32{group.scales[block]})));
    outgrown[block] = any_lane(peak);
    least_peak = min_signed(least_peak, peak_unless_zero(peak_pattern(greatest[block])));
    greatest_outgrown = max_signed(greatest_outgrown, peak);
  }
  const U32 grid = next_grid(old_grid, least_peak, greatest_outgrown);
  write(group.grid, grid[0]);

  for (u64 block = 0; block < group.blocks; ++block) {
    const bool stays = grid[0] == old_grid[0] && !outgrown[block];
    if (!stays) group.scales[block] = static_cast<u8>(roomy_scale(grid, greatest[block])[0]);
    const F32 factor = block_factor<kInt8Bits>(grid, splat(u32{group.scales[block]}));
    const F32 inverse = quotient(splat(1.0F), factor);
    for (u64 first = block * kWeightBlock; first < (block + 1) * kWeightBlock; first += kWordBits) {
      U32 word{};
      for (u64 at = first; at < first + kWordBits; at += kWidth) {
        const F32 level = stays ? levels_at(group, at) : F32{};
        const U32 noise = sample_noise(noise_counter(counter, lane_indices() + static_cast<u32>(at))).weight;
        const U32 code = moved_code(as_float(load(weights + at)), level, factor, inverse, noise);
        store(group.codes + at, code >> 1);
        word |= (code & 1U) << (lane_indices() + static_cast<u32>(at - first));
      }
      for (int distance = kWidth / 2; distance > 0; distance /= 2) word |= exchange(word, distance);
      write(group.ninth_bits + first / 8, word[0]);
    }
  }
}

}  // namespace

template <>
void cpu_kernel(const cpu::Int8UpdateSlice& call, u64 begin, u64 end) {
  auto* const bytes = static_cast<u8*>(call.slice.weights);
  u32 weights[kGroupWeights];
  u32 gradients[kGroupWeights];
  bool non_finite = false;
  cpu::UpdateSlice widened = call.slice;
  widened.weights = weights;
  widened.gradients = gradients;
  widened.weight_type = widened.gradient_type = kFloat32;
  widened.shared.gradients = {};
  widened.non_finite = &non_finite;
  for (u64 start = begin; start < end; start += kGroupWeights) {
    const u64 index = call.slice.dispatch.codes.first_group + start / kGroupWeights;
    const u64 count = end - start < kGroupWeights ? end - start : kGroupWeights;
    const Group group{
        bytes + kCodesOffset + index * kGroupWeights, bytes + call.shape.grids_offset + index * sizeof(u32),
        bytes + call.shape.scales_offset + index * kGroupBlocks,
        bytes + call.ninth_bits_offset + index * kGroupWeights / 8, (count + kWeightBlock - 1) / kWeightBlock};
    widen_group(group, weights);
    with_type(call.slice.gradient_type, [&]<int Type>() {
      const auto* source = static_cast<const Stored<Type>*>(call.slice.gradients);
      Stored<Type> gathered[kGroupWeights];
      if (call.slice.shared.gradients.rank != 0) gather(gathered, source, call.slice.shared.gradients, start, count);
      source = call.slice.shared.gradients.rank != 0 ? gathered : source + start;
      each_stretch(count, [&](u64 at, u64 left)
                              TS_INLINED { store(gradients + at, as_bits(read_values<Type>(source + at, left))); });
    });
    widened.window = start;
    cpu_kernel(widened, start, start + count);
    *call.slice.non_finite = *call.slice.non_finite || non_finite;
    for (u64 at = count; at < group.blocks * kWeightBlock; ++at) weights[at] = 0;
    round_group(group, weights, call.slice.dispatch.item.noise_key + static_cast<u32>(start) * kNoiseStride);
  }
}

}  // namespace tinsmith::TS_LANES
