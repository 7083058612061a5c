#include "tinsmith/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "api/spans.h"
#include "cpu/sampling.h"

namespace tinsmith {
namespace {

std::span<const float> widened(std::span<const float> row, std::vector<float>& /*scratch*/) { return row; }

template <class Narrow>
std::span<const float> widened(std::span<const Narrow> row, std::vector<float>& scratch) {
  scratch.resize(row.size());
  std::ranges::transform(row, scratch.begin(), [](Narrow logit) { return to_float(logit); });
  return scratch;
}

}  // namespace

void sample(Input logits, std::span<const std::uint64_t> counters, std::span<std::int64_t> tokens,
            const SamplingOptions& options, const ParallelFor& parallel_for) {
  require(std::isfinite(options.temperature) && options.temperature >= 0, "sample",
          "the temperature must be finite and not negative");
  require(options.top_p > 0 && options.top_p <= 1, "sample", "top_p must be above 0 and at most 1");
  require(tokens.size() == counters.size(), "sample", "there must be a token for each counter");
  const std::size_t count = operand_of(logits).count;
  if (count == 0 && counters.empty()) return;
  const std::size_t width = counters.empty() ? 0 : count / counters.size();
  require(width > 0 && width * counters.size() == count, "sample", "the logits must have a row for each counter");
  require(width <= std::numeric_limits<std::uint32_t>::max(), "sample", "a row must have fewer than 2^32 tokens");

  parallel_for(counters.size(), [&](std::size_t begin, std::size_t end) {
    std::vector<float> scratch;
    for (std::size_t row = begin; row < end; ++row) {
      const auto row_of = [&](auto all) { return widened(all.subspan(row * width, width), scratch); };
      tokens[row] = cpu::sample(std::visit(row_of, logits), counters[row], options);
    }
  });
}

std::int64_t sample(Input logits, std::uint64_t counter, const SamplingOptions& options) {
  std::int64_t token = kNoToken;
  sample(logits, {&counter, 1}, {&token, 1}, options, threads(1));
  return token;
}

}  // namespace tinsmith
