// Attention, and the numbers by which it marks what is hidden.
//
// Scores are kept in powers of two. For each query the forward pass leaves two statistics: its peak score, and the
// logarithm of the sum of 2^(score - peak). They stay apart because a huge bias would swallow the second.
//
// A sink is one more score in each softmax of its head, with no value. Once it is in the statistics, the gradients of
// q, k and v need not know of it. A query that sees no key gives zeros with any sink, and stays marked as such.
#pragma once

#include "core/types.h"

namespace tinsmith {

// Fast math has no infinities, so finite values stand in. Each of the first three weighs nothing against the one before
// it, also once the bias is in powers of two.
TS_CONSTEXPR float kLeastBias = -2e38F;
TS_CONSTEXPR float kLeastPeak = -3.2e38F;
TS_CONSTEXPR float kHiddenScore = -3.4e38F;
TS_CONSTEXPR float kNoKeys = 1e30F;  // the second statistic of a query that sees no key

TS_CONSTEXPR int kNoBias = -1;  // beside the element types
TS_CONSTEXPR int kBooleanBias = 3;

// What the backward pass finds for each query: its two statistics, the mean of its weights' gradients, and its share of
// its sink's gradient.
TS_CONSTEXPR int kTermsPerQuery = 4;
TS_CONSTEXPR int kSinkTerm = 3;

TS_CONSTEXPR int kSimdRows = 16;       // how many queries or keys a team of SIMD groups owns
TS_CONSTEXPR int kMergeThreads = 256;  // one for each pair of the widest head's channels

// In elements. A row is one token of one head, and is contiguous.
struct HeadStrides {
  u64 batch;
  u64 head;
  u64 row;
};

struct AttentionShared {
  HeadStrides query;
  HeadStrides key;
  HeadStrides value;
  HeadStrides output;
  HeadStrides grad_output;
  HeadStrides grad_query;
  HeadStrides grad_key;
  HeadStrides grad_value;
  HeadStrides bias;
  u64 bias_column;

  int batch;
  int key_heads;
  int group_heads;  // the query heads of one key head
  int queries;
  int keys;
  int width;
  int value_width;

  int diagonal;  // query i sees the keys in (i + diagonal - window, i + diagonal]
  int window;
  int bias_type;
  int has_key_mask;
  int has_segments;
  int has_sinks;

  float scale;
  float score_factor;  // turns a product into a score or, under a cap, into the argument of tanh
  float cap_factor;    // turns that tanh into a score; zero for no cap

  // The grid, from the outermost: bundles of key heads, tiles of owned rows (the costliest first), the key heads of a
  // bundle, splits, parts of the width. Decoding splits the keys; the pass that owns keys, the query heads of each.
  int bundle;
  int tiles;
  int splits;
  int parts;
  int split_size;  // in keys, or in heads
  int first_key;   // of the first split
};

struct AttentionItem {
  u32 first_group;
  // A group does its work only if it can see so many streamed rows. ops/attention/plan.h says why.
  int least_seen;
  int most_seen;
  u32 padding;
};

}  // namespace tinsmith

#ifdef TS_HOST
namespace tinsmith {

// Tensors are Operand::handle values. An absent mask is any tensor.
struct AttentionOperands {
  AttentionShared shared{};  // but for the grid
  int type = kFloat32;
  void* query = nullptr;
  void* key = nullptr;
  void* value = nullptr;
  void* bias = nullptr;
  void* key_mask = nullptr;
  void* segments = nullptr;
  void* output = nullptr;
  void* statistics = nullptr;
  void* sinks = nullptr;  // a float for each head
};

struct AttentionGradients {
  void* grad_output = nullptr;
  void* terms = nullptr;  // a CPU writes only kSinkTerm, and only if there are sinks
  void* grad_query = nullptr;
  void* grad_key = nullptr;
  void* grad_value = nullptr;
};

}  // namespace tinsmith
#endif  // TS_HOST
