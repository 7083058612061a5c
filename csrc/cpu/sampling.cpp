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

struct Word {
  float logit;
  std::uint32_t index;
};

// A strict order, so that what is kept does not depend on the standard library's way to select.
constexpr auto kLikelier = [](const Word& left, const Word& right) {
  return left.logit > right.logit || (left.logit == right.logit && left.index < right.index);
};

// A word's log-probability, less that of the likeliest.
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

// Gumbel's trick: add noise -log(-log u) to each score, and the greatest sum is a draw from their softmax.
class Race {
 public:
  // The favourite runs first, so that nearly every other word is seen to lose without a logarithm.
  Race(std::uint64_t seed, std::uint64_t counter, std::uint32_t favourite)
      : key_(scramble(scramble(seed + kGoldenStride) + counter * kGoldenStride)) {
    enter(favourite, 0);
  }

  void enter(std::uint32_t index, double score) {
    const std::uint64_t bits = scramble(key_ + index * kGoldenStride) >> 11 | 1U;
    // With v = 1 - u, the noise is at most -log v, which v's leading zeros bound in turn.
    if (score + (std::countl_zero(bits) - 10) * std::numbers::ln2 <= record_) return;
    const double sum = score - std::log(-std::log1p(static_cast<double>(bits) * -0x1p-53));
    if (sum <= record_) return;
    record_ = sum;
    winner_ = index;
  }

  [[nodiscard]] std::uint32_t winner() const { return winner_; }

 private:
  // MurmurHash3's finaliser.
  static std::uint64_t scramble(std::uint64_t value) {
    value = (value ^ value >> 33) * 0xff51afd7ed558ccdU;
    value = (value ^ value >> 33) * 0xc4ceb9fe1a85ec53U;
    return value ^ value >> 33;
  }

  std::uint64_t key_;
  double record_ = -std::numeric_limits<double>::infinity();
  std::uint32_t winner_ = 0;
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
std::vector<Word> top_k(std::span<const float> logits, std::size_t count) {
  std::vector<Word> words;
  float bar = -kInfinity;
  const auto trim = [&] {
    if (words.size() <= count) return;
    std::ranges::nth_element(words, words.begin() + static_cast<std::ptrdiff_t>(count) - 1, kLikelier);
    words.resize(count);
    bar = words.back().logit;
  };
  for (std::uint32_t index = 0; index < logits.size(); ++index) {
    if (logits[index] > bar) {
      words.push_back({logits[index], index});
      if (words.size() == 2 * count) trim();
    }
  }
  trim();
  return words;
}

double mass_of(std::span<const Word> words, const Scores& scores) {
  double mass = 0;
  for (const Word& word : words) mass += scores.weight(word.logit);
  return mass;
}

// Keeps the fewest of the likeliest words that weigh `wanted`, by halving the range in which the last of them lies.
void keep_mass(std::vector<Word>& words, double wanted, const Scores& scores) {
  auto first = words.begin();
  auto last = words.end();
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
  words.erase(last, words.end());
}

std::vector<Word> top_p(std::span<const float> logits, double share, const Scores& scores) {
  double total = 0;
  for (const float logit : logits) total += logit > -kInfinity ? scores.weight(logit) : 0;
  // The words below this bar cannot together weigh what is cut, so none of them is kept. Most words are.
  const double bar = std::min(std::log((1 - share) * total / static_cast<double>(logits.size())), 0.0);
  std::vector<Word> words;
  for (std::uint32_t index = 0; index < logits.size(); ++index) {
    if (scores.of(logits[index]) >= bar) words.push_back({logits[index], index});
  }
  keep_mass(words, share * total, scores);
  return words;
}

}  // namespace

std::int64_t sample(std::span<const float> logits, std::uint64_t counter, const SamplingOptions& options) {
  const float greatest = greatest_of(logits);
  if (greatest == -kInfinity) return kNoToken;
  const auto favourite = static_cast<std::uint32_t>(std::ranges::find(logits, greatest) - logits.begin());
  if (options.temperature == 0) return favourite;

  const Scores scores(greatest, options.temperature);
  Race race(options.seed, counter, favourite);
  std::vector<Word> kept;
  if (options.top_k != 0 && options.top_k < logits.size()) {
    kept = top_k(logits, options.top_k);
    if (options.top_p < 1) keep_mass(kept, options.top_p * mass_of(kept, scores), scores);
  } else if (options.top_p < 1) {
    kept = top_p(logits, options.top_p, scores);
  } else {
    for (std::uint32_t index = 0; index < logits.size(); ++index) {
      if (logits[index] > -kInfinity) race.enter(index, scores.of(logits[index]));
    }
  }
  for (const Word& word : kept) race.enter(word.index, scores.of(word.logit));
  return race.winner();
}

}  // namespace tinsmith::cpu
