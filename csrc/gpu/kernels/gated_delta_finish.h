// Makes the gradients of q, k and beta, and the slopes of g's, from the scans by chunks (see gated_delta_chunks.h).
//
// What a chunk's tokens do to each other is left to add. For the stored q and k, below the diagonal and with their
// scales, let V = d (dout e^T) B and U = -B d (du e^T) B. Then reading the state gives V k to q and U k to k, and
// writing it gives V^T q + U^T k to k. V's diagonal is a token's effect on its own output.
//
// A group does a chunk of one key head. The rows of its squares are tokens, and each SIMD group has 32 columns.
#pragma once

#include "gpu/kernels/gated_delta_chunks.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kFinishers = int(kDeltaWalkThreads);
TS_CONSTEXPR int kFinishSimds = kFinishers / kSimdWidth;
TS_CONSTEXPR int kOwnSquares = kHeadWidth / kChunk / kFinishSimds;

enum ChunkMatrix : int { kOfOutputs, kOfUpdates, kChunkMatrices };  // V and U
enum RowSum : int { kSlopeSum, kAlongQuery, kAlongKey, kRowSums };

struct FinishScratch {
  Lines<kHeadWidth> keys;
  Lines<kHeadWidth> queries;
  Lines<2 * kHeadWidth> errors;
  Lines<kTermElements> terms;
  Lines<2 * kChunkMatrices * kChunk> matrices;  // the pieces of each
  float products[kFinishSimds][kChunkMatrices][kChunk][kChunk + 1];
  float diagonal[kChunk];
  float sums[kRowSums][kFinishSimds][kChunk];
};

struct Finisher {
  u32 thread_index;
  int simd;
  int lane;
};

TS_FUNCTION int own_column(Finisher self, int square) { return (self.simd * kOwnSquares + square) * kChunk; }

// `first` is the chunk's first token at the square's first column.
TS_FUNCTION Left<kBFloat16> read_left(const TS_DEVICE u16* first, u64 stride, u32 count, int lane) {
  Left<kBFloat16> left;
  TS_UNROLL
  for (int k = 0; k < kSquareElements; k += 2) {
    const u32 token = u32(square_row(k, lane));
    set_left(left, k / 4, k / 2 % 2,
             load_pair<kBFloat16>(first + token * stride + square_column(k, lane), token < count));
  }
  return left;
}

TS_FUNCTION Square read_square(const TS_DEVICE u32* first, u32 stride, u32 count, int lane) {
  Square square;
  TS_UNROLL
  for (int k = 0; k < kSquareElements; k += 2) {
    const u32 token = u32(square_row(k, lane));
    const Pair<kFloat32> pair = load_pair<kFloat32>(first + token * stride + square_column(k, lane), token < count);
    element_of(square, k) = as_float(pair.words[0]);
    element_of(square, k + 1) = as_float(pair.words[1]);
  }
  return square;
}

TS_FUNCTION float own_element(const TS_GROUP Lines<kHeadWidth>& lines, Finisher self, int square, int k) {
  const int column = own_column(self, square) + square_column(k, self.lane);
  return element_in(word_of(lines, square_row(k, self.lane), column / 2), k % 2);
}

template <bool Transposed>
TS_FUNCTION LeftPieces matrix_pieces(const TS_GROUP FinishScratch& scratch, int matrix, int lane) {
  const LeftPieces left = {left_at<Transposed>(scratch.matrices, 2 * matrix * kChunk, lane),
                           left_at<Transposed>(scratch.matrices, (2 * matrix + 1) * kChunk, lane)};
  return left;
}

// `parts` are the lane's, of its two rows. A barrier must come before `row_sum`.
TS_FUNCTION void share_sums(TS_GROUP FinishScratch& scratch, int which, const TS_THREAD float* parts, Finisher self) {
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    float sum = parts[row] + as_float(exchange(as_bits(parts[row]), 1));
    sum += as_float(exchange(as_bits(sum), kRowPartner));
    if (lane_column(self.lane) == 0) scratch.sums[which][self.simd][8 * row + lane_row(self.lane)] = sum;
  }
}

TS_FUNCTION float row_sum(const TS_GROUP FinishScratch& scratch, int which, int token) {
  float sum = 0.0F;
  TS_UNROLL
  for (int simd = 0; simd < kFinishSimds; ++simd) sum += scratch.sums[which][simd][token];
  return sum;
}

// From the SIMD groups' parts of the products. A thread does two neighbours of each matrix.
TS_FUNCTION void make_matrices(TS_GROUP FinishScratch& scratch, TS_DEVICE u32* grad_beta,
                               TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, u32 thread_index) {
  const int token = int(thread_index) / (kChunk / 2);
  const int pair = int(thread_index) % (kChunk / 2);
  const float factors[kChunkMatrices] = {
      shared.scale * term_of(scratch.terms, token, kQueryScale),
      -term_of(scratch.terms, token, kBeta) * term_of(scratch.terms, token, kKeyScale)};
  float decays[2] = {1.0F, 1.0F};
  TS_UNROLL
  for (int k = 0; k < 2 * kChunk; ++k) {
    const int between = k / 2;
    decays[k % 2] *= between > 2 * pair + k % 2 && between <= token ? term_of(scratch.terms, between, kDecay) : 1.0F;
  }
  TS_UNROLL
  for (int matrix = 0; matrix < kChunkMatrices; ++matrix) {
    float elements[2];
    TS_UNROLL
    for (int k = 0; k < 2; ++k) {
      const int earlier = 2 * pair + k;
      float product = 0.0F;
      TS_UNROLL
      for (int simd = 0; simd < kFinishSimds; ++simd) product += scratch.products[simd][matrix][token][earlier];
      const float writing = term_of(scratch.terms, earlier, kBeta) * term_of(scratch.terms, earlier, kKeyScale);
      const float element = factors[matrix] * product * writing;
      elements[k] = earlier < token ? decays[k] * element : 0.0F;
      if (earlier == token && matrix == kOfOutputs) scratch.diagonal[token] = element;
      if (earlier == token && matrix == kOfUpdates && u32(token) < place.count) {
        grad_beta[token_index(shared, place, u32(token)) * shared.heads + place.value_head] = as_bits(product);
      }
    }
    const PairPieces pieces = pieces_of(elements[0], elements[1]);
    TS_GROUP u32* line = reinterpret_cast<TS_GROUP u32*>(&scratch.matrices.words[token][0]) + matrix * kChunk;
    line[pair] = pieces.high.words[0];
    line[kChunk / 2 + pair] = pieces.low.words[0];
  }
}

struct HeadGradients {
  Square query[kOwnSquares];
  Square key[kOwnSquares];
};

TS_FUNCTION void add_value_head(TS_THREAD HeadGradients& grads, const TS_DEVICE u16* grad_output,
                                TS_DEVICE u32* workspace, TS_DEVICE u32* grad_beta,
                                TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, TS_GROUP FinishScratch& scratch,
                                Finisher self) {
  const int lane = self.lane;
  fetch_records<kFinishers>(scratch.terms, workspace, 0U, shared, place, self.thread_index);
  fetch_records<kFinishers>(scratch.errors, workspace, vector_offset(kDeltaChunkWidth, kValueThenResult), shared, place,
                            self.thread_index);
  Left<kBFloat16> grad_outputs[kOwnSquares];
  LeftPieces grad_updates[kOwnSquares];
  Square scanned[kOwnSquares][3];  // the vectors from kGradQueryRead on
  TS_UNROLL
  for (int square = 0; square < kOwnSquares; ++square) {
    const int column = own_column(self, square);
    const TS_DEVICE u16* updates =
        reinterpret_cast<const TS_DEVICE u16*>(workspace + chunk_vector(shared, place, 0U, kGradUpdate)) + column;
    grad_outputs[square] = read_left(grad_output + value_offset(shared, place, 0U) + column,
                                     shared.heads * kDeltaChunkWidth, place.count, lane);
    grad_updates[square].high = read_left(updates, 2U * shared.record, place.count, lane);
    grad_updates[square].low = read_left(updates + kHeadWidth, 2U * shared.record, place.count, lane);
    TS_UNROLL
    for (u32 vector = 0U; vector < 3U; ++vector) {
      scanned[square][vector] =
          read_square(workspace + chunk_vector(shared, place, 0U, kGradQueryRead + vector) + column, shared.record,
                      place.count, lane);
    }
  }
  await_copies();
  group_barrier();

  Square products[kChunkMatrices] = {};
  TS_UNROLL
  for (int square = 0; square < kOwnSquares; ++square) {
    const RightPieces errors = pieces_at<true>(scratch.errors, own_column(self, square), kHeadWidth, lane);
    add_product(products[kOfOutputs], grad_outputs[square], errors);
    add_product(products[kOfUpdates], grad_updates[square], errors);
  }
  TS_UNROLL
  for (int k = 0; k < kChunkMatrices * kSquareElements; ++k) {
    const int element = k % kSquareElements;
    scratch.products[self.simd][k / kSquareElements][square_row(element, lane)][square_column(element, lane)] =
        element_of(products[k / kSquareElements], element);
  }
  group_barrier();
  make_matrices(scratch, grad_beta, shared, place, self.thread_index);
  group_barrier();

  float slopes[2] = {};
  TS_UNROLL
  for (int square = 0; square < kOwnSquares; ++square) {
    const Right<kBFloat16> keys = right_at<false>(scratch.keys, own_column(self, square), lane);
    Square query_read = scanned[square][0];
    Square key_read = scanned[square][1];
    Square key_written = scanned[square][2];
    add_product(query_read, matrix_pieces<false>(scratch, kOfOutputs, lane), keys);
    add_product(key_read, matrix_pieces<false>(scratch, kOfUpdates, lane), keys);
    add_product(key_written, matrix_pieces<true>(scratch, kOfUpdates, lane), keys);
    add_product(key_written, matrix_pieces<true>(scratch, kOfOutputs, lane),
                right_at<false>(scratch.queries, own_column(self, square), lane));
    TS_UNROLL
    for (int k = 0; k < kSquareElements; ++k) {
      const float query = own_element(scratch.queries, self, square, k);
      const float key = own_element(scratch.keys, self, square, k);
      const float overlap = scratch.diagonal[square_row(k, lane)];
      slopes[k / 2 % 2] = fused(query, element_of(query_read, k),
                                fused(key, element_of(key_read, k) - element_of(key_written, k), slopes[k / 2 % 2]));
      element_of(grads.query[square], k) += fused(key, overlap, element_of(query_read, k));
      element_of(grads.key[square], k) += fused(query, overlap, element_of(key_read, k) + element_of(key_written, k));
    }
  }
  share_sums(scratch, kSlopeSum, slopes, self);
  group_barrier();
  if (self.thread_index < place.count) {
    workspace[record_offset(shared, place.head, place.first + self.thread_index) + kGradSlope] =
        as_bits(row_sum(scratch, kSlopeSum, int(self.thread_index)));
  }
}

// A normalised vector does not grow when it is stretched, so its gradient loses the part along itself.
TS_FUNCTION void write_gradient(TS_DEVICE u16* gradient, TS_THREAD Square* grads,
                                const TS_GROUP Lines<kHeadWidth>& vectors, int which, u32 scale_term,
                                TS_CONSTANT GatedDeltaShared& shared, ChunkPlace place, TS_GROUP FinishScratch& scratch,
                                Finisher self) {
  float along[2] = {};
  TS_UNROLL
  for (int k = 0; k < kOwnSquares * kSquareElements; ++k) {
    const int square = k / kSquareElements;
    const int element = k % kSquareElements;
    along[k / 2 % 2] =
        fused(own_element(vectors, self, square, element), element_of(grads[square], element), along[k / 2 % 2]);
  }
  share_sums(scratch, which, along, self);
  group_barrier();
  TS_UNROLL
  for (int k = 0; k < kOwnSquares * kSquareElements; k += 2) {
    const int square = k / kSquareElements;
    const int element = k % kSquareElements;
    const int token = square_row(element, self.lane);
    const float scale = term_of(scratch.terms, token, scale_term);
    const float lost = shared.normalizes != 0U ? -row_sum(scratch, which, token) * scale * scale : 0.0F;
    const Pair<kBFloat16> pair = rounded_pair<kBFloat16>(
        fused(lost, own_element(vectors, self, square, element), element_of(grads[square], element)),
        fused(lost, own_element(vectors, self, square, element + 1), element_of(grads[square], element + 1)));
    const u64 head = token_index(shared, place, u32(token)) * shared.key_heads + place.key_head;
    const int column = own_column(self, square) + square_column(element, self.lane);
    if (u32(token) < place.count) store_pair(gradient + head * kDeltaChunkWidth + column, pair);
  }
}

// The slice's rows are key heads.
TS_FUNCTION void gated_delta_finish(const TS_DEVICE u16* query, const TS_DEVICE u16* key,
                                    const TS_DEVICE u16* grad_output, TS_DEVICE u32* workspace,
                                    TS_DEVICE u16* grad_query, TS_DEVICE u16* grad_key, TS_DEVICE u32* grad_beta,
                                    TS_CONSTANT GatedDeltaShared& shared, TS_CONSTANT RowSlice& slice,
                                    TS_GROUP FinishScratch& scratch, u32 group, u32 thread_index) {
  const u32 chunks = chunk_count(shared);
  const u32 served = shared.heads / shared.key_heads;
  const Finisher self = {thread_index, int(thread_index) / kSimdWidth, int(thread_index) % kSimdWidth};
  ChunkPlace place = chunk_place(shared, (slice.first + group / chunks) * served, group % chunks);
  fetch_head<kFinishers>(scratch.keys, key, shared.key, place.key_head, shared, place, thread_index);
  fetch_head<kFinishers>(scratch.queries, query, shared.query, place.key_head, shared, place, thread_index);
  HeadGradients grads = {};
  TS_ROLLED
  for (u32 head = 0U; head < served; ++head, ++place.head, ++place.value_head) {
    add_value_head(grads, grad_output, workspace, grad_beta, shared, place, scratch, self);
  }
  write_gradient(grad_query, grads.query, scratch.queries, kAlongQuery, kQueryScale, shared, place, scratch, self);
  write_gradient(grad_key, grads.key, scratch.keys, kAlongKey, kKeyScale, shared, place, scratch, self);
}

}  // namespace TS_LANES
}  // namespace tinsmith
