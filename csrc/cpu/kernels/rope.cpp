// A rotary position embedding over a range of rows, each one head at one position.
#include <utility>

#include "cpu/kernels/rows.h"

#include "core/rope.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr auto kLanes = std::make_integer_sequence<int, kWidth>();

// From two vectors of neighbouring channels to the even and the odd ones, and back.
template <int... Lane>
TS_FUNCTION ChannelPair unzipped(ChannelPair pair, std::integer_sequence<int, Lane...> /*lanes*/) {
  return {__builtin_shufflevector(pair.first, pair.second, (2 * Lane)...),
          __builtin_shufflevector(pair.first, pair.second, (2 * Lane + 1)...)};
}

template <int... Lane>
TS_FUNCTION ChannelPair zipped(ChannelPair pair, std::integer_sequence<int, Lane...> /*lanes*/) {
  return {__builtin_shufflevector(pair.first, pair.second, (Lane / 2 + Lane % 2 * kWidth)...),
          __builtin_shufflevector(pair.first, pair.second, ((kWidth + Lane) / 2 + Lane % 2 * kWidth)...)};
}

template <int Type, int TableType, bool Interleaved>
TS_FUNCTION void turn_row(const Stored<Type>* input, const Stored<TableType>* cosines, const Stored<TableType>* sines,
                          Stored<Type>* output, u64 pairs, float direction) {
  each_stretch(pairs, [&](u64 at, u64 count) TS_INLINED {
    const u64 first_count = !Interleaved ? count : 2 * count < kWidth ? 2 * count : kWidth;
    const u64 second_count = 2 * count - first_count;
    const u64 first = Interleaved ? 2 * at : at;
    const u64 second = first + (Interleaved ? first_count : pairs);
    ChannelPair pair = {read_values<Type>(input + first, first_count), read_values<Type>(input + second, second_count)};
    if (Interleaved) pair = unzipped(pair, kLanes);
    pair = turned(pair, read_values<TableType>(cosines + at, count),
                  read_values<TableType>(sines + at, count) * direction);
    if (Interleaved) pair = zipped(pair, kLanes);
    write_values<Type>(output + first, first_count, pair.first);
    write_values<Type>(output + second, second_count, pair.second);
  });
}

template <int Type, int TableType, bool Interleaved>
void turn_rows(const RopeCall& call, u64 begin, u64 end) {
  const RopeShared shared = call.shared;  // a copy, which the stores cannot alias
  const bool heads_inner = shared.output.head < shared.output.position;
  const auto step_of = [&](const RopeStrides& strides) { return heads_inner ? strides.head : strides.position; };
  const u64 turning = 2 * u64{shared.pairs};
  while (begin < end) {
    // Rows along the inner axis are a fixed step apart, which saves a division for each.
    const RopePlace place = place_of(begin, shared.heads, shared);
    const u64 left = heads_inner ? shared.heads - place.head : shared.length - place.position;
    const u64 rows = left < end - begin ? left : end - begin;
    const auto* const inputs = elements_of<Type>(call.input) + offset_at(shared.input, place);
    const auto* const cosines = elements_of<TableType>(call.cos) + offset_at(shared.table, place);
    const auto* const sines = elements_of<TableType>(call.sin) + offset_at(shared.table, place);
    auto* const outputs = elements_of<Type>(call.output) + offset_at(shared.output, place);
    for (u64 row = 0; row < rows; ++row) {
      const auto* const input = inputs + row * step_of(shared.input);
      auto* const output = outputs + row * step_of(shared.output);
      const u64 angle = row * step_of(shared.table);
      turn_row<Type, TableType, Interleaved>(input, cosines + angle, sines + angle, output, shared.pairs,
                                             shared.direction);
      if (turning < shared.width)
        std::memmove(output + turning, input + turning, (shared.width - turning) * sizeof *input);
    }
    begin += rows;
  }
}

}  // namespace

template <>
void cpu_kernel(const RopeCall& call, u64 begin, u64 end) {
  with_types(call.input.type, call.cos.type, [&]<int Type, int TableType>() {
    if (call.shared.interleaved != 0) {
      turn_rows<Type, TableType, true>(call, begin, end);
    } else {
      turn_rows<Type, TableType, false>(call, begin, end);
    }
  });
}

}  // namespace tinsmith::TS_LANES
