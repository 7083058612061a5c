// The grouped matmuls of a mixture of experts, for a range of their tiles.
//
// Both operands are widened to fp32, kStep of their inner axis at a time. The pairs of a tile lie across the lanes, so
// that a weight is read as it is stored, whichever way round that is.
#include "cpu/kernels/quantized_blocks.h"

#include "core/expert_matmul.h"
#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr u64 kLanes = kCpuTileRows;  // the elements of a tile that lie across the lanes
constexpr u64 kStep = 128;
constexpr u64 kPanel = 64;                      // of the other axis, widened at once
constexpr u64 kTogether = kWidth == 8 ? 4 : 8;  // AVX2 has half the registers of AVX-512 and NEON
constexpr u64 kFewPairs = 4;                    // for which the lanes would be mostly empty

// About 220 KiB, of the 512 that macOS gives a thread's stack.
struct alignas(64) Scratch {
  float sums[kCpuTileColumns * kLanes];
  float across[kStep * kLanes];
  float panel[kStep * kPanel];
};

TS_FUNCTION u64 lesser(u64 left, u64 right) { return left < right ? left : right; }
TS_FUNCTION u64 padded(u64 count, u64 size) { return (count + size - 1) / size * size; }

// Zeros follow, to the end of the last vector.
template <int Type>
TS_FUNCTION void widen_row(float* target, const Stored<Type>* source, u64 count) {
  each_stretch(count, [&](u64 at, u64 some) TS_INLINED { write(target + at, read_values<Type>(source + at, some)); });
}

// As widen_row. A quantized weight is rounded to the type, as if it had been dequantized first.
template <int Type, int Bits>
void widen_weights(float* target, const QuantizedWeight& weight, u64 first, u64 count) {
  if constexpr (Bits == kPlainBits) {
    widen_row<Type>(target, static_cast<const Stored<Type>*>(weight.handle) + first, count);
  } else {
    const QuantizedBlocks<Bits> blocks(weight);
    if (count % kWidth != 0) write(target + count / kWidth * kWidth, splat(0.0F));
    each_block(first, count, [&](u64 block, u64 skipped, u64 length, u64 done) TS_INLINED {
      float staged[kWeightBlock];
      float* const whole = length == kWeightBlock ? target + done : staged;
      const F32 factor = blocks.factor(block);
      for (u64 vector = 0; vector < kBlockVectors; ++vector) {
        write(whole + vector * kWidth, value_of<Type>(nearest<Type>(blocks.levels(block, vector) * factor)));
      }
      if (length != kWeightBlock) std::memcpy(target + done, staged + skipped, length * sizeof *target);
    });
  }
}

// sums[row] += the sum over k of panel[row][k] across[k], for whole blocks of kTogether rows and of two vectors. The
// panel is [kPanel][kStep], or else [kStep][kPanel].
template <bool RowsFirst>
void multiply(float* sums, const Scratch& scratch, u64 rows, u64 lanes, u64 depth) {
  for (u64 lane = 0; lane < lanes; lane += u64{2} * kWidth) {
    for (u64 first = 0; first < rows; first += kTogether) {
      F32 parts[kTogether][2] = {};
      for (u64 k = 0; k < depth; ++k) {
        const float* const across = scratch.across + k * kLanes + lane;
        TS_UNROLL
        for (u64 row = 0; row < kTogether; ++row) {
          const F32 element = splat(scratch.panel[RowsFirst ? (first + row) * kStep + k : k * kPanel + first + row]);
          parts[row][0] = fused(element, read<F32>(across), parts[row][0]);
          parts[row][1] = fused(element, read<F32>(across + kWidth), parts[row][1]);
        }
      }
      TS_UNROLL
      for (u64 piece = 0; piece < 2 * kTogether; ++piece) {
        float* const place = sums + (first + piece / 2) * kLanes + lane + piece % 2 * kWidth;
        write(place, read<F32>(place) + parts[piece / 2][piece % 2]);
      }
    }
  }
}

// Of two rows, summed in each lane. Several sums hide the latency of one.
template <int Type>
TS_FUNCTION F32 products(const Stored<Type>* left, const Stored<Type>* right, u64 count) {
  F32 sums[4] = {};
  each_stretch<4>(count, [&](u64 first, u64 some) TS_INLINED {
    TS_UNROLL
    for (u64 part = 0; part < 4; ++part) {
      const u64 at = part * kWidth;
      if (at >= some) break;
      sums[part] = fused(read_values<Type>(left + first + at, some - at),
                         read_values<Type>(right + first + at, some - at), sums[part]);
    }
  });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A tile of the output: some pairs of one expert, and some columns.
template <int Type>
struct OutputTile {
  const Stored<Type>* inputs[kLanes];
  u64 pairs;
  u64 depth;
  u64 columns;
  u64 first_weight;
};

// Both leave the sums as [column][pair].
template <int Type, int Bits>
void multiply_many(const ExpertMatmulCall& call, const OutputTile<Type>& tile, Scratch& scratch) {
  const u64 pitch = call.weight.shape.columns;
  for (u64 inner = 0; inner < tile.depth; inner += kStep) {
    const u64 depth = lesser(kStep, tile.depth - inner);
    for (u64 pair = 0; pair < tile.pairs; ++pair) {
      float row[kStep];
      widen_row<Type>(row, tile.inputs[pair] + inner, depth);
      for (u64 k = 0; k < depth; ++k) scratch.across[k * kLanes + pair] = row[k];
    }
    for (u64 column = 0; column < tile.columns; column += kPanel) {
      const u64 columns = lesser(kPanel, tile.columns - column);
      if (call.transposed) {
        for (u64 row = 0; row < columns; ++row) {
          widen_weights<Type, Bits>(scratch.panel + row * kStep, call.weight,
                                    tile.first_weight + (column + row) * pitch + inner, depth);
        }
        multiply<true>(scratch.sums + column * kLanes, scratch, columns, tile.pairs, depth);
      } else {
        for (u64 k = 0; k < depth; ++k) {
          widen_weights<Type, Bits>(scratch.panel + k * kPanel, call.weight,
                                    tile.first_weight + (inner + k) * pitch + column, columns);
        }
        multiply<false>(scratch.sums + column * kLanes, scratch, columns, tile.pairs, depth);
      }
    }
  }
}

// Here the lanes lie along the weight's rows, which must be the inner axis. Weights are widened in registers.
template <int Type, int Bits>
void multiply_few(const ExpertMatmulCall& call, const OutputTile<Type>& tile, Scratch& scratch) {
  for (u64 column = 0; column < tile.columns; ++column) {
    const u64 first = tile.first_weight + column * tile.depth;
    for (u64 pair = 0; pair < tile.pairs; ++pair) {
      F32 sum = splat(0.0F);
      if constexpr (Bits == kPlainBits) {
        sum =
            products<Type>(static_cast<const Stored<Type>*>(call.weight.handle) + first, tile.inputs[pair], tile.depth);
      } else {
        add_products<Type, Bits, 1>(&sum, QuantizedBlocks<Bits>(call.weight), first, tile.inputs[pair], tile.depth);
      }
      scratch.sums[column * kLanes + pair] = reduce_sum<kWidth>(sum)[0];
    }
  }
}

template <int Type, int Bits>
void matmul_tile(const ExpertMatmulCall& call, ExpertPairs pairs, u64 first_column, Scratch& scratch) {
  const ExpertMatmulShared& shared = call.shared;
  const auto* const routing = static_cast<const u32*>(call.routing);
  const u64 width = shared.output.width;
  const bool has_expert = pairs.expert < shared.routing.experts;
  OutputTile<Type> tile{.inputs = {},
                        .pairs = pairs.count,
                        .depth = has_expert ? shared.input.width : 0,
                        .columns = lesser(kCpuTileColumns, width - first_column),
                        .first_weight = pairs.expert * width * shared.input.width +
                                        first_column * (call.transposed ? shared.input.width : 1)};
  for (u32 pair = 0; pair < pairs.count; ++pair) {
    const u64 row = pair_at(routing, shared.routing, pairs.first + pair) / shared.input.pairs;
    tile.inputs[pair] = elements_of<Type>(call.input) + row * shared.input.width;
  }
  for (u64 column = 0; column < padded(tile.columns, kWidth); ++column) {
    std::memset(scratch.sums + column * kLanes, 0, padded(tile.pairs, u64{2} * kWidth) * sizeof(float));
  }
  if (call.transposed && has_expert && tile.pairs <= kFewPairs) {
    multiply_few<Type, Bits>(call, tile, scratch);
  } else {
    multiply_many<Type, Bits>(call, tile, scratch);
  }
  for (u32 pair = 0; pair < pairs.count; ++pair) {
    const u64 first = pair_at(routing, shared.routing, pairs.first + pair) * width + first_column;
    each_stretch(tile.columns, [&](u64 at, u64 count) TS_INLINED {
      F32 values{};
      for (int lane = 0; lane < kWidth; ++lane) values[lane] = scratch.sums[(at + lane) * kLanes + pair];
      if (shared.biased != 0 && has_expert) {
        values += read_values<Type>(elements_of<Type>(call.bias) + pairs.expert * width + first_column + at, count);
      }
      write_values<Type>(elements_of<Type>(call.output) + first + at, count, values);
    });
  }
}

template <int Type>
void gradient_tile(const ExpertGradientCall& call, u32 expert, u64 first_row, u64 first_column, Scratch& scratch) {
  const ExpertGradientShared& shared = call.shared;
  const auto* const routing = static_cast<const u32*>(call.routing);
  const ExpertPairs pairs = pairs_of(routing, shared.routing, expert);
  const u64 rows = lesser(kCpuTileColumns, shared.left.width - first_row);
  const u64 columns = lesser(kLanes, shared.right.width - first_column);
  const auto row_at = [&](const Operand& tensor, const PairRows& each, u64 place) {
    const u64 row = pair_at(routing, shared.routing, pairs.first + static_cast<u32>(place)) / each.pairs;
    return elements_of<Type>(tensor) + row * each.width;
  };
  std::memset(scratch.sums, 0, rows * kLanes * sizeof(float));
  for (u64 inner = 0; inner < pairs.count; inner += kStep) {
    const u64 depth = lesser(kStep, pairs.count - inner);
    for (u64 k = 0; k < depth; ++k) {
      widen_row<Type>(scratch.across + k * kLanes, row_at(call.right, shared.right, inner + k) + first_column, columns);
    }
    for (u64 row = 0; row < rows; row += kPanel) {
      const u64 some = lesser(kPanel, rows - row);
      for (u64 k = 0; k < depth; ++k) {
        widen_row<Type>(scratch.panel + k * kPanel, row_at(call.left, shared.left, inner + k) + first_row + row, some);
      }
      multiply<false>(scratch.sums + row * kLanes, scratch, some, columns, depth);
    }
  }
  for (u64 row = 0; row < rows; ++row) {
    const u64 first = (u64{expert} * shared.left.width + first_row + row) * shared.right.width + first_column;
    each_stretch(columns, [&](u64 at, u64 count) TS_INLINED {
      write_values<Type>(elements_of<Type>(call.output) + first + at, count,
                         read<F32>(scratch.sums + row * kLanes + at));
    });
  }
}

}  // namespace

// Neighbouring items are of different experts, so that each thread's range has its share of the busy ones.
template <>
void cpu_kernel(const ExpertMatmulCall& call, u64 begin, u64 end) {
  const RoutingShape shape = call.shared.routing;
  const u64 tiles = shape.pairs / kLanes + shape.experts + 1;
  Scratch scratch{};
  for (u64 item = begin; item < end; ++item) {
    const ExpertPairs pairs =
        tile_pairs(static_cast<const u32*>(call.routing), shape, static_cast<u32>(item % tiles), kLanes);
    const u64 column = item / tiles * kCpuTileColumns;
    if (pairs.count == 0) continue;
    if (call.weight.bits == kPlainBits) {
      with_type(call.input.type, [&]<int Type>() { matmul_tile<Type, kPlainBits>(call, pairs, column, scratch); });
    } else {
      with_type_and_bits(call.input.type, call.weight.bits,
                         [&]<int Type, int Bits>() { matmul_tile<Type, Bits>(call, pairs, column, scratch); });
    }
  }
}

template <>
void cpu_kernel(const ExpertGradientCall& call, u64 begin, u64 end) {
  const u64 experts = call.shared.routing.experts;
  const u64 tiles_across = padded(call.shared.right.width, kLanes) / kLanes;
  Scratch scratch{};
  for (u64 item = begin; item < end; ++item) {
    const u64 tile = item / experts;
    with_type(call.left.type, [&]<int Type>() {
      gradient_tile<Type>(call, static_cast<u32>(item % experts), tile / tiles_across * kCpuTileColumns,
                          tile % tiles_across * kLanes, scratch);
    });
  }
}

}  // namespace tinsmith::TS_LANES
