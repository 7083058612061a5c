#include "core/adam_call.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

namespace tinsmith {
namespace {

// The root of the least normal float: with it, a zero or underflowed second moment still gives a finite step.
constexpr double kLeastEpsilon = 0x1p-63;
constexpr double kNoRatioLimit = 0x1p60;

// The finaliser of SplitMix64.
u64 mix(u64 value) {
  value += 0x9e3779b97f4a7c15U;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
  value = (value ^ value >> 27) * 0x94d049bb133111ebU;
  return value ^ value >> 31;
}

// By Cauchy-Schwarz over the past gradients. There is no bound once beta1^2 reaches beta2.
double ratio_limit(double beta1, double beta2) {
  if (beta1 * beta1 >= beta2) return kNoRatioLimit;
  return (1 - beta1) / std::sqrt((1 - beta2) * (1 - beta1 * beta1 / beta2));
}

void require(bool holds, const char* rule, double value) {
  if (!holds) throw std::invalid_argument(std::string("tinsmith: ") + rule + ", got " + std::to_string(value));
}

}  // namespace

StateBytes state_bytes(u64 count, int bits) {
  const auto width = static_cast<u64>(bits);
  if (bits > 8) return {count * width / 8, count * width / 8};
  const u64 blocks = divide_up(count, block_elements(bits));
  return {blocks * block_elements(bits) * width / 4, blocks * kHeaderWords * sizeof(u32)};
}

void check_options(const AdamOptions& options) {
  require(std::isfinite(options.lr) && options.lr >= 0, "lr must be finite and at least 0", options.lr);
  require(options.beta1 >= 0 && options.beta1 < 1, "beta1 must be in [0, 1)", options.beta1);
  require(options.beta2 >= 0 && options.beta2 < 1, "beta2 must be in [0, 1)", options.beta2);
  require(std::isfinite(options.eps) && options.eps >= 0, "eps must be finite and at least 0", options.eps);
  require(std::isfinite(options.weight_decay) && options.weight_decay >= 0,
          "weight_decay must be finite and at least 0", options.weight_decay);
  if (options.max_grad_norm) {
    require(*options.max_grad_norm > 0, "max_grad_norm must be above 0", *options.max_grad_norm);
  }
}

AdamShared adam_shared(const AdamCall& call, const AdamTensor& tensor) {
  const AdamOptions& options = call.options;
  const bool decoupled = options.decoupled_weight_decay;
  return {
      .beta1 = static_cast<float>(options.beta1),
      .beta2 = static_cast<float>(options.beta2),
      .first_gain = static_cast<float>(1 - options.beta1),
      .second_gain = static_cast<float>(std::sqrt(1 - options.beta2)),
      .epsilon = static_cast<float>(std::max(options.eps, kLeastEpsilon)),
      .keep = static_cast<float>(decoupled ? 1 - options.lr * options.weight_decay : 1),
      .coupled_decay = static_cast<float>(decoupled ? 0 : options.weight_decay),
      .gradient_scale = static_cast<float>(call.gradient_scale),
      .ratio_limit = static_cast<float>(ratio_limit(options.beta1, options.beta2)),
      .padding = 0,
      .weights = tensor.weights.layout,
      .gradients = tensor.gradients.layout,
      .state = {},
  };
}

AdamItem adam_item(const AdamCall& call, const AdamTensor& tensor) {
  const AdamOptions& options = call.options;
  const auto step = static_cast<double>(tensor.step);
  return {
      .start = 0,
      .count = tensor.weights.count,
      .noise_key =
          static_cast<u32>(mix(mix(mix(options.seed) ^ tensor.step) ^ tensor.index) + tensor.offset * kNoiseStride),
      .rate = static_cast<float>(options.lr / (1 - std::pow(options.beta1, step))),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, step))),
      .wide = (tensor.weights.wide() ? kWideWeights : 0) | (tensor.gradients.wide() ? kWideGradients : 0),
  };
}

}  // namespace tinsmith
