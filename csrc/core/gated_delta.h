// The gated delta rule. Each head has a state S of [key width, value width], and at each token
//
//   e = v - a S^T k        S = a S + k (beta e)^T        out = S^T q
//
// where the decay a is exp(g), or 0 where a sample starts. A scan walks the tokens with a part of S in registers. S's
// columns do not depend on each other, so they are shared out, and nothing is summed between the parts.
//
// The backward pass stores no state for each token. With D as the gradient of S and du as that of beta e, it makes four
// scans, each with as much arithmetic as the forward one:
//
//   by values, forward    finds e again
//   by values, reverse    du = D^T k + (q.k) dout        D = a (D + q dout^T - k (beta du)^T)
//   by keys, forward      a S dout and -a S (beta du): what reading the old S gives to the gradients of q and k
//   by keys, reverse      D (beta e): what writing gives to the gradient of k
//
// Once e and du are known, the rows of S and D do not depend on each other either, so the last two share those out.
// The gradient of g needs S and D together, which no scan has. But it changes from token to token by dot products of
// the results above, so it is a running sum from <D, S> at the end. A token's effect on its own output would cancel in
// that sum, and is left out of all the scans: the gradient of a head that forgets fast then keeps its precision.
//
// Tokens go a span at a time, with the state kept at the spans' boundaries. That bounds the workspace, the length of a
// dispatch, and the error of the running sum.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kDeltaSpan = 512;  // tokens, at most
TS_CONSTEXPR u32 kDeltaWidest = 256;

// Of the scans that go through a GPU's matrix units (gpu/kernels/gated_delta_chunks.h).
TS_CONSTEXPR u32 kDeltaChunk = 16;  // tokens
TS_CONSTEXPR u32 kDeltaChunkWidth = 128;
TS_CONSTEXPR u32 kDeltaWalkThreads = 128;

// The workspace is fp32 [rows, heads, span, record]. A record has these terms, and then these vectors, each padded with
// zeros to one width. The forward pass has only the first three vectors.
enum DeltaTerm : u32 {
  kDecay,
  kBeta,
  kOverlap,
  kQueryScale,
  kKeyScale,
  kGradSlope,
  kDecayBefore,  // in a chunk: the product of the decays up to this token, and of those after it
  kDecayAfter,
  kDeltaTerms,
};
enum DeltaVector : u32 {
  kUnitQuery,
  kUnitKey,
  kValueThenResult,  // v, which the scan replaces by the output, or in the backward pass by e
  kGradOutput,
  kGradUpdate,  // du
  kGradQueryRead,
  kGradKeyRead,
  kGradKeyWritten,
  kDeltaVectors,
};

// What one launch does. A scan's stage runs both directions, where there are two.
enum DeltaStage : u32 { kGatherTokens, kScanValues, kScanKeys, kScatterTokens, kSumDecays };

struct TokenStrides {
  u64 row;
  u64 token;
  u64 head;
};

// Where a scan finds or leaves a state, in elements of its slot.
struct StatePlace {
  u64 offset;
  u64 present;  // an absent one reads as zeros
};

struct GatedDeltaShared {
  TokenStrides query;  // all other tensors are contiguous
  TokenStrides key;
  TokenStrides value;
  StatePlace sources[2];  // for the forward scan, and for the reverse one
  StatePlace targets[2];
  u32 rows;
  u32 length;
  u32 heads;
  u32 key_heads;
  u32 key_width;
  u32 value_width;
  u32 width;  // of a record's vectors
  u32 record;
  u32 span;
  u32 first_token;  // of this span
  u32 tokens;
  u32 stage;
  u32 backward;
  u32 has_segments;
  u32 normalizes;
  float eps;
  float scale;
  u32 padding;
};

// One GPU dispatch's part of a scan.
struct DeltaScanItem {
  u64 first_head;
  u64 reverse;
};

}  // namespace tinsmith

#ifdef TS_LANES
namespace tinsmith {
namespace TS_LANES {

// `head` counts through all rows.
TS_FUNCTION u64 record_offset(TS_CONSTANT GatedDeltaShared& shared, u64 head, u32 token) {
  return (head * shared.span + token) * shared.record;
}

TS_FUNCTION u32 vector_offset(u32 width, u32 vector) { return u32(kDeltaTerms) + vector * width; }

TS_FUNCTION F32 unit_scale(F32 squares, TS_CONSTANT GatedDeltaShared& shared) {
  return shared.normalizes != 0U ? quotient(splat(1.0F), square_root(squares + shared.eps)) : splat(1.0F);
}

// The part of the state that a scan owns is crossed by the vectors x, y and z. Going forward, it reads the state with x
// and y, and writes z. In reverse it reads with z, and writes x and y. Each own column, or row, has up to two inputs
// and two results of its own.
template <bool ByKeys, bool Reverse>
struct DeltaScan {
  enum : u32 {
    kByKeys = ByKeys,
    kReverse = Reverse,
    kFirstCrossing = ByKeys ? kValueThenResult : kUnitQuery,  // they are neighbours in a record
    kCrossing = ByKeys ? 3 : 2,
    kX = ByKeys ? kGradUpdate : kUnitKey,
    kY = ByKeys ? kGradOutput : kUnitQuery,
    kZ = ByKeys ? kValueThenResult : kUnitKey,
    kInputs = ByKeys && Reverse ? 2 : 1,
    kInput = ByKeys    ? kUnitKey
             : Reverse ? kGradOutput
                       : kValueThenResult,
    kSecondInput = kUnitQuery,
    kResults = ByKeys && !Reverse ? 2 : 1,
    kResult = ByKeys ? (Reverse ? kGradKeyWritten : kGradKeyRead) : (Reverse ? kGradUpdate : kValueThenResult),
    kSecondResult = kGradQueryRead,
  };
};

struct DeltaPair {
  F32 first;
  F32 second;
};

struct DeltaTerms {
  F32 decay;
  F32 beta;
  F32 overlap;  // q.k
};

struct DeltaStep {
  DeltaPair factors;  // of the vectors that are added to the decayed state
  DeltaPair results;
};

// `read` holds the products of the vectors with the state as the token finds it, before its decay.
template <class Scan>
TS_FUNCTION DeltaStep delta_step(DeltaPair read, DeltaPair inputs, DeltaTerms terms, bool backward) {
  DeltaStep step = {};
  const F32 undoing = -terms.decay * terms.beta;
  if (Scan::kByKeys == 0U && Scan::kReverse == 0U) {
    const F32 error = fused(-terms.decay, read.first, inputs.first);
    step.factors.first = terms.beta * error;
    step.results.first = backward ? error : fused(terms.overlap, step.factors.first, terms.decay * read.second);
  } else if (Scan::kByKeys == 0U) {
    step.results.first = fused(terms.overlap, inputs.first, read.first);
    step.factors.first = undoing * step.results.first;
    step.factors.second = terms.decay * inputs.first;
  } else if (Scan::kReverse == 0U) {
    step.factors.first = terms.beta * inputs.first;
    step.results.first = undoing * read.first;
    step.results.second = terms.decay * read.second;
  } else {
    step.factors.first = undoing * inputs.first;
    step.factors.second = terms.decay * inputs.second;
    step.results.first = terms.beta * read.first;
  }
  return step;
}

// From the gradient of the next token's g to this one's. Where the decay is zero it is known exactly, so no rounding
// crosses from one sample to another.
TS_FUNCTION float earlier_decay_gradient(float later, float slope, float decay) {
  return decay == 0.0F ? 0.0F : later + slope;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

inline constexpr u32 kDeltaCpuColumns = 32;  // that a CPU's scan owns

// One stage of one span. Metal wants every slot bound, so the handle of a tensor that is absent is the workspace's.
struct GatedDeltaCall {
  int type = kFloat32;  // of q, k, v, the output and their gradients. All else is fp32, but for the int32 segments.
  bool in_chunks = false;
  void* query = nullptr;
  void* key = nullptr;
  void* value = nullptr;
  void* g = nullptr;
  void* beta = nullptr;
  void* segments = nullptr;
  void* grad_output = nullptr;
  void* workspace = nullptr;
  void* output = nullptr;  // or the gradient of v
  void* grad_query = nullptr;
  void* grad_key = nullptr;
  void* grad_g = nullptr;
  void* grad_beta = nullptr;
  void* sources[2] = {};
  void* targets[2] = {};
  GatedDeltaShared shared{};

  [[nodiscard]] u64 directions() const { return shared.backward != 0 ? 2 : 1; }

  // An item is a token's key head with its value heads; some of a state's columns, on a CPU; or a head's whole span.
  [[nodiscard]] Work work() const {
    const char* const op = shared.backward != 0 ? "gated_delta_backward" : "gated_delta";
    const u64 heads = u64{shared.rows} * shared.heads;
    if (shared.stage == kSumDecays) return {op, heads, u64{shared.key_width} * shared.value_width};
    if (shared.stage == kScanValues || shared.stage == kScanKeys) {
      return {op, directions() * heads * (shared.width / kDeltaCpuColumns),
              u64{shared.tokens} * shared.width * kDeltaCpuColumns};
    }
    return {op, u64{shared.rows} * shared.tokens * shared.key_heads,
            u64{shared.record} * (shared.heads / shared.key_heads)};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
