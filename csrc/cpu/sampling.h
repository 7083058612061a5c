// One sample from one row of logits, in time linear in the vocabulary: nothing is sorted.
#pragma once

#include <cstdint>
#include <span>

#include "tinsmith/sampling.h"

namespace tinsmith::cpu {

// The options are valid, and the row has fewer than 2^32 tokens.
std::int64_t sample(std::span<const float> logits, std::uint64_t counter, const SamplingOptions& options);

}  // namespace tinsmith::cpu
