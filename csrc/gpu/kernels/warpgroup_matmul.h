// The matmul of core/warpgroup_matmul.h. A group does one tile of the output.
//
// In each turn it multiplies one step, dequantizes the weights of the next, and starts to copy those of a later one.
// The codes too come through group memory, so that no thread waits for a load of its own.
// The first turn has no weights yet, and multiplies the adapter instead.
#pragma once

#include "gpu/kernels/warpgroup_copies.h"

namespace tinsmith {
namespace TS_LANES {

// Of a SIMD group's first `Strips` strips of 16 rows. `simd_start` is its first thread.
template <class Shape, int Strips>
TS_FUNCTION void start_products(TS_THREAD TileSums<typename Shape::Sums>& sums, const TS_GROUP uint4* inputs,
                                const TS_GROUP uint4* weights, u32 simd_start, int lane) {
  begin_products();
  TS_UNROLL
  for (int inner = 0; inner < int(kStepDepth); inner += 16) {
    TS_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      start_product<Shape>(sums.at[strip], inputs, weights, strip_row<typename Shape::Sums>(strip, simd_start), inner,
                           lane);
    }
  }
  end_products();
}

template <class Shape, int Strips>
TS_FUNCTION void finish_products(TS_THREAD TileSums<typename Shape::Sums>& sums) {
  const int across = Shape::kColumns / 8;
  await_products_but<0>();
  TS_UNROLL
  for (int k = 0; k < Strips * across; ++k) settle(sums.at[k / across][k % across]);
}

template <class Shape, int Strips, bool Moves>
TS_FUNCTION void take_turns(TS_THREAD TileSums<typename Shape::Sums>& sums, TileWork work,
                            TS_CONSTANT WarpgroupMatmulShared& shared, TS_GROUP WarpgroupScratch<Shape>& scratch,
                            u32 thread_index) {
  const u32 simd_start = uniform(thread_index / u32(kSimdWidth) * u32(kSimdWidth));
  const int lane = int(thread_index % u32(kSimdWidth));
  u32 block = first_block<Shape>(work, shared, own_line<Shape>(thread_index));
  Copies<Shape> copies = {};
  if (Moves) {
    copies = begin_copies(scratch, work, shared, thread_index);
    await_copies_but<Shape::kAhead - 1>();
    show_to_warpgroups();
  }
  group_barrier();
  if (Moves) {
    copy_turn(scratch.stages[Shape::kAhead], copies, u32(Shape::kAhead), work, shared);
    dequantize_line(scratch.weights[1], read_line(scratch.stages[0], block, thread_index), thread_index);
  }
  if (Strips > 0 && work.rank != 0U) {
    start_products<Shape, Strips>(sums, scratch.stages[0].inputs, scratch.weights[0], simd_start, lane);
    finish_products<Shape, Strips>(sums);
    const int elements = Shape::kColumns / 2;  // that a lane has of a strip
    TS_UNROLL
    for (int k = 0; k < Strips * elements; ++k)
      sums.at[k / elements][k % elements / 4].at[k / 2 % 2][k % 2] *= shared.scale;
  }

  int stage = 1;
  int later = (Shape::kAhead + 1) % Shape::kStages;
  int weights = 1;
  TS_ROLLED
  for (u32 turn = 1U; turn <= work.steps; ++turn) {
    if (Moves) {
      await_copies_but<Shape::kAhead - 1>();
      show_to_warpgroups();
    }
    group_barrier();
    block += blocks_of_step<Shape>(shared);
    LineCodes<Shape> codes = {};  // read first, so that starting the copies hides the wait
    if (Moves) codes = read_line(scratch.stages[stage], block, thread_index);
    if (Strips > 0) {
      start_products<Shape, Strips>(sums, scratch.stages[stage].inputs, scratch.weights[weights], simd_start, lane);
    }
    weights = weights + 1 == Shape::kWeights ? 0 : weights + 1;
    if (Moves) {
      copy_turn(scratch.stages[later], copies, turn + u32(Shape::kAhead), work, shared);
      if (turn < work.steps) dequantize_line(scratch.weights[weights], codes, thread_index);
    }
    if (Strips > 0) await_products_but<Shape::kLag>();
    stage = stage + 1 == Shape::kStages ? 0 : stage + 1;
    later = later + 1 == Shape::kStages ? 0 : later + 1;
  }
  if (Strips > 0) finish_products<Shape, Strips>(sums);
}

// A warpgroup leaves out the strips that lie past the tile's last row.
template <class Shape>
TS_FUNCTION void multiply_tile(TS_THREAD TileSums<typename Shape::Sums>& sums, TileWork work,
                               TS_CONSTANT WarpgroupMatmulShared& shared, TS_GROUP WarpgroupScratch<Shape>& scratch,
                               u32 thread_index) {
  const int first = int(uniform(thread_index / u32(kWarpgroupThreads))) * kWarpgroupRows;
  const int count = Shape::kInWarpgroups != 0 ? int(work.pairs.count) : int(Shape::kRows);
  if (Shape::kStrips == 2 && first + Shape::kRows / 2 < count) {
    take_turns<Shape, Shape::kStrips, Shape::kProducers == 0>(sums, work, shared, scratch, thread_index);
  } else if (first < count) {
    take_turns<Shape, 1, Shape::kProducers == 0>(sums, work, shared, scratch, thread_index);
  } else {
    take_turns<Shape, 0, Shape::kProducers == 0>(sums, work, shared, scratch, thread_index);
  }
}

// `partials` is at the split's own.
template <class Sums>
TS_FUNCTION void write_partials(TS_DEVICE u32* partials, TS_THREAD TileSums<Sums>& sums, TileWork work, u32 width,
                                u32 thread_index) {
  const int lane = int(thread_index % u32(kSimdWidth));
  TS_UNROLL
  for (int piece = 0; piece < Sums::kSimdRows / 8; ++piece) {
    const u32 row = u32(strip_row<Sums>(piece / 2, thread_index) + 8 * (piece % 2) + lane_row(lane));
    TS_DEVICE u32* target = partials + (u64(work.pairs.first + row) * width + work.first_column + lane_column(lane));
    TS_UNROLL
    for (int across = 0; across < Sums::kColumns / 8; ++across) {
      const Fragments part = sums.at[piece / 2][across];
      if (row < work.pairs.count && work.first_column + u32(8 * across) < width) {
        store_pair(target + 8 * across, rounded_pair<kFloat32>(part.at[piece % 2][0], part.at[piece % 2][1]));
      }
    }
  }
}

// The item's rows are tiles of pairs.
template <class Shape>
TS_FUNCTION void warpgroup_matmul(const TS_DEVICE uint4* inputs, const TS_DEVICE u32* routing,
                                  const TS_DEVICE u32* quantized, const TS_DEVICE u16* biases,
                                  const TS_DEVICE uint4* hidden, const TS_DEVICE uint4* factor, TS_DEVICE u32* partials,
                                  TS_DEVICE u16* outputs, TS_CONSTANT WarpgroupMatmulShared& shared,
                                  TS_CONSTANT RowSlice& item, TS_GROUP WarpgroupScratch<Shape>& scratch, u32 group,
                                  u32 thread_index) {
  using Sums = typename Shape::Sums;
  using Output = typename Sums::OutputTile;
  static_assert(sizeof(uint4) * Output::kChunks <= sizeof(scratch), "the output takes the operands' place");
  const RoutingShape shape = {shared.routing.experts, shared.routing.pairs};
  const u32 rows = u32(Shape::kRows);
  const u32 tiles_across = (shared.width + u32(Shape::kColumns - 1)) / u32(Shape::kColumns);
  const u32 tile = u32(item.first) + group / tiles_across / shared.splits;
  ExpertPairs pairs = {0U, tile * rows, shape.pairs - tile * rows < rows ? shape.pairs - tile * rows : rows};
  if (shared.routed != 0U) pairs = tile_pairs(routing, shape, tile, rows);
  pairs.count = uniform(pairs.count);
  if (pairs.count == 0U) return;  // the whole group does

  const u32 split = group / tiles_across % shared.splits;
  const u32 first_step = shared.depth / kStepDepth * split / shared.splits;
  const u32 steps = shared.depth / kStepDepth * (split + 1U) / shared.splits - first_step;
  const u32 first_column = group % tiles_across * u32(Shape::kColumns);
  const u32 rank = split == 0U ? shared.rank : 0U;
  const TileWork work = {inputs, routing, quantized, hidden, factor, pairs, first_column, first_step, steps, rank};
  const bool has_expert = uniform(pairs.expert) < shape.experts;
  TileSums<Sums> sums = {};
  if (Shape::kProducers != 0 && uniform(thread_index) >= u32(Shape::kMultipliers)) {
    if (has_expert) take_turns<Shape, 0, true>(sums, work, shared, scratch, thread_index - u32(Shape::kMultipliers));
    if (shared.splits == 1U) {
      group_barrier();  // the two of round_sums
      group_barrier();
    }
  } else {
    if (has_expert) multiply_tile(sums, work, shared, scratch, thread_index);
    if (shared.splits == 1U) {
      TileRows<Output> written;
      TS_UNROLL
      for (int round = 0; round < Output::kRounds; ++round) {
        written.at[round] = pair_in(work, shared, line_in<Output>(round, thread_index));
      }
      TS_GROUP uint4* chunks = reinterpret_cast<TS_GROUP uint4*>(&scratch);
      const u32 biased = shared.biased != 0U && has_expert ? shared.width - first_column : 0U;
      round_sums(chunks, sums, biases + (u64(pairs.expert) * shared.width + first_column), biased, thread_index);
      write_tile<Output>(outputs, chunks, written, shared.width, 1U, first_column, thread_index);
    } else {
      write_partials(partials + u64(split) * shape.pairs * shared.width, sums, work, shared.width, thread_index);
    }
  }
}

// A thread adds up one run of the output, and the item's rows are those.
template <int Type>
TS_FUNCTION void warpgroup_matmul_sum(const TS_DEVICE u32* partials, const TS_DEVICE u16* biases,
                                      TS_DEVICE u16* outputs, TS_CONSTANT WarpgroupMatmulShared& shared,
                                      TS_CONSTANT RowSlice& item, u32 group, u32 thread_index) {
  const u32 index = group * kRowThreads + thread_index;
  if (index >= item.count) return;
  const u64 first = (item.first + index) * kRowRun;
  Run<Type> bias = empty_run<Type>();
  if (shared.biased != 0U) bias = read_run<Type>(biases + first % shared.width, kRowRun, 0U);
  float sums[kRun] = {};
  for (u32 split = 0U; split < shared.splits; ++split) {
    const Run<kFloat32> part =
        read_run<kFloat32>(partials + (u64(split) * shared.routing.pairs * shared.width + first), kRowRun, 1U);
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) sums[k] += value_at<kFloat32>(part, k);
  }
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) sums[k] += value_at<Type>(bias, k);
  write_run<Type>(outputs + first, kRowRun, 1U, run_of<Type>(sums));
}

}  // namespace TS_LANES
}  // namespace tinsmith
