// Sampling the next token from a language model's logits, on plain spans.
//
// A sample is a function of the row's logits, the options and a counter; there is no generator with state. So it does
// not depend on the other rows or on the threads. The noise belongs to the token and not to its rank, so logits that
// differ by rounding, as those of two devices do, almost always give the same token.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tinsmith/ops.h"
#include "tinsmith/runtime.h"

namespace tinsmith {

// They apply in this order. Among equal logits, the first token counts as the likelier.
struct SamplingOptions {
  double temperature = 1;  // divides the logits; 0 takes the likeliest token
  std::size_t top_k = 0;   // keeps this many of the likeliest tokens; 0 keeps all
  double top_p = 1;        // keeps the fewest of the likeliest that hold this share of what is left, above 0
  std::uint64_t seed = 0;
};

// A token whose logit is NaN or minus infinity is never sampled. This is the result for a row that has no other.
inline constexpr std::int64_t kNoToken = -1;

// One row. Give each sample a counter of its own, such as the token's position. Tokens at plus infinity share all the
// probability. Throws std::invalid_argument on a bad option or an empty row.
std::int64_t sample(Input logits, std::uint64_t counter, const SamplingOptions& options = {});

// `logits` has a row for each counter, and `tokens` a place for each.
void sample(Input logits, std::span<const std::uint64_t> counters, std::span<std::int64_t> tokens,
            const SamplingOptions& options = {}, const ParallelFor& parallel_for = threads());

}  // namespace tinsmith
