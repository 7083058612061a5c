// Reads a quantized weight, a block at a time.
#pragma once

#include "cpu/kernels/rows.h"

#include "core/quantize.h"

namespace tinsmith::TS_LANES {

inline constexpr u64 kBlockVectors = kWeightBlock / kWidth;

TS_FUNCTION U32 load_nibbles(const u8* source) {
  const U32 lanes = lane_indices();
  U32 words = splat(kWidth == 4 ? u32{read<u16>(source)} : read<u32>(source));
  if constexpr (kWidth == 16) words = lanes < 8U ? words : splat(read<u32>(source + sizeof(u32)));
  return words >> (lanes % 8U * 4U) & 15U;
}

#ifndef TS_LOOKS_UP_NIBBLES
class NibbleTable {
 public:
  static constexpr int kVectors = 1;

  TS_FUNCTION explicit NibbleTable(const float* table) : table_(table) {}

  TS_FUNCTION void look_up(const u8* nibbles, F32* values) const {
    *values = TS_LANES::look_up(table_, load_nibbles(nibbles));
  }

 private:
  const float* table_;
};
#endif

template <int Bits>
class QuantizedBlocks {
 public:
  explicit QuantizedBlocks(const QuantizedWeight& weight)
      : codes_(static_cast<const u8*>(weight.handle) + kCodesOffset),
        grids_(static_cast<const u8*>(weight.handle) + weight.shape.grids_offset),
        scales_(static_cast<const u8*>(weight.handle) + weight.shape.scales_offset) {}

  [[nodiscard]] TS_FUNCTION F32 factor(u64 block) const {
    return block_factor<Bits>(splat(read<u32>(grids_ + block / kGroupBlocks * sizeof(u32))),
                              splat(u32{scales_[block]}));
  }

  // Of a vector's worth of blocks from `block` on, where the weight has `count` in all.
  [[nodiscard]] TS_FUNCTION F32 factors(u64 block, u64 count) const {
    const bool whole = block + kWidth <= count;
    const u64 last = whole ? block + kWidth - 1 : count - 1;
    const auto grid = [&](u64 of) TS_INLINED { return splat(read<u32>(grids_ + of / kGroupBlocks * sizeof(u32))); };
    const U32 grids = lane_indices() + static_cast<u32>(block % kGroupBlocks) < kGroupBlocks ? grid(block) : grid(last);
    if (whole) return block_factor<Bits>(grids, load(scales_ + block));
    u8 staged[kWidth] = {};
    std::memcpy(staged, scales_ + block, count - block);
    return block_factor<Bits>(grids, load(staged));
  }

  [[nodiscard]] TS_FUNCTION const u8* codes(u64 block) const { return codes_ + block * (kWeightBlock * Bits / 8); }

  [[nodiscard]] TS_FUNCTION F32 levels(u64 block, u64 vector) const {
    const u8* const first = codes(block) + vector * (kWidth * Bits / 8);
    if constexpr (Bits == kInt8Bits) return int8_level(load(first));
    return look_up(kNf4Levels, load_nibbles(first));
  }

 private:
  const u8* codes_;
  const u8* grids_;
  const u8* scales_;
};

// Calls `work(block, skipped, length, done)` on each block that has some of `count` weights from `first` on. `skipped`
// of its weights come before those, and `done` of those came in earlier blocks.
template <class Work>
TS_FUNCTION void each_block(u64 first, u64 count, const Work& work) {
  constexpr u64 kWhole = kWeightBlock;
  const u64 skipped = first % kWhole;
  u64 block = first / kWhole;
  u64 done = 0;
  if (skipped != 0 && count != 0) {
    done = kWhole - skipped < count ? kWhole - skipped : count;
    work(block++, skipped, done, u64{0});
  }
  for (; done + kWhole <= count; done += kWhole) work(block++, u64{0}, kWhole, done);
  if (done < count) work(block, u64{0}, count - done, done);
}

// Adds to each token's lanes the products of its row of `inputs` with the `columns` weights from `first` on.
template <int Type, int Bits, u64 Tokens>
TS_FUNCTION void add_products(F32* sums, const QuantizedBlocks<Bits>& blocks, u64 first, const Stored<Type>* inputs,
                              u64 columns) {
  const auto add_block = [&](u64 block, const Stored<Type>* source, u64 stride) TS_INLINED {
    F32 parts[Tokens] = {};
    TS_UNROLL
    for (u64 vector = 0; vector < kBlockVectors; ++vector) {
      const F32 levels = blocks.levels(block, vector);
      TS_UNROLL
      for (u64 token = 0; token < Tokens; ++token) {
        parts[token] =
            fused(levels, read_values<Type>(source + token * stride + vector * kWidth, kWidth), parts[token]);
      }
    }
    const F32 factor = blocks.factor(block);
    TS_UNROLL
    for (u64 token = 0; token < Tokens; ++token) sums[token] = fused(parts[token], factor, sums[token]);
  };
  each_block(first, columns, [&](u64 block, u64 skipped, u64 length, u64 done) TS_INLINED {
    if (length == kWeightBlock) return add_block(block, inputs + done, columns);
    // The block's other weights belong to other rows, and meet zeros.
    Stored<Type> staged[Tokens * kWeightBlock] = {};
    for (u64 token = 0; token < Tokens; ++token) {
      std::memcpy(staged + token * kWeightBlock + skipped, inputs + token * columns + done, length * sizeof *inputs);
    }
    add_block(block, staged, kWeightBlock);
  });
}

// Calls `work.operator()<Type, Bits>()`.
template <class Work>
TS_FUNCTION void with_type_and_bits(int type, int bits, const Work& work) {
  with_type(type, [&]<int Type>() {
    if (bits == kInt8Bits) {
      work.template operator()<Type, kInt8Bits>();
    } else {
      work.template operator()<Type, kNf4Bits>();
    }
  });
}

}  // namespace tinsmith::TS_LANES
