// Walks a slice of a tensor through core/rules.h, block by block.
#include "cpu/kernels/rows.h"

#include <type_traits>

#include "core/rules.h"
#include "cpu/kernels/adam_passes.h"
#include "cpu/kernels/pairs.h"
#include "cpu/update.h"

namespace tinsmith::TS_LANES {
namespace {

// What was written a moment ago, and has nothing after it to prefetch.
struct Cached {
  const u32* elements;
};

TS_FUNCTION U32 get(Cached cached, int k) { return load(cached.elements + static_cast<std::ptrdiff_t>(k) * kWidth); }

template <int WeightType, int GradientType, class Format>
constexpr bool kIsUsualAdam =
    WeightType == kBFloat16 && GradientType == kBFloat16 && Format::kMoments == 2 && Format::kQuantized != 0;

template <int WeightType, int GradientType, class Format>
struct Block {
  // Elsewhere pairs are slower, or have adam_passes.h.
  static constexpr bool kPaired =
      kIsUsualAdam<WeightType, GradientType, Format> && kWidth == 16 && Format::kCodeBits == 8;
  template <class Element>
  using Field = std::conditional_t<kPaired, Pairs<Element>, Element*>;

  static constexpr int kLanes = kWidth;
  static constexpr int kRun = kPaired ? 2 : 1;
  static constexpr int kCount = Format::kBlock / kWidth;

  Field<Stored<WeightType>> weights;
  Field<const Stored<GradientType>> gradients;
  Cached factors;
  Field<typename Format::First> first;
  typename Format::Second* second;
  Header header;
};

// A whole block's worth of an operand that is strided or ends early. Past its end, the last element repeats: the
// padding of quantized state then follows that element, and never stretches the block's grids.
template <class Element, int Size>
struct Staged {
  Element elements[Size];

  Element* fill(const Element* tensor, const Layout& layout, u64 start, u64 count) {
    gather(elements, tensor, layout, start, count);
    for (u64 i = count; i < Size; ++i) elements[i] = elements[count - 1];
    return elements;
  }
};

// The factors of a block's elements, which the last one's follow as in `Staged`.
void fill_factors(u32* target, u64 size, const cpu::UpdateSlice& slice, u64 start, u64 count) {
  const FactorPlace& place = slice.dispatch.factors;
  const auto* const columns = reinterpret_cast<const u32*>(slice.factors) + place.columns_at;
  const float* row = slice.factors + place.row_at + (place.column + start) / place.columns;
  for (u64 done = 0, column = (place.column + start) % place.columns; done < count; column = 0, ++row) {
    const u64 length = place.columns - column < count - done ? place.columns - column : count - done;
    const float row_factor = *row;
    each_stretch(length, [&](u64 at, u64 left) TS_INLINED {
      write_values<kFloat32>(target + done + at, left, read_values<kFloat32>(columns + column + at, left) * row_factor);
    });
    done += length;
  }
  for (u64 i = count; i < size; ++i) target[i] = target[count - 1];
}

template <int Moments>
TS_FUNCTION Header read_header(const u32* words) {
  if constexpr (Moments == 1) return {splat(read<float>(words)), U32{}, U32{}};
  return {splat(read<float>(words)), splat(read<u32>(words + 1)), splat(read<u32>(words + 2))};
}

template <int Moments>
TS_FUNCTION void write_header(u32* words, const Header& header) {
  write(words, header.unit[0]);
  if constexpr (Moments == 2) {
    write(words + 1, header.origin[0]);
    write(words + 2, header.gap[0]);
  }
}

template <int WeightType, int GradientType, int Bits, int Moments>
bool update_blocks(const cpu::UpdateSlice& slice, u64 begin, u64 end) {
  // For all that the compiler knows, each store could change the originals, and it would load them again.
  const UpdateItem item = slice.dispatch.item;
  const UpdateShared shared = slice.shared;
  using Format = StateFormat<Bits, Moments>;
  constexpr u64 size = Format::kBlock;
  constexpr Layout contiguous{};
  auto* const weights = static_cast<Stored<WeightType>*>(slice.weights);
  const auto* const gradients = static_cast<const Stored<GradientType>*>(slice.gradients);
  auto* const first = static_cast<typename Format::First*>(slice.first);
  auto* const second = static_cast<typename Format::Second*>(slice.second);
  Staged<Stored<WeightType>, size> staged_weights;
  Staged<Stored<GradientType>, size> staged_gradients;
  Staged<typename Format::First, size> staged_first;
  Staged<typename Format::Second, size> staged_second;
  u32 factors[size];

  bool non_finite = false;
  for (u64 start = begin; start < end; start += size) {
    const u64 count = end - start < size ? end - start : size;
    const bool stage_weights = count < size || shared.weights.rank != 0;
    const bool stage_gradients = count < size || shared.gradients.rank != 0;
    const bool stage_state = count < size && !Format::kQuantized && Bits != 0;
    const u64 at = start - slice.window;
    auto* const own_weights = stage_weights ? staged_weights.fill(weights, shared.weights, at, count) : weights + at;
    const auto* const own_gradients =
        stage_gradients ? staged_gradients.fill(gradients, shared.gradients, at, count) : gradients + at;
    auto* own_first = staged_first.elements;
    if constexpr (Bits != 0) {
      own_first = stage_state ? staged_first.fill(first, contiguous, start, count) : first + start / Format::kPerWord;
    }
    if (Moments == 1 && (shared.flags & kFactored) != 0) fill_factors(factors, size, slice, start, count);
    Block<WeightType, GradientType, Format> block{own_weights, own_gradients, {factors}, own_first, nullptr, {}};
    if constexpr (Format::kQuantized) {
      block.second = second + start / size * Format::kHeaderWords;
      block.header = read_header<Moments>(block.second);
    } else if constexpr (Moments == 2) {
      block.second = stage_state ? staged_second.fill(second, contiguous, start, count) : second + start;
    }

    const U32 indices = lane_indices() * u32{block.kRun} + static_cast<u32>(start);
    update_block<WeightType, GradientType, Format>(block, shared, item, indices, non_finite);

    if constexpr (Format::kQuantized) write_header<Moments>(block.second, block.header);
    if (stage_weights) scatter(weights, shared.weights, at, own_weights, count);
    if (stage_state) {
      scatter(first, contiguous, start, own_first, count);
      if constexpr (Moments == 2) scatter(second, contiguous, start, block.second, count);
    }
  }
  return non_finite;
}

#ifdef TS_JOINS_HALVES
template <int Bits>
bool update_in_passes(const cpu::UpdateSlice& slice, u64 start) {
  using Passes = AdamPasses<Bits>;
  using Format = typename Passes::Format;
  const UpdateShared shared = slice.shared;
  const u16* const gradients = static_cast<const u16*>(slice.gradients) + (start - slice.window);
  u32* const words = static_cast<u32*>(slice.second) + start / Format::kBlock * Format::kHeaderWords;
  Header headers[Passes::kBlocks];
  for (u64 k = 0; k < Passes::kBlocks; ++k) headers[k] = read_header<2>(words + k * Format::kHeaderWords);
  const U32 counter = noise_counter(slice.dispatch.item.noise_key, lane_indices() * 2U + static_cast<u32>(start));
  Passes passes;
  const bool non_finite = passes.step(static_cast<u16*>(slice.weights) + (start - slice.window), gradients,
                                      static_cast<typename Format::First*>(slice.first) + start, headers, shared,
                                      slice.dispatch.item, counter);
  for (u64 k = 0; k < Passes::kBlocks; ++k) write_header<2>(words + k * Format::kHeaderWords, headers[k]);
  return non_finite;
}
#endif

template <int WeightType, int GradientType, int Bits, int Moments>
bool update_slice(const cpu::UpdateSlice& slice, u64 begin, u64 end) {
  const auto one_by_one = update_blocks<WeightType, GradientType, Bits, Moments>;
#ifdef TS_JOINS_HALVES
  if constexpr (kIsUsualAdam<WeightType, GradientType, StateFormat<Bits, Moments>>) {
    constexpr u64 size = AdamPasses<Bits>::kElements;
    const bool is_contiguous = slice.shared.weights.rank == 0 && slice.shared.gradients.rank == 0;
    bool non_finite = false;
    for (; is_contiguous && end - begin >= size; begin += size) {
      non_finite = update_in_passes<Bits>(slice, begin) || non_finite;
    }
    return one_by_one(slice, begin, end) || non_finite;
  }
#endif
  return one_by_one(slice, begin, end);
}

template <int WeightType, int GradientType, int Moments>
bool update_at_width(const cpu::UpdateSlice& slice, u64 begin, u64 end) {
  switch (slice.bits) {
    case 0:
      return update_slice<WeightType, GradientType, 0, 1>(slice, begin, end);
    case 4:
      return update_slice<WeightType, GradientType, 4, Moments>(slice, begin, end);
    case 8:
      return update_slice<WeightType, GradientType, 8, Moments>(slice, begin, end);
    case 16:
      return update_slice<WeightType, GradientType, 16, Moments>(slice, begin, end);
    default:
      return update_slice<WeightType, GradientType, 32, Moments>(slice, begin, end);
  }
}

}  // namespace

template <>
void cpu_kernel(const cpu::UpdateSlice& call, u64 begin, u64 end) {
  with_types(call.weight_type, call.gradient_type, [&]<int WeightType, int GradientType>() {
    *call.non_finite = call.moments == 2 ? update_at_width<WeightType, GradientType, 2>(call, begin, end)
                                         : update_at_width<WeightType, GradientType, 1>(call, begin, end);
  });
}

}  // namespace tinsmith::TS_LANES
