// The scans of the gated delta rule, a chunk at a time (see gated_delta_chunks.h).
//
// A SIMD group keeps 16 columns of the state, or by keys 16 rows, as the sums of a matmul. Those are the rows of each
// of its squares, whose columns are the chunk's tokens or 16 along the state. A lane's two rows stand for neighbours in
// memory, so that it moves them together.
#pragma once

#include "gpu/kernels/gated_delta_chunks.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kWalkers = int(kDeltaWalkThreads);
TS_CONSTEXPR int kWalkColumns = kWalkers / kSimdWidth * kChunk;  // of a group
TS_CONSTEXPR int kStateSquares = kHeadWidth / kChunk;

struct ValueStage {
  enum : int { kByKeys = 0 };
  Lines<kPreparedElements> terms;
  Lines<kHeadWidth> keys;
  Lines<kHeadWidth> queries;
  Lines<kWalkColumns> own;  // v, or in reverse dout
};

struct KeyStage {
  enum : int { kByKeys = 1 };
  Lines<kTermElements> terms;
  Lines<2 * kHeadWidth> errors;
  Lines<2 * kHeadWidth> grad_updates;
  Lines<kHeadWidth> grad_outputs;
  Lines<kWalkColumns> keys;
  Lines<kWalkColumns> queries;
};

template <class Stage, int Stages>
struct WalkScratch {
  Stage stages[Stages];
};

struct Walk {
  const TS_DEVICE u16* query;
  const TS_DEVICE u16* key;
  const TS_DEVICE u16* value;
  const TS_DEVICE u16* grad_output;
  TS_DEVICE u32* workspace;
  TS_DEVICE u16* output;
  u32 group_column;
  u32 column;  // the lane's first, from that one on
  u32 thread_index;
  int lane;
};

// What a scan is for. Only the first belongs to the forward pass.
enum WalkPass : int { kToOutputs, kToGradients, kInReverse };

template <int Pass>
TS_FUNCTION void fetch_stage(TS_GROUP ValueStage& stage, Walk walk, TS_CONSTANT GatedDeltaShared& shared,
                             ChunkPlace place) {
  fetch_records<kWalkers>(stage.terms, walk.workspace, 0U, shared, place, walk.thread_index);
  fetch_head<kWalkers>(stage.keys, walk.key, shared.key, place.key_head, shared, place, walk.thread_index);
  if (Pass != kToGradients) {
    fetch_head<kWalkers>(stage.queries, walk.query, shared.query, place.key_head, shared, place, walk.thread_index);
  }
  if (Pass == kInReverse) {
    fetch_lines<kWalkers>(stage.own, walk.grad_output + value_offset(shared, place, 0U) + walk.group_column,
                          shared.heads * kDeltaChunkWidth, place.count, walk.thread_index);
  } else {
    fetch_head<kWalkers>(stage.own, walk.value + walk.group_column, shared.value, place.value_head, shared, place,
                         walk.thread_index);
  }
}

template <int Pass>
TS_FUNCTION void fetch_stage(TS_GROUP KeyStage& stage, Walk walk, TS_CONSTANT GatedDeltaShared& shared,
                             ChunkPlace place) {
  fetch_records<kWalkers>(stage.terms, walk.workspace, 0U, shared, place, walk.thread_index);
  fetch_records<kWalkers>(stage.errors, walk.workspace, vector_offset(kDeltaChunkWidth, kValueThenResult), shared,
                          place, walk.thread_index);
  fetch_records<kWalkers>(stage.grad_updates, walk.workspace, vector_offset(kDeltaChunkWidth, kGradUpdate), shared,
                          place, walk.thread_index);
  fetch_lines<kWalkers>(stage.grad_outputs, walk.grad_output + value_offset(shared, place, 0U),
                        shared.heads * kDeltaChunkWidth, place.count, walk.thread_index);
  fetch_head<kWalkers>(stage.keys, walk.key + walk.group_column, shared.key, place.key_head, shared, place,
                       walk.thread_index);
  if (Pass == kInReverse) {
    fetch_head<kWalkers>(stage.queries, walk.query + walk.group_column, shared.query, place.key_head, shared, place,
                         walk.thread_index);
  }
}

// Each token's term, in every row of its column.
struct TermSquares {
  Square beta;
  Square query_scale;
  Square key_scale;
  Square before;
  Square after;
  float decay;  // of the whole chunk
};

template <int Width>
TS_FUNCTION TermSquares read_terms(const TS_GROUP Lines<Width>& lines, int lane) {
  TermSquares terms;
  TS_UNROLL
  for (int k = 0; k < kSquareElements; ++k) {
    const uint4 first = lines.words[square_column(k, lane)][0];
    const uint4 second = lines.words[square_column(k, lane)][1];
    element_of(terms.beta, k) = as_float(first.y);
    element_of(terms.query_scale, k) = as_float(first.w);
    element_of(terms.key_scale, k) = as_float(second.x);
    element_of(terms.before, k) = as_float(second.z);
    element_of(terms.after, k) = as_float(second.w);
  }
  terms.decay = term_of(lines, 0, kDecayBefore) * term_of(lines, 0, kDecayAfter);
  return terms;
}

TS_FUNCTION Square read_own(const TS_GROUP Lines<kWalkColumns>& lines, Walk walk) {
  Square square;
  TS_UNROLL
  for (int k = 0; k < kSquareElements; ++k) {
    element_of(square, k) = element_in(word_of(lines, square_column(k, walk.lane), int(walk.column / 2U)), k / 2 % 2);
  }
  return square;
}

// These work element by element.
TS_FUNCTION Square times(Square left, Square right) {
  TS_UNROLL
  for (int k = 0; k < kSquareElements; ++k) element_of(left, k) *= element_of(right, k);
  return left;
}

TS_FUNCTION Square times(Square square, float factor) {
  TS_UNROLL
  for (int k = 0; k < kSquareElements; ++k) element_of(square, k) *= factor;
  return square;
}

TS_FUNCTION Square plus(Square sum, Square addend, float factor) {
  TS_UNROLL
  for (int k = 0; k < kSquareElements; ++k) {
    element_of(sum, k) = fused(element_of(addend, k), factor, element_of(sum, k));
  }
  return sum;
}

// How a result is stored: in the output, as two pieces in a vector of the records, or there as floats.
enum WalkResult : int { kAsOutput, kAsPieces, kAsFloats };

template <int Result>
TS_FUNCTION void write_own(Square square, u32 vector, Walk walk, TS_CONSTANT GatedDeltaShared& shared,
                           ChunkPlace place) {
  const u32 column = walk.group_column + walk.column;
  TS_DEVICE u16* outputs = walk.output + value_offset(shared, place, 0U) + column;
  TS_DEVICE u32* records = walk.workspace + chunk_vector(shared, place, 0U, vector);
  TS_UNROLL
  for (int piece = 0; piece < kSquareElements / 2; ++piece) {
    const int k = piece / 2 * 4 + piece % 2;
    const u32 token = u32(square_column(k, walk.lane));
    const float first = element_of(square, k);
    const float second = element_of(square, k + 2);
    if (token >= place.count) continue;
    if (Result == kAsOutput) {
      store_pair(outputs + u64(token) * (shared.heads * kDeltaChunkWidth), rounded_pair<kBFloat16>(first, second));
    } else if (Result == kAsPieces) {
      const PairPieces pieces = pieces_of(first, second);
      records[token * shared.record + column / 2U] = pieces.high.words[0];
      records[token * shared.record + (kDeltaChunkWidth + column) / 2U] = pieces.low.words[0];
    } else {
      store_pair(records + (token * shared.record + column), rounded_pair<kFloat32>(first, second));
    }
  }
}

template <int Pass>
TS_FUNCTION void take_chunk(TS_THREAD Square* state, const TS_GROUP ValueStage& stage, Walk walk,
                            TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place) {
  const int lane = walk.lane;
  Square by_keys[2] = {};  // in two sums, so that neither waits for the other
  Square by_queries = {};
  TS_UNROLL
  for (int part = 0; part < kStateSquares; ++part) {
    const LeftPieces left = pieces_of(state[part]);
    add_product(by_keys[part % 2], left, right_at<true>(stage.keys, part * kChunk, lane));
    if (Pass == kToOutputs) add_product(by_queries, left, right_at<true>(stage.queries, part * kChunk, lane));
  }
  TermSquares terms = read_terms(stage.terms, lane);
  const Square own = read_own(stage.own, walk);
  const Square read = times(plus(by_keys[0], by_keys[1], 1.0F),
                            times(terms.key_scale, Pass == kInReverse ? terms.after : terms.before));
  Square rest = {};
  if (Pass == kInReverse) {
    add_product(rest, pieces_of(own).high, pieces_at<false>(stage.terms, kOverlapsAt, kChunk, lane));
  }
  rest = Pass == kInReverse ? plus(read, rest, shared.scale) : plus(own, read, -1.0F);
  Square within = {};
  add_product(within, pieces_of(times(rest, terms.beta)),
              pieces_at<(Pass != kInReverse)>(stage.terms, kSolverAt, kChunk, lane));
  const Square solved = plus(rest, within, -1.0F);  // e, or du
  const Square update = times(solved, terms.beta);

  const Square reaching = Pass == kInReverse ? terms.before : terms.after;
  const LeftPieces of_keys =
      pieces_of(times(times(update, times(terms.key_scale, reaching)), Pass == kInReverse ? -1.0F : 1.0F));
  const LeftPieces of_queries = pieces_of(times(own, times(times(terms.before, terms.query_scale), shared.scale)));
  TS_UNROLL
  for (int part = 0; part < kStateSquares; ++part) {
    Square written = {};  // apart from the state, which tensor cores would truncate at every chunk
    add_product(written, of_keys, right_at<false>(stage.keys, part * kChunk, lane));
    if (Pass == kInReverse) add_product(written, of_queries, right_at<false>(stage.queries, part * kChunk, lane));
    state[part] = plus(written, state[part], terms.decay);
  }

  if (Pass == kToOutputs) {
    Square output = times(by_queries, times(terms.before, terms.query_scale));
    add_product(output, pieces_of(update), pieces_at<true>(stage.terms, kOverlapsAt, kChunk, lane));
    write_own<kAsOutput>(times(output, shared.scale), 0U, walk, shared, place);
  } else {
    write_own<kAsPieces>(solved, Pass == kInReverse ? kGradUpdate : kValueThenResult, walk, shared, place);
    if (Pass == kInReverse) write_own<kAsOutput>(update, 0U, walk, shared, place);
  }
}

// The gradient of g is a long sum of differences between the two scans by keys. So they take a third piece of each
// float that they do not share, and then agree to fp32's precision.
struct ThreePieces {
  LeftPieces two;
  Left<kBFloat16> least;
};

TS_FUNCTION ThreePieces three_pieces_of(Square square) {
  ThreePieces left;
  TS_UNROLL
  for (int k = 0; k < kSquareElements; k += 2) {
    const Pair<kBFloat16> high = rounded_pair<kBFloat16>(element_of(square, k), element_of(square, k + 1));
    const PairPieces rest = pieces_of(element_of(square, k) - element_in(high.words[0], 0),
                                      element_of(square, k + 1) - element_in(high.words[0], 1));
    set_left(left.two.high, k / 4, k / 2 % 2, high);
    set_left(left.two.low, k / 4, k / 2 % 2, rest.high);
    set_left(left.least, k / 4, k / 2 % 2, rest.low);
  }
  return left;
}

// Each adds all but the product of the high pieces, which goes last since tensor cores truncate to a sum's size.
TS_FUNCTION void add_lesser(TS_THREAD Square& sum, ThreePieces left, Right<kBFloat16> right) {
  add_product(sum, left.least, right);
  add_product(sum, left.two.low, right);
}

TS_FUNCTION void add_lesser(TS_THREAD Square& sum, ThreePieces left, RightPieces right) {
  add_product(sum, left.two, right.low);
  add_lesser(sum, left, right.high);
}

// Its results are gradients of the stored q and k, as if their scales were constants.
template <int Pass>
TS_FUNCTION void take_chunk(TS_THREAD Square* state, const TS_GROUP KeyStage& stage, Walk walk,
                            TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place) {
  const int lane = walk.lane;
  const bool reverse = Pass == kInReverse;
  TermSquares terms = read_terms(stage.terms, lane);
  const Square writing = times(times(terms.beta, terms.key_scale), terms.after);
  const Square undoing = times(times(times(terms.beta, terms.key_scale), terms.before), -1.0F);
  const Square reading = times(times(terms.query_scale, terms.before), shared.scale);
  const ThreePieces of_keys = three_pieces_of(times(read_own(stage.keys, walk), reverse ? undoing : writing));
  ThreePieces of_queries = of_keys;
  if (reverse) of_queries = three_pieces_of(times(read_own(stage.queries, walk), reading));
  Square for_keys[3] = {};  // the last is of the high pieces
  Square for_queries[2] = {};
  TS_UNROLL
  for (int part = 0; part < kStateSquares; ++part) {
    const int column = part * kChunk;
    const ThreePieces left = three_pieces_of(state[part]);
    const RightPieces read = pieces_at<true>(reverse ? stage.errors : stage.grad_updates, column, kHeadWidth, lane);
    const RightPieces added = pieces_at<false>(reverse ? stage.grad_updates : stage.errors, column, kHeadWidth, lane);
    add_lesser(for_keys[part % 2], left, read);
    add_product(for_keys[2], left.two.high, read.high);
    Square written = {};
    add_lesser(written, of_keys, added);
    if (reverse) {
      const Right<kBFloat16> grad_outputs = right_at<false>(stage.grad_outputs, column, lane);
      add_lesser(written, of_queries, grad_outputs);
      add_product(written, of_queries.two.high, grad_outputs);
    } else {
      const Right<kBFloat16> grad_outputs = right_at<true>(stage.grad_outputs, column, lane);
      add_lesser(for_queries[0], left, grad_outputs);
      add_product(for_queries[1], left.two.high, grad_outputs);
    }
    add_product(written, of_keys.two.high, added.high);
    state[part] = plus(written, state[part], terms.decay);
  }
  write_own<kAsFloats>(
      times(plus(plus(for_keys[0], for_keys[1], 1.0F), for_keys[2], 1.0F), reverse ? writing : undoing),
      reverse ? kGradKeyWritten : kGradKeyRead, walk, shared, place);
  if (!reverse) {
    write_own<kAsFloats>(times(plus(for_queries[0], for_queries[1], 1.0F), reading), kGradQueryRead, walk, shared,
                         place);
  }
}

// Of element k of a lane's squares, in its head's state.
template <class Stage>
TS_FUNCTION int walked_index(Walk walk, int k) {
  const int own = int(walk.group_column + walk.column) + k / 2 % 2;
  const int crossed = k / kSquareElements * kChunk + square_column(k % kSquareElements, walk.lane);
  return Stage::kByKeys != 0 ? own * kHeadWidth + crossed : crossed * kHeadWidth + own;
}

// Fetches the chunk of that step, if there is one.
template <int Pass, class Stage, int Stages>
TS_FUNCTION void fetch_step(TS_GROUP WalkScratch<Stage, Stages>& scratch, u32 step, Walk walk,
                            TS_CONSTANT GatedDeltaShared& shared, ChunkPlace head) {
  const u32 chunks = chunk_count(shared);
  if (step < chunks) {
    fetch_stage<Pass>(scratch.stages[step % u32(Stages)], walk, shared,
                      moved_to(head, shared, Pass == kInReverse ? chunks - 1U - step : step));
  }
  end_copies();
}

template <int Pass, class Stage, int Stages>
TS_FUNCTION void walk_span(TS_GROUP WalkScratch<Stage, Stages>& scratch, const TS_DEVICE u32* sources,
                           TS_DEVICE u32* targets, Walk walk, TS_CONSTANT GatedDeltaShared& shared, ChunkPlace head) {
  TS_UNROLL
  for (int step = 0; step < Stages - 1; ++step) fetch_step<Pass>(scratch, u32(step), walk, shared, head);
  const int direction = Pass == kInReverse ? 1 : 0;
  const u64 head_start = head.head * kDeltaChunkWidth * kDeltaChunkWidth;
  Square state[kStateSquares] = {};
  if (shared.sources[direction].present != 0U) {
    const TS_DEVICE u32* source = sources + shared.sources[direction].offset + head_start;
    TS_UNROLL
    for (int k = 0; k < kStateSquares * kSquareElements; ++k) {
      element_of(state[k / kSquareElements], k % kSquareElements) = as_float(source[walked_index<Stage>(walk, k)]);
    }
  }

  const u32 chunks = chunk_count(shared);
  TS_ROLLED
  for (u32 step = 0U; step < chunks; ++step) {
    if (Stages == 1) {
      group_barrier();
      fetch_step<Pass>(scratch, step, walk, shared, head);
    }
    await_copies_but<(Stages > 1 ? Stages - 2 : 0)>();
    group_barrier();
    if (Stages > 1) fetch_step<Pass>(scratch, step + u32(Stages - 1), walk, shared, head);
    take_chunk<Pass>(state, scratch.stages[step % u32(Stages)], walk, shared,
                     moved_to(head, shared, Pass == kInReverse ? chunks - 1U - step : step));
  }

  // The backward pass keeps the states of the scans by keys, for the gradient of g.
  if ((Stage::kByKeys != 0 || Pass == kToOutputs) && shared.targets[direction].present != 0U) {
    TS_DEVICE u32* target = targets + shared.targets[direction].offset + head_start;
    TS_UNROLL
    for (int k = 0; k < kStateSquares * kSquareElements; ++k) {
      target[walked_index<Stage>(walk, k)] = as_bits(element_of(state[k / kSquareElements], k % kSquareElements));
    }
  }
}

template <class Stage, int Stages>
TS_FUNCTION void gated_delta_walk(const TS_DEVICE u16* query, const TS_DEVICE u16* key, const TS_DEVICE u16* value,
                                  const TS_DEVICE u16* grad_output, const TS_DEVICE u32* sources,
                                  TS_DEVICE u32* targets, TS_DEVICE u32* workspace, TS_DEVICE u16* output,
                                  TS_CONSTANT GatedDeltaShared& shared, TS_CONSTANT DeltaScanItem& item,
                                  TS_GROUP WalkScratch<Stage, Stages>& scratch, u32 group, u32 thread_index) {
  const u32 parts = u32(kHeadWidth / kWalkColumns);
  const int lane = int(thread_index % u32(kSimdWidth));
  const u32 column = thread_index / u32(kSimdWidth) * kDeltaChunk + 2U * u32(lane_row(lane));
  const Walk walk = {query,  key,          value, grad_output, workspace, output, group % parts * u32(kWalkColumns),
                     column, thread_index, lane};
  const ChunkPlace head = chunk_place(shared, item.first_head + group / parts, 0U);
  if (item.reverse != 0U) {
    walk_span<kInReverse>(scratch, sources, targets, walk, shared, head);
  } else if (Stage::kByKeys != 0 || shared.backward != 0U) {
    walk_span<kToGradients>(scratch, sources, targets, walk, shared, head);
  } else {
    walk_span<kToOutputs>(scratch, sources, targets, walk, shared, head);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
