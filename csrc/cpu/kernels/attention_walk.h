// What both passes of attention do alike: find a tile's rows, visit the keys that they may see, and score them.
#pragma once

#include "cpu/kernels/attention_tiles.h"

#include "core/exponential.h"

namespace tinsmith::TS_LANES {

struct Score {
  F32 value;  // in powers of two; kHiddenScore if the key is hidden
  F32 slope;  // of the cap
};

class Walk {
 public:
  Walk(const cpu::AttentionWork& work, u64 item, cpu::AttentionScratch& scratch)
      : call_(work.call),
        shared_(work.call.shared),
        scratch_(scratch),
        parts_(static_cast<u64>(work.parts)),
        part_(item % parts_),
        key_head_(item / parts_ % static_cast<u64>(shared_.key_heads)),
        batch_(item / parts_ / static_cast<u64>(shared_.key_heads)) {}

  [[nodiscard]] u64 width() const { return static_cast<u64>(shared_.width); }
  [[nodiscard]] u64 value_width() const { return static_cast<u64>(shared_.value_width); }
  // Of the scratch's [row][channel] and [key][channel] tiles.
  [[nodiscard]] u64 stride() const { return (width() + kTileRows - 1) / kTileRows * kTileRows; }
  [[nodiscard]] u64 value_stride() const { return (value_width() + kTileRows - 1) / kTileRows * kTileRows; }

  // Of the present tile.
  [[nodiscard]] u64 rows() const { return rows_; }
  [[nodiscard]] const HeadRow& place(u64 row) const { return places_[row]; }
  [[nodiscard]] u64 query_index(u64 row) const {
    const auto heads = static_cast<u64>(shared_.key_heads) * static_cast<u64>(shared_.group_heads);
    return (batch_ * heads + places_[row].head) * static_cast<u64>(shared_.queries) + places_[row].row;
  }
  [[nodiscard]] float* statistics(u64 row) const {
    return static_cast<float*>(call_.statistics) + 2 * query_index(row);
  }
  // In powers of two. An absent one weighs nothing.
  [[nodiscard]] float sink(u64 row) const {
    if (shared_.has_sinks == 0) return kHiddenScore;
    const float logit = static_cast<const float*>(call_.sinks)[places_[row].head];
    return logit < kLeastBias ? kHiddenScore : logit * kLog2OfE;
  }

  // Calls `work()` on each of the item's tiles, with its queries in the scratch.
  template <class Work>
  void each_tile(const Work& work) {
    const auto group = static_cast<u64>(shared_.group_heads);
    const u64 all = static_cast<u64>(shared_.queries) * group;
    for (u64 start = part_ * kTileRows; start < all; start += parts_ * kTileRows) {
      rows_ = all - start < kTileRows ? all - start : kTileRows;
      clear(scratch_.query, kTileRows * stride());
      for (u64 row = 0; row < kTileRows; ++row) {
        const u64 index = start + (row < rows_ ? row : rows_ - 1);  // spare lanes see the last row's keys
        places_[row] = {batch_, key_head_ * group + index % group, index / group};
        last_keys_[row] = static_cast<int>(index / group) + shared_.diagonal;
        segments_[row] = segment_of(static_cast<int>(index / group) + shared_.keys - shared_.queries);
        if (row < rows_) {
          read_row(scratch_.query + row * stride(), call_.query, call_.type, places_[row].offset(shared_.query),
                   width());
        }
      }
      work();
    }
  }

  // Calls `work(first, count)` on stretches of keys, with them, their values and their products in the scratch.
  template <class Work>
  void each_stretch_of_keys(const Work& work) {
    transpose(scratch_.query_across, scratch_.query, stride(), width());
    int least = segments_[0];
    int most = least;
    for (const int segment : segments_) {
      least = segment < least ? segment : least;
      most = segment > most ? segment : most;
    }
    const int start = last_keys_[0] - shared_.window + 1;
    const int stop = last_keys_[kTileRows - 1] < shared_.keys ? last_keys_[kTileRows - 1] + 1 : shared_.keys;
    for (int first = start < 0 ? 0 : start; first < stop;) {
      if (!is_present(first) || segment_of(first) < least || segment_of(first) > most) {
        ++first;
        continue;
      }
      const int count = stop - first < cpu::kTileKeys ? stop - first : cpu::kTileKeys;
      read_keys(first, static_cast<u64>(count));
      multiply<false>(scratch_.scores, kTileRows, {scratch_.key, stride(), 1}, scratch_.query_across, kTileRows,
                      static_cast<u64>(count), width());
      work(first, static_cast<u64>(count));
      first += count;
    }
  }

  // For the lanes from `row` on.
  [[nodiscard]] TS_INLINED Score score(F32 product, int key, u64 row) const {
    Score score = {product * shared_.score_factor, splat(1.0F)};
    if (shared_.cap_factor != 0) {
      const F32 share = hyperbolic_tangent(score.value);
      score = {share * shared_.cap_factor, fused(-share, share, splat(1.0F))};
    }
    // A key that lies ahead has a negative age, which as an unsigned number is past every window.
    const U32 ages = read<U32>(last_keys_ + row) - static_cast<u32>(key);
    I32 seen = (ages < static_cast<u32>(shared_.window)) & (read<I32>(segments_ + row) == segment_of(key));
    if (shared_.bias_type != kNoBias) {
      const F32 bias = bias_of(key, row);
      seen &= bias != -__builtin_inff();
      score.value += (bias < kLeastBias ? splat(kLeastBias) : bias) * kLog2OfE;
    }
    score.value = is_present(key) ? (seen ? score.value : splat(kHiddenScore)) : splat(kHiddenScore);
    return score;
  }

  // Writes a row of the scratch's total, times a factor.
  void write_total(void* tensor, const HeadStrides& strides, u64 row, u64 width, float factor) const {
    float values[cpu::kMostWidth];
    clear(values, (width + kWidth - 1) / kWidth * kWidth);
    // Even a NaN gives way to a factor of zero.
    for (u64 channel = 0; channel < width && factor != 0; ++channel) {
      values[channel] = scratch_.total[channel * kTileRows + row] * factor;
    }
    write_row(tensor, call_.type, places_[row].offset(strides), values, width);
  }

 private:
  [[nodiscard]] u64 index_of(int key) const { return batch_ * static_cast<u64>(shared_.keys) + static_cast<u64>(key); }

  [[nodiscard]] bool is_present(int key) const {
    return shared_.has_key_mask == 0 || static_cast<const u8*>(call_.key_mask)[index_of(key)] != 0;
  }

  [[nodiscard]] int segment_of(int key) const {
    return shared_.has_segments == 0 ? 0 : static_cast<const int*>(call_.segments)[index_of(key)];
  }

  // Padding is read as zeros, since a weight of zero would not stop a NaN. So are the keys that fill the last block.
  void read_keys(int first, u64 count) {
    for (u64 index = 0; index < (count + kMatmulRows - 1) / kMatmulRows * kMatmulRows; ++index) {
      float* const key = scratch_.key + index * stride();
      float* const value = scratch_.value + index * value_stride();
      if (index < count && is_present(first + static_cast<int>(index))) {
        const HeadRow place = {batch_, key_head_, static_cast<u64>(first) + index};
        read_row(key, call_.key, call_.type, place.offset(shared_.key), width());
        read_row(value, call_.value, call_.type, place.offset(shared_.value), value_width());
      } else {
        clear(key, width());
        clear(value, value_width());
      }
    }
  }

  // Minus infinity where a boolean one is false.
  [[nodiscard]] F32 bias_of(int key, u64 row) const {
    U32 bits{};
    for (u64 lane = 0; lane < kWidth; ++lane) {
      const u64 offset = places_[row + lane].offset(shared_.bias) + static_cast<u64>(key) * shared_.bias_column;
      if (shared_.bias_type == kBooleanBias) {
        bits[lane] = static_cast<const u8*>(call_.bias)[offset];
      } else if (shared_.bias_type == kFloat32) {
        bits[lane] = read<u32>(static_cast<const u32*>(call_.bias) + offset);
      } else {
        bits[lane] = read<u16>(static_cast<const u16*>(call_.bias) + offset);
      }
    }
    if (shared_.bias_type == kBooleanBias) return bits != 0 ? F32{} : splat(-__builtin_inff());
    if (shared_.bias_type == kFloat32) return as_float(bits);
    return shared_.bias_type == kBFloat16 ? widen<kBFloat16>(bits) : widen<kFloat16>(bits);
  }

  const AttentionOperands& call_;
  const AttentionShared shared_;  // a copy, which the stores cannot alias
  cpu::AttentionScratch& scratch_;
  u64 parts_;
  u64 part_;
  u64 key_head_;
  u64 batch_;
  u64 rows_ = 0;
  HeadRow places_[kTileRows] = {};
  int last_keys_[kTileRows] = {};
  int segments_[kTileRows] = {};
};

}  // namespace tinsmith::TS_LANES
