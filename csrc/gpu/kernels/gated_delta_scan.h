// The scans of the gated delta rule.
//
// A lane holds 16 x 2 elements of the state: 16 along the vectors that cross it, for two own columns. The lanes that
// share those columns are in one SIMD group, so a token takes a few exchanges and no barrier. The records stream
// through group memory a tile at a time, the next while this one is used.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
// This is written over the lanes above.
#include "core/gated_delta.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kScanDepth = 16;
TS_CONSTEXPR int kScanColumns = 2;
TS_CONSTEXPR int kQuad = 4;  // the floats of a uint4

template <int Width, int Threads, int Tile>
struct ScanShape {
  enum : int {
    kWidth = Width,
    kTile = Tile,
    kSharers = Width / kScanDepth,  // the lanes of a column
    // Lanes that read the same elements of a vector are neighbours, since CUDA serves those together.
    kNeighbours = kSimdWidth / kSharers,
    kColumns = Threads / kSharers * kScanColumns,  // of a group
    kCopiers = Threads / Tile,                     // the threads that fetch a record
  };
};

template <class Shape>
struct StagedRecord {
  uint4 crossing[3 * Shape::kWidth / kQuad];
  uint4 inputs[2][Shape::kColumns / kQuad];
  uint4 terms;
};

template <class Shape>
struct ScanScratch {
  StagedRecord<Shape> tiles[2][Shape::kTile];
};

struct ScanPlace {
  u64 head;
  int group_column;  // the group's first
  int column;        // the lane's first, from that one on
  int sharer;
};

struct Crossing {
  float at[kScanDepth];
};

// Where element `k` of a lane lies along the vectors. Its quads alternate with those of the other sharers.
template <class Shape>
TS_FUNCTION int crossing_index(int sharer, int k) {
  return (k / kQuad * Shape::kSharers + sharer) * kQuad + k % kQuad;
}

template <class Shape, class Scan>
TS_FUNCTION Crossing read_crossing(const TS_GROUP StagedRecord<Shape>& record, u32 vector, int sharer) {
  Crossing crossing;
  TS_UNROLL
  for (int k = 0; k < kScanDepth; k += kQuad) {
    const int at = int(vector - Scan::kFirstCrossing) * Shape::kWidth + crossing_index<Shape>(sharer, k);
    const uint4 quad = record.crossing[u32(at) / u32(kQuad)];
    crossing.at[k] = as_float(quad.x);
    crossing.at[k + 1] = as_float(quad.y);
    crossing.at[k + 2] = as_float(quad.z);
    crossing.at[k + 3] = as_float(quad.w);
  }
  return crossing;
}

template <class Shape>
TS_FUNCTION float product_with(const TS_THREAD Crossing& state, const TS_THREAD Crossing& vector) {
  float sum = 0.0F;
  TS_UNROLL
  for (int k = 0; k < kScanDepth; ++k) sum = fused(state.at[k], vector.at[k], sum);
  TS_UNROLL
  for (int distance = Shape::kNeighbours; distance < kSimdWidth; distance *= 2) {
    sum += as_float(exchange(as_bits(sum), distance));
  }
  return sum;
}

template <class Scan>
TS_FUNCTION u64 step_offset(TS_CONSTANT GatedDeltaShared& shared, u64 head, u32 step) {
  return record_offset(shared, head, Scan::kReverse != 0U ? shared.tokens - 1U - step : step);
}

template <class Shape, class Scan>
TS_FUNCTION void fetch_tile(TS_GROUP StagedRecord<Shape>* tile, const TS_DEVICE u32* workspace,
                            TS_CONSTANT GatedDeltaShared& shared, ScanPlace place, u32 first_step, u32 thread_index) {
  const u32 slot = thread_index / u32(Shape::kCopiers);
  const int copier = int(thread_index % u32(Shape::kCopiers));
  if (first_step + slot >= shared.tokens) return;
  const TS_DEVICE uint4* record =
      reinterpret_cast<const TS_DEVICE uint4*>(workspace + step_offset<Scan>(shared, place.head, first_step + slot));
  const TS_DEVICE uint4* crossing = record + vector_offset(Shape::kWidth, Scan::kFirstCrossing) / u32(kQuad);
  TS_UNROLL
  for (int quad = 0; quad < int(Scan::kCrossing) * Shape::kWidth / kQuad; quad += Shape::kCopiers) {
    start_copy(&tile[slot].crossing[quad + copier], crossing + quad + copier, true);
  }
  TS_UNROLL
  for (int input = 0; input < int(Scan::kInputs); ++input) {
    const u32 first = vector_offset(Shape::kWidth, input == 0 ? Scan::kInput : Scan::kSecondInput);
    for (int quad = copier; quad < Shape::kColumns / kQuad; quad += Shape::kCopiers) {
      start_copy(&tile[slot].inputs[input][quad], record + (first + u32(place.group_column)) / u32(kQuad) + quad, true);
    }
  }
  if (copier == 0) start_copy(&tile[slot].terms, record, true);
}

// `results` is at the lane's first column of the record's first vector.
template <class Shape, class Scan>
TS_FUNCTION void scan_token(TS_THREAD Crossing* state, const TS_GROUP StagedRecord<Shape>& record,
                            TS_DEVICE u32* results, ScanPlace place, bool backward) {
  const bool reverse = Scan::kReverse != 0U;
  const Crossing x = read_crossing<Shape, Scan>(record, Scan::kX, place.sharer);
  const Crossing y = read_crossing<Shape, Scan>(record, Scan::kY, place.sharer);
  const Crossing z = read_crossing<Shape, Scan>(record, Scan::kZ, place.sharer);  // by values, it is x
  const uint4 bits = record.terms;
  const DeltaTerms terms = {as_float(bits.x), as_float(bits.y), as_float(bits.z)};
  const int pair = place.column / kScanColumns;
  const uint2 input = reinterpret_cast<const TS_GROUP uint2*>(&record.inputs[0][0])[pair];
  const uint2 second_input = reinterpret_cast<const TS_GROUP uint2*>(&record.inputs[Scan::kInputs - 1U][0])[pair];

  DeltaStep steps[kScanColumns];
  TS_UNROLL
  for (int column = 0; column < kScanColumns; ++column) {
    DeltaPair read = {};
    if (reverse) {
      read.first = product_with<Shape>(state[column], z);
    } else {
      read.first = product_with<Shape>(state[column], x);
      read.second = product_with<Shape>(state[column], y);
    }
    const DeltaPair inputs = {as_float(column == 0 ? input.x : input.y),
                              as_float(column == 0 ? second_input.x : second_input.y)};
    steps[column] = delta_step<Scan>(read, inputs, terms, backward);
  }
  TS_UNROLL
  for (int column = 0; column < kScanColumns; ++column) {
    const DeltaPair factors = steps[column].factors;
    TS_UNROLL
    for (int k = 0; k < kScanDepth; ++k) {
      const float updated = fused(factors.first, reverse ? x.at[k] : z.at[k], terms.decay * state[column].at[k]);
      state[column].at[k] = reverse ? fused(factors.second, y.at[k], updated) : updated;
    }
  }

  // Every sharer has the results, so each of the first writes one.
  const bool second = Scan::kResults == 2U && place.sharer == 1;
  const uint2 written = {as_bits(second ? steps[0].results.second : steps[0].results.first),
                         as_bits(second ? steps[1].results.second : steps[1].results.first)};
  const u32 vector = second ? Scan::kSecondResult : Scan::kResult;
  if (place.sharer < int(Scan::kResults)) {
    *reinterpret_cast<TS_DEVICE uint2*>(results + vector * u32(Shape::kWidth)) = written;
  }
}

// Of the lane's element in its head's state, or -1 in the padding.
template <class Shape, class Scan>
TS_FUNCTION int state_index(TS_CONSTANT GatedDeltaShared& shared, ScanPlace place, int column, int k) {
  const int own = place.group_column + place.column + column;
  const int crossed = crossing_index<Shape>(place.sharer, k);
  const int key = Scan::kByKeys != 0U ? own : crossed;
  const int value = Scan::kByKeys != 0U ? crossed : own;
  return key < int(shared.key_width) && value < int(shared.value_width) ? key * int(shared.value_width) + value : -1;
}

template <class Shape, class Scan>
TS_FUNCTION void scan(TS_DEVICE u32* workspace, const TS_DEVICE u32* sources, TS_DEVICE u32* targets,
                      TS_CONSTANT GatedDeltaShared& shared, TS_GROUP ScanScratch<Shape>& scratch, ScanPlace place,
                      u32 thread_index) {
  fetch_tile<Shape, Scan>(scratch.tiles[0], workspace, shared, place, 0U, thread_index);
  const u64 head_start = place.head * shared.key_width * shared.value_width;
  const TS_DEVICE u32* source = sources + shared.sources[Scan::kReverse].offset + head_start;
  Crossing state[kScanColumns];
  TS_UNROLL
  for (int k = 0; k < kScanColumns * kScanDepth; ++k) {
    const int index = state_index<Shape, Scan>(shared, place, k % kScanColumns, k / kScanColumns);
    const bool stored = index >= 0 && shared.sources[Scan::kReverse].present != 0U;
    state[k % kScanColumns].at[k / kScanColumns] = stored ? as_float(source[index]) : 0.0F;
  }

  const long stride = Scan::kReverse != 0U ? -long(shared.record) : long(shared.record);
  long at = long(step_offset<Scan>(shared, place.head, 0U)) + int(kDeltaTerms) + place.group_column + place.column;
  TS_ROLLED
  for (u32 first = 0U, turn = 0U; first < shared.tokens; first += u32(Shape::kTile), turn ^= 1U) {
    await_copies();
    group_barrier();
    fetch_tile<Shape, Scan>(scratch.tiles[turn ^ 1U], workspace, shared, place, first + u32(Shape::kTile),
                            thread_index);
    const u32 count = shared.tokens - first < u32(Shape::kTile) ? shared.tokens - first : u32(Shape::kTile);
    TS_ROLLED
    for (u32 slot = 0U; slot < count; ++slot, at += stride) {
      scan_token<Shape, Scan>(state, scratch.tiles[turn][slot], workspace + at, place, shared.backward != 0U);
    }
  }

  TS_DEVICE u32* target = targets + shared.targets[Scan::kReverse].offset + head_start;
  TS_UNROLL
  for (int k = 0; k < kScanColumns * kScanDepth; ++k) {
    const int index = state_index<Shape, Scan>(shared, place, k % kScanColumns, k / kScanColumns);
    const bool wanted = Scan::kByKeys == 0U && index >= 0 && shared.targets[Scan::kReverse].present != 0U;
    if (wanted) target[index] = as_bits(state[k % kScanColumns].at[k / kScanColumns]);
  }
}

template <class Shape>
TS_FUNCTION void gated_delta_scan(TS_DEVICE u32* workspace, const TS_DEVICE u32* sources, TS_DEVICE u32* targets,
                                  TS_CONSTANT GatedDeltaShared& shared, TS_CONSTANT DeltaScanItem& item,
                                  TS_GROUP ScanScratch<Shape>& scratch, u32 group, u32 thread_index) {
  const u32 parts = u32(Shape::kWidth / Shape::kColumns);
  const int lane = int(thread_index) % kSimdWidth;
  const int pair = int(thread_index) / kSimdWidth * Shape::kNeighbours + lane % Shape::kNeighbours;
  const ScanPlace place = {item.first_head + group / parts, int(group % parts) * Shape::kColumns, pair * kScanColumns,
                           lane / Shape::kNeighbours};
  if (shared.stage == kScanValues && item.reverse == 0U) {
    scan<Shape, DeltaScan<false, false>>(workspace, sources, targets, shared, scratch, place, thread_index);
  } else if (shared.stage == kScanValues) {
    scan<Shape, DeltaScan<false, true>>(workspace, sources, targets, shared, scratch, place, thread_index);
  } else if (item.reverse == 0U) {
    scan<Shape, DeltaScan<true, false>>(workspace, sources, targets, shared, scratch, place, thread_index);
  } else {
    scan<Shape, DeltaScan<true, true>>(workspace, sources, targets, shared, scratch, place, thread_index);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
