// The gated delta rule on the matrix units, for bf16 heads of 128: what the kernels that take 16 tokens at once share.
//
// They make the scans of core/gated_delta.h, with q and k as they are stored, and their scales applied to the products.
// In a chunk, let G[t] be the product of the decays up to token t, H[t] that of those after it, and d[t, s] that of
// those after s up to t. With the state S, or its gradient D, as the chunk finds it, and B = diag(beta):
//
//   A = d (q k^T), on and below the diagonal        X = (I + N B)^-1 N, where N = d (k k^T), below the diagonal
//   r = v - G k S              e = r - X B r           out = G q S + A B e
//   r = H k D + A^T dout       du = r - X^T B r
//
// The scans by keys then give what passes through the state from one chunk to another, and gated_delta_finish.h adds
// the rest.
//
// A float goes into a product as two bf16 pieces, which hold 17 of its bits. Sums and the state are fp32.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
// This is written over the lanes above.
#include "core/gated_delta.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kChunk = int(kDeltaChunk);
TS_CONSTEXPR int kHeadWidth = int(kDeltaChunkWidth);
TS_CONSTEXPR int kTermElements = 2 * int(kDeltaTerms);  // here a record is counted in bf16

// In place of its unit query, a record has its row of X and of A. Those, e and du are each a high and a low piece.
TS_CONSTEXPR int kSolverAt = kTermElements;
TS_CONSTEXPR int kOverlapsAt = kSolverAt + 2 * kChunk;
TS_CONSTEXPR int kPreparedElements = kOverlapsAt + 2 * kChunk;

// Elements of a chunk's tokens, in group memory. Padding starts neighbouring lines in different banks.
template <int Width>
struct Lines {
  enum : int { kPitch = Width + 8 };
  uint4 words[kChunk][kPitch / 8];
};

template <int Width>
TS_FUNCTION const TS_GROUP u16* line_of(const TS_GROUP Lines<Width>& lines, int token) {
  return reinterpret_cast<const TS_GROUP u16*>(&lines.words[token][0]);
}

// The bits of two neighbours, or of a float.
template <int Width>
TS_FUNCTION u32 word_of(const TS_GROUP Lines<Width>& lines, int token, int word) {
  return reinterpret_cast<const TS_GROUP u32*>(&lines.words[token][0])[word];
}

template <int Width>
TS_FUNCTION float term_of(const TS_GROUP Lines<Width>& lines, int token, u32 term) {
  return as_float(word_of(lines, token, int(term)));
}

TS_FUNCTION float element_in(u32 word, int which) { return as_float(which == 0 ? word << 16 : word & 0xffff0000U); }

// Some tokens of one head.
struct ChunkPlace {
  u64 head;  // through all rows
  u64 row;
  u32 value_head;
  u32 key_head;
  u32 first;  // in the span
  u32 count;
};

TS_FUNCTION ChunkPlace moved_to(ChunkPlace place, TS_CONSTANT GatedDeltaShared& shared, u32 chunk) {
  place.first = chunk * kDeltaChunk;
  place.count = shared.tokens - place.first < kDeltaChunk ? shared.tokens - place.first : kDeltaChunk;
  return place;
}

TS_FUNCTION ChunkPlace chunk_place(TS_CONSTANT GatedDeltaShared& shared, u64 head, u32 chunk) {
  const u32 value_head = u32(head % shared.heads);
  const ChunkPlace place = {head, head / shared.heads, value_head, value_head / (shared.heads / shared.key_heads), 0U,
                            0U};
  return moved_to(place, shared, chunk);
}

TS_FUNCTION u32 chunk_count(TS_CONSTANT GatedDeltaShared& shared) {
  return (shared.tokens + kDeltaChunk - 1U) / kDeltaChunk;
}

// Among the tokens of all rows.
TS_FUNCTION u64 token_index(TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, u32 token) {
  return place.row * shared.length + shared.first_token + place.first + token;
}

// In a contiguous tensor like v.
TS_FUNCTION u64 value_offset(TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, u32 token) {
  return (token_index(shared, place, token) * shared.heads + place.value_head) * kDeltaChunkWidth;
}

// In words of the workspace.
TS_FUNCTION u64 chunk_vector(TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, u32 token, u32 vector) {
  return record_offset(shared, place.head, place.first) + (token * shared.record + kDeltaTerms) +
         vector * kDeltaChunkWidth;
}

// Starts to copy a line for each token. Zeros follow the last, which make a token that changes nothing.
template <int Threads, int Width>
TS_FUNCTION void fetch_lines(TS_GROUP Lines<Width>& lines, const TS_DEVICE u16* first, u64 stride, u32 count,
                             u32 thread_index) {
  const u32 copiers = u32(Threads / kChunk);  // of a line
  const u32 token = thread_index / copiers;
  const TS_DEVICE uint4* source = reinterpret_cast<const TS_DEVICE uint4*>(first + token * stride);
  TS_UNROLL
  for (u32 before = 0U; before < u32(Width / 8); before += copiers) {
    const u32 at = before + thread_index % copiers;
    if (at < u32(Width / 8)) start_copy(&lines.words[token][at], source + at, token < count);
  }
}

// From q, k or v, at some column of the head.
template <int Threads, int Width>
TS_FUNCTION void fetch_head(TS_GROUP Lines<Width>& lines, const TS_DEVICE u16* tensor,
                            TS_CONSTANT TokenStrides& strides, u32 head, TS_CONSTANT GatedDeltaShared& shared,
                            ChunkPlace place, u32 thread_index) {
  const u64 first = place.row * strides.row + (shared.first_token + place.first) * strides.token + head * strides.head;
  fetch_lines<Threads>(lines, tensor + first, strides.token, place.count, thread_index);
}

// From some word of the records on.
template <int Threads, int Width>
TS_FUNCTION void fetch_records(TS_GROUP Lines<Width>& lines, const TS_DEVICE u32* workspace, u32 word,
                               TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, u32 thread_index) {
  const TS_DEVICE u32* first = workspace + record_offset(shared, place.head, place.first) + word;
  fetch_lines<Threads>(lines, reinterpret_cast<const TS_DEVICE u16*>(first), 2U * shared.record, place.count,
                       thread_index);
}

struct PairPieces {
  Pair<kBFloat16> high;
  Pair<kBFloat16> low;
};

TS_FUNCTION PairPieces pieces_of(float first, float second) {
  const Pair<kBFloat16> high = rounded_pair<kBFloat16>(first, second);
  const PairPieces pieces = {
      high, rounded_pair<kBFloat16>(first - element_in(high.words[0], 0), second - element_in(high.words[0], 1))};
  return pieces;
}

// A lane's share of 16 x 16 floats. Its element k has these indices, and is in that row and column.
struct Square {
  Fragments columns[2];
};

TS_CONSTEXPR int kSquareElements = 8;

TS_FUNCTION TS_THREAD float& element_of(TS_THREAD Square& square, int k) {
  return square.columns[k / 4].at[k / 2 % 2][k % 2];
}

TS_FUNCTION int square_row(int k, int lane) { return 8 * (k / 2 % 2) + lane_row(lane); }
TS_FUNCTION int square_column(int k, int lane) { return 8 * (k / 4) + lane_column(lane) + k % 2; }

struct LeftPieces {
  Left<kBFloat16> high;
  Left<kBFloat16> low;
};

struct RightPieces {
  Right<kBFloat16> high;
  Right<kBFloat16> low;
};

TS_FUNCTION LeftPieces pieces_of(Square square) {
  LeftPieces left;
  TS_UNROLL
  for (int k = 0; k < kSquareElements; k += 2) {
    const PairPieces pieces = pieces_of(element_of(square, k), element_of(square, k + 1));
    set_left(left.high, k / 4, k / 2 % 2, pieces.high);
    set_left(left.low, k / 4, k / 2 % 2, pieces.low);
  }
  return left;
}

template <bool Transposed, int Width>
TS_FUNCTION Right<kBFloat16> right_at(const TS_GROUP Lines<Width>& lines, int column, int lane) {
  return load_right<kBFloat16, Transposed>(line_of(lines, 0) + column, Lines<Width>::kPitch, lane);
}

template <bool Transposed, int Width>
TS_FUNCTION Left<kBFloat16> left_at(const TS_GROUP Lines<Width>& lines, int column, int lane) {
  return load_left<kBFloat16, Transposed>(line_of(lines, 0) + column, Lines<Width>::kPitch, lane);
}

// The low piece lies `gap` elements after the high one.
template <bool Transposed, int Width>
TS_FUNCTION RightPieces pieces_at(const TS_GROUP Lines<Width>& lines, int column, int gap, int lane) {
  const RightPieces right = {right_at<Transposed>(lines, column, lane),
                             right_at<Transposed>(lines, column + gap, lane)};
  return right;
}

// Each adds to a sum. Two low pieces are too small to count.
TS_FUNCTION void add_product(TS_THREAD Square& sum, Left<kBFloat16> left, Right<kBFloat16> right) {
  multiply_add(sum.columns, left, right);
}

TS_FUNCTION void add_product(TS_THREAD Square& sum, LeftPieces left, Right<kBFloat16> right) {
  add_product(sum, left.low, right);
  add_product(sum, left.high, right);
}

TS_FUNCTION void add_product(TS_THREAD Square& sum, Left<kBFloat16> left, RightPieces right) {
  add_product(sum, left, right.low);
  add_product(sum, left, right.high);
}

TS_FUNCTION void add_product(TS_THREAD Square& sum, LeftPieces left, RightPieces right) {
  add_product(sum, left.high, right.low);
  add_product(sum, left, right.high);
}

}  // namespace TS_LANES
}  // namespace tinsmith
