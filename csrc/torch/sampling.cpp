#include "tinsmith/sampling.h"

#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/stop_strings.h"
#include "torch/target.h"

namespace tinsmith::binding {
namespace {

Input elements_of(const Operand& operand) {
  if (operand.type == kBFloat16) return std::span(static_cast<const BFloat16*>(operand.handle), operand.count);
  if (operand.type == kFloat16) return std::span(static_cast<const Float16*>(operand.handle), operand.count);
  return std::span(static_cast<const float*>(operand.handle), operand.count);
}

std::vector<std::int64_t> sample_rows(const Tensor& logits, const std::vector<std::int64_t>& counters,
                                      double temperature, std::int64_t top_k, double top_p, std::int64_t seed) {
  const Target target("sample", logits, false);
  target.require(logits.is_cpu() && logits.dim() == 2 && logits.is_contiguous(), "the logits",
                 "must be a contiguous matrix on the CPU");
  target.require(logits.size(0) == std::ssize(counters), "the logits", "must have a row for each counter");
  target.require(top_k >= 0, "top_k", "must not be negative");
  const SamplingOptions options{.temperature = temperature,
                                .top_k = static_cast<std::size_t>(top_k),
                                .top_p = top_p,
                                .seed = static_cast<std::uint64_t>(seed)};
  const std::vector<std::uint64_t> unsigned_counters(counters.begin(), counters.end());
  std::vector<std::int64_t> tokens(counters.size());
  sample(elements_of(target.operand(logits, "the logits")), unsigned_counters, tokens, options, torch_threads);
  return tokens;
}

// Returns how many characters may be shown, and whether a stop string follows them.
std::tuple<std::int64_t, bool> release_text(const std::string& text, const std::vector<std::string>& stops) {
  const cpu::Release release = cpu::release_text(text, stops);
  return {static_cast<std::int64_t>(release.characters), release.stopped};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("sample(Tensor logits, int[] counters, float temperature, int top_k, float top_p, int seed) -> int[]");
  library.def("release_text(str text, str[] stops) -> (int, bool)");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("sample", TORCH_BOX(&sample_rows));
  library.impl("release_text", TORCH_BOX(&release_text));
}

}  // namespace tinsmith::binding
