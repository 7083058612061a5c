#include "data/judged_rows.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tinsmith::data {
namespace {

using Integers = std::vector<std::int64_t>;

std::size_t padded(std::size_t size, Grain grain) {
  return static_cast<std::size_t>(padded_size(static_cast<std::int64_t>(size), grain));
}

// Padding has no gradient, so it may stand for any of `count` places. A GPU adds to different ones faster.
std::int64_t any_place(std::size_t index, std::size_t count) {
  return static_cast<std::int64_t>(index % std::max<std::size_t>(count, 1));
}

std::size_t prompt_size(Sample sample) {
  return static_cast<std::size_t>(std::ranges::find_if(sample.tokens, is_trained) - sample.tokens.begin());
}

// Takes the plan's rows to one row without the repeated prompts.
void share_prompts(std::span<const Sample> samples, const RowPlan& plan, Grain grain, AnswerBatch& batch) {
  constexpr std::int64_t kPadding = -1;
  batch.spread.assign(plan.places(), kPadding);
  batch.segments.assign(plan.places(), 0);
  Integers inputs;
  Integers positions;
  for (std::size_t index = 0; index < samples.size(); ++index) {
    const std::size_t shared = index % 2 == 0 ? 0 : shared_inputs(samples[index - 1], samples[index]);
    for (std::size_t position = 0; position < samples[index].length(); ++position) {
      const std::size_t place = plan.starts[index] + position;
      if (position < shared) {
        batch.spread[place] = batch.spread[plan.starts[index - 1] + position];
        continue;
      }
      batch.spread[place] = std::ssize(inputs);
      batch.gather.push_back(static_cast<std::int64_t>(place));
      inputs.push_back(batch.inputs[place]);
      positions.push_back(batch.positions[place]);
    }
  }
  batch.tokens = inputs.size();
  for (std::size_t place = 0; place < plan.places(); ++place) {
    if (batch.spread[place] == kPadding) batch.spread[place] = any_place(place, batch.tokens);
    if (place > 0) batch.segments[place] = batch.segments[place - 1] + (batch.positions[place] == 0 ? 1 : 0);
  }
  const std::size_t size = padded(batch.tokens, grain);
  while (batch.gather.size() < size) batch.gather.push_back(any_place(batch.gather.size(), plan.places()));
  inputs.resize(size);
  positions.resize(size);
  batch.rows = 1;
  batch.inputs = std::move(inputs);
  batch.positions = std::move(positions);
}

void list_targets(std::span<const Sample> samples, const RowPlan& plan, AnswerOptions options, AnswerBatch& batch) {
  const auto add = [&](std::int64_t place, std::int64_t label, std::int64_t owner) {
    batch.places.push_back(place);
    batch.labels.push_back(label);
    batch.owners.push_back(owner);
  };
  for (std::size_t index = 0; index < samples.size(); ++index) {
    for (std::size_t position = 0; position < samples[index].length(); ++position) {
      const std::int32_t next = samples[index].tokens[position + 1];
      if (!is_trained(next) && (!options.scores_prompts || index % 2 == 1)) continue;
      const std::size_t place = plan.starts[index] + position;
      add(options.shares_prompts ? batch.spread[place] : static_cast<std::int64_t>(place), token_of(next),
          static_cast<std::int64_t>(is_trained(next) ? index : samples.size()));
    }
  }
  const std::size_t size = padded(std::max<std::size_t>(batch.places.size(), 1), options.grain);
  while (batch.places.size() < size) add(any_place(batch.places.size(), batch.inputs.size()), kIgnoredTarget, kNoOwner);
}

}  // namespace

Judged judged_of(Sample row) {
  const auto good = static_cast<std::size_t>(std::ranges::find(row.tokens, kVerdictMark) - row.tokens.begin());
  if (good == row.tokens.size()) throw std::invalid_argument("tinsmith token store: a row has no verdict");
  return {{row.tokens.first(good)}, {row.tokens.subspan(good + 1)}};
}

std::size_t shared_inputs(Sample first, Sample second) {
  if (first.tokens.empty() || second.tokens.empty()) return 0;
  const Tokens inputs = first.tokens.first(first.length());
  const auto ends = std::ranges::mismatch(inputs, second.tokens.first(second.length()), {}, token_of, token_of);
  return static_cast<std::size_t>(ends.in1 - inputs.begin());
}

std::vector<std::int32_t> mismatched(Sample asking, Sample answering, std::size_t limit) {
  const Tokens prompt = asking.tokens.first(prompt_size(asking));
  const Tokens answer = answering.tokens.subspan(prompt_size(answering));
  std::vector<std::int32_t> marked(prompt.begin(), prompt.end());
  marked.insert(marked.end(), answer.begin(), answer.end());
  marked.resize(std::min(marked.size(), limit + 1));
  return marked;
}

AnswerBatch batch_answers(std::span<const Sample> samples, const RowPlan& plan, AnswerOptions options) {
  if (samples.empty()) throw std::invalid_argument("tinsmith token store: a batch needs a row");
  AnswerBatch batch;
  batch.rows = plan.rows;
  batch.inputs.resize(plan.places());
  batch.positions.resize(plan.places());
  Integers targets(plan.places());
  fill_rows(samples, plan, {batch.inputs, targets, batch.positions});
  for (const Sample& sample : samples) batch.tokens += sample.length();
  if (options.shares_prompts) share_prompts(samples, plan, options.grain, batch);
  list_targets(samples, plan, options, batch);
  return batch;
}

}  // namespace tinsmith::data
