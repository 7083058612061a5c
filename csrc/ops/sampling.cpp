// The checks of a call of the sampler, which runs on the CPU only.
#include "tinsmith/sampling.h"

#include <cstdint>
#include <span>
#include <vector>

#include "dispatch/registry.h"

namespace tinsmith::ops {
namespace {

Input elements_of(const Operand& operand) {
  if (operand.type == kBFloat16) return std::span(static_cast<const BFloat16*>(operand.handle), operand.count);
  if (operand.type == kFloat16) return std::span(static_cast<const Float16*>(operand.handle), operand.count);
  return std::span(static_cast<const float*>(operand.handle), operand.count);
}

std::vector<std::int64_t> sample_rows(const Target& target, const Tensor& logits,
                                      const std::vector<std::int64_t>& counters, double temperature, std::int64_t top_k,
                                      double top_p, std::int64_t seed) {
  target.require(target.gpu() == nullptr && logits.dim() == 2 && logits.contiguous, "the logits",
                 "must be a contiguous matrix on the CPU");
  target.require(logits.size(0) == std::ssize(counters), "the logits", "must have a row for each counter");
  target.require(top_k >= 0, "top_k", "must not be negative");
  const SamplingOptions options{.temperature = temperature,
                                .top_k = static_cast<std::size_t>(top_k),
                                .top_p = top_p,
                                .seed = static_cast<std::uint64_t>(seed)};
  const std::vector<std::uint64_t> unsigned_counters(counters.begin(), counters.end());
  std::vector<std::int64_t> tokens(counters.size());
  sample(elements_of(target.operand(logits, "the logits")), unsigned_counters, tokens, options, target.threads());
  return tokens;
}

}  // namespace

void register_sampling(Registry& registry) {
  registry.add_op<sample_rows>(
      "sample(Tensor logits, int[] counters, float temperature, int top_k, float top_p, int seed) -> int[]");
}

}  // namespace tinsmith::ops
