// Rows of preference data, and their batches. Such a row is a good sample, a mark, and a bad one; either may be empty.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "data/pack_rows.h"
#include "data/sample.h"

namespace tinsmith::data {

struct Judged {
  Sample good;
  Sample bad;

  // Of a row that has one.
  [[nodiscard]] Sample only() const { return good.tokens.empty() ? bad : good; }
};

// Throws std::invalid_argument if the row has no mark.
Judged judged_of(Sample row);

// How many inputs the two begin with alike.
std::size_t shared_inputs(Sample first, Sample second);

// The prompt of one sample and the answer of another, with at most `limit` inputs.
std::vector<std::int32_t> mismatched(Sample asking, Sample answering, std::size_t limit);

inline constexpr std::int64_t kNoOwner = -1;

struct AnswerOptions {
  bool shares_prompts = false;  // samples 2n and 2n + 1 are a pair, whose common start is laid out once
  bool scores_prompts = false;  // the prompt of each pair's first sample has targets too
  Grain grain = kCoarseGrain;
};

struct AnswerBatch {
  std::size_t rows = 0;
  std::size_t tokens = 0;  // inputs that are not padding
  std::vector<std::int64_t> inputs;
  std::vector<std::int64_t> positions;
  // For each target, up to a padded size: its input, its token, and its sample. A prompt's is the count of samples.
  std::vector<std::int64_t> places;
  std::vector<std::int64_t> labels;
  std::vector<std::int64_t> owners;
  // With shared prompts the inputs are one row, and attention sees the plan's rows, in which each sample is whole.
  std::vector<std::int64_t> spread;    // for each place of the plan, its input
  std::vector<std::int64_t> segments;  // and its sample
  std::vector<std::int64_t> gather;    // for each input, its first place in the plan
};

AnswerBatch batch_answers(std::span<const Sample> samples, const RowPlan& plan, AnswerOptions options);

}  // namespace tinsmith::data
