#include "cpu/sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

namespace tinsmith::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::uint64_t kGoldenStride = 0x9e3779b97f4a7c15U;

struct Candidate {
  float logit;
  std::uint32_t index;
};

// A strict order, so that what is kept does not depend on the standard library's way to select.
constexpr auto kLikelier = [](const Candidate& left, const Candidate& right) {
  return left.logit > right.logit || (left.logit == right.logit && left.index < right.index);
};

// A token's log-probability, less that of the likeliest.
class Scores {
 public:
  Scores(float greatest, double temperature)
      : greatest_(greatest), scale_(std::min(1 / temperature, std::numeric_limits<double>::max())) {}

  [[nodiscard]] double of(float logit) const { return logit == greatest_ ? 0 : (logit - greatest_) * scale_; }
  [[nodiscard]] float weight(float logit) const { return std::exp(static_cast<float>(std::max(of(logit), kNever))); }

 private:
  static constexpr double kNever = -80;  // keeps weights normal floats, which are quick
  double greatest_;
  double scale_;
};

// Gumbel's trick: add noise -log(-log u) to each score, and the greatest sum is a sample from their softmax.
class GumbelMax {
 public:
  // The likeliest comes first, so that nearly every other token is ruled out without a logarithm.
  GumbelMax(std::uint64_t seed, std::uint64_t counter, std::uint32_t likeliest)
      : key_(scramble(scramble(seed + kGoldenStride) + counter * kGoldenStride)) {
    add(likeliest, 0);
  }

  void add(std::uint32_t index, double score) {
    const std::uint64_t bits = scramble(key_ + index * kGoldenStride) >> 11 | 1U;
    // With v = 1 - u, the noise is at most -log v, which v's leading zeros bound in turn.
    if (score + (std::countl_zero(bits) - 10) * std::numbers::ln2 <= greatest_) return;
    const double sum = score - std::log(-std::log1p(static_cast<double>(bits) * -0x1p-53));
    if (sum <= greatest_) return;
    greatest_ = sum;
    index_ = index;
  }

  [[nodiscard]] std::uint32_t index() const { return index_; }

 private:
  // MurmurHash3's finaliser.
  static std::uint64_t scramble(std::uint64_t value) {
    value = (value ^ value >> 33) * 0xff51afd7ed558ccdU;
    value = (value ^ value >> 33) * 0xc4ceb9fe1a85ec53U;
    return value ^ value >> 33;
  }

  std::uint64_t key_;
  double greatest_ = -std::numeric_limits<double>::infinity();
  std::uint32_t index_ = 0;
};

// NaN loses every comparison. Several maxima run side by side, because one would wait for itself.
float greatest_of(std::span<const float> logits) {
  std::array<float, 16> greatest{};
  greatest.fill(-kInfinity);
  for (; logits.size() >= greatest.size(); logits = logits.subspan(greatest.size())) {
    for (std::size_t lane = 0; lane < greatest.size(); ++lane) greatest[lane] = std::max(greatest[lane], logits[lane]);
  }
  for (const float logit : logits) greatest[0] = std::max(greatest[0], logit);
  return *std::ranges::max_element(greatest);
}

// Gathers twice as many as are wanted, keeps the better half, and from then on admits only what beats those.
std::vector<Candidate> top_k(std::span<const float> logits, std::size_t count) {
  std::vector<Candidate> tokens;
  float threshold = -kInfinity;
  const auto trim = [&] {
    if (tokens.size() <= count) return;
    std::ranges::nth_element(tokens, tokens.begin() + static_cast<std::ptrdiff_t>(count) - 1, kLikelier);
    tokens.resize(count);
    threshold = tokens.back().logit;
  };
  for (std::uint32_t index = 0; index < logits.size(); ++index) {
    if (logits[index] > threshold) {
      tokens.push_back({logits[index], index});
      if (tokens.size() == 2 * count) trim();
    }
  }
  trim();
  return tokens;
}

double mass_of(std::span<const Candidate> tokens, const Scores& scores) {
  double mass = 0;
  for (const Candidate& token : tokens) mass += scores.weight(token.logit);
  return mass;
}

// Keeps the fewest of the likeliest tokens that weigh `wanted`, by halving the range in which the last of them lies.
void keep_mass(std::vector<Candidate>& tokens, double wanted, const Scores& scores) {
  auto first = tokens.begin();
  auto last = tokens.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, kLikelier);
    const double mass = mass_of({first, middle}, scores);
    if (mass >= wanted) {
      last = middle;
    } else {
      wanted -= mass;
      first = middle;
    }
  }
  tokens.erase(last, tokens.end());
}

std::vector<Candidate> top_p(std::span<const float> logits, double share, const Scores& scores) {
  double total = 0;
  for (const float logit : logits) total += logit > -kInfinity ? scores.weight(logit) : 0;
  // The tokens below this threshold cannot together weigh what is cut, so none of them is kept. Most tokens are.
  const double threshold = std::min(std::log((1 - share) * total / static_cast<double>(logits.size())), 0.0);
  std::vector<Candidate> tokens;
  for (std::uint32_t index = 0; index < logits.size(); ++index) {
    if (scores.of(logits[index]) >= threshold) tokens.push_back({logits[index], index});
  }
  keep_mass(tokens, share * total, scores);
  return tokens;
}

}  // namespace

std::int64_t sample(std::span<const float> logits, std::uint64_t counter, const SamplingOptions& options) {
  const float greatest = greatest_of(logits);
  if (greatest == -kInfinity) return kNoToken;
  const auto likeliest = static_cast<std::uint32_t>(std::ranges::find(logits, greatest) - logits.begin());
  if (options.temperature == 0) return likeliest;

  const Scores scores(greatest, options.temperature);
  GumbelMax argmax(options.seed, counter, likeliest);
  std::vector<Candidate> kept;
  if (options.top_k != 0 && options.top_k < logits.size()) {
    kept = top_k(logits, options.top_k);
    if (options.top_p < 1) keep_mass(kept, options.top_p * mass_of(kept, scores), scores);
  } else if (options.top_p < 1) {
    kept = top_p(logits, options.top_p, scores);
  } else {
    for (std::uint32_t index = 0; index < logits.size(); ++index) {
      if (logits[index] > -kInfinity) argmax.add(index, scores.of(logits[index]));
    }
  }
  for (const Candidate& token : kept) argmax.add(token.index, scores.of(token.logit));
  return argmax.index();
}

}  // namespace tinsmith::cpu
