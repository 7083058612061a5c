#include "core/update.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "core/factors.h"
#include "core/quantize.h"
#include "core/state_format.h"

namespace tinsmith {
namespace {

// The root of the least normal float: with it, a zero or underflowed second moment still gives a finite step.
constexpr double kLeastEpsilon = 0x1p-63;
constexpr double kNoRatioLimit = 0x1p60;
constexpr float kLargestGradient = 0x1p60F;  // so that its square is finite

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

void require(bool holds, const std::string& rule, double value) {
  if (!holds) throw std::invalid_argument("tinsmith: " + rule + ", got " + std::to_string(value));
}

void require_share(double value, const char* name) {
  require(value >= 0 && value < 1, std::string(name) + " must be in [0, 1)", value);
}

void require_amount(double value, const char* name) {
  require(std::isfinite(value) && value >= 0, std::string(name) + " must be finite and at least 0", value);
}

template <class Options>
void check_common(const Options& options) {
  require_amount(options.lr, "lr");
  require_amount(options.weight_decay, "weight_decay");
  if (options.max_grad_norm) {
    require(*options.max_grad_norm > 0, "max_grad_norm must be above 0", *options.max_grad_norm);
  }
}

template <class Options>
UpdateShared decay_of(const Options& options, bool decoupled) {
  UpdateShared shared{};
  shared.keep = static_cast<float>(decoupled ? 1 - options.lr * options.weight_decay : 1);
  shared.coupled_decay = static_cast<float>(decoupled ? 0 : options.weight_decay);
  return shared;
}

UpdateShared shared_of(const AdamOptions& options) {
  UpdateShared shared = decay_of(options, options.decoupled_weight_decay);
  shared.beta1 = static_cast<float>(options.beta1);
  shared.first_gain = static_cast<float>(1 - options.beta1);
  shared.beta2 = static_cast<float>(options.beta2);
  shared.second_gain = static_cast<float>(std::sqrt(1 - options.beta2));
  shared.epsilon = static_cast<float>(std::max(options.eps, kLeastEpsilon));
  shared.ratio_limit = static_cast<float>(ratio_limit(options.beta1, options.beta2));
  return shared;
}

UpdateShared shared_of(const MomentumOptions& options) {
  UpdateShared shared = decay_of(options, options.only_sign || options.factored);
  shared.beta1 = static_cast<float>(options.decay);
  shared.first_gain = static_cast<float>(options.gain);
  shared.carry = static_cast<float>(options.carry);
  shared.blend = static_cast<float>(options.blend);
  shared.flags = (options.only_sign ? kSignedDirection : 0) | (options.factored ? kFactored : 0);
  return shared;
}

struct Rates {
  double rate;
  double correction;
};

Rates rates_of(const AdamOptions& options, u64 step) {
  const auto power = static_cast<double>(step);
  return {options.lr / (1 - std::pow(options.beta1, power)), 1 / std::sqrt(1 - std::pow(options.beta2, power))};
}

Rates rates_of(const MomentumOptions& options, u64 step) { return {options.lr, step == 1 ? 1 : 1 - options.dampening}; }

}  // namespace

StateBytes state_bytes(u64 count, int bits, int moments) {
  const auto width = static_cast<u64>(bits);
  if (bits != 4 && bits != 8) return {count * width / 8, moments == 2 ? count * width / 8 : 0};
  const u64 size = bits == 4 ? +StateFormat<4, 2>::kBlock : +StateFormat<8, 2>::kBlock;
  const u64 header_words = moments == 2 ? +StateFormat<8, 2>::kHeaderWords : +StateFormat<8, 1>::kHeaderWords;
  const u64 blocks = divide_up(count, size);
  return {blocks * size * width * static_cast<u64>(moments) / 8, blocks * header_words * sizeof(u32)};
}

void check_options(const AdamOptions& options) {
  check_common(options);
  require_share(options.beta1, "beta1");
  require_share(options.beta2, "beta2");
  require_amount(options.eps, "eps");
}

MomentumOptions checked(const LionOptions& options) {
  check_common(options);
  require_share(options.beta1, "beta1");
  require_share(options.beta2, "beta2");
  return {.lr = options.lr,
          .decay = options.beta2,
          .gain = 1 - options.beta2,
          .carry = options.beta1,
          .blend = 1 - options.beta1,
          .weight_decay = options.weight_decay,
          .only_sign = true,
          .seed = options.seed};
}

MomentumOptions checked(const SgdOptions& options) {
  const double momentum = options.momentum;
  check_common(options);
  require_share(momentum, "momentum");
  require_share(options.dampening, "dampening");
  require(!options.nesterov || momentum > 0, "nesterov needs a momentum above 0", momentum);
  require(!options.nesterov || options.dampening == 0, "nesterov needs a dampening of 0", options.dampening);
  return {.lr = options.lr,
          .decay = momentum,
          .gain = 1,
          .carry = options.nesterov ? momentum * momentum : momentum,
          .blend = options.nesterov ? 1 + momentum : 1,
          .dampening = momentum > 0 ? options.dampening : 0,
          .weight_decay = options.weight_decay,
          .seed = options.seed};
}

MomentumOptions checked(const AdafactorOptions& options) {
  check_common(options);
  require_share(options.momentum, "momentum");
  require_share(options.beta2, "beta2");
  require(options.beta2_decay >= -1 && options.beta2_decay <= 0, "beta2_decay must be in [-1, 0]", options.beta2_decay);
  require_amount(options.eps, "eps");
  require(options.clip_threshold > 0, "clip_threshold must be above 0", options.clip_threshold);
  return {.lr = options.lr,
          .decay = options.momentum,
          .gain = 1 - options.momentum,
          .carry = options.momentum,
          .blend = 1 - options.momentum,
          .weight_decay = options.weight_decay,
          .seed = options.seed,
          .factored = true};
}

UpdateShared update_shared(const UpdateCall& call, const UpdateTensor& tensor) {
  UpdateShared shared = std::visit([](const auto& options) { return shared_of(options); }, call.options);
  shared.gradient_scale = static_cast<float>(call.gradient_scale);
  // The factors were found for gradients that had their bound before they were scaled.
  shared.largest_gradient =
      (shared.flags & kFactored) != 0 ? kLargestFactoredGradient * std::abs(shared.gradient_scale) : kLargestGradient;
  shared.weights = tensor.weights.layout;
  shared.gradients = tensor.gradients.layout;
  return shared;
}

UpdateDispatch update_dispatch(const UpdateCall& call, const UpdateTensor& tensor, u64 start) {
  const Rates rates = std::visit([&](const auto& options) { return rates_of(options, tensor.step); }, call.options);
  const u64 seed = std::visit([](const auto& options) { return options.seed; }, call.options);
  UpdateDispatch dispatch{};
  dispatch.item = {
      .start = start,
      .count = tensor.weights.count,
      .noise_key = static_cast<u32>(mix(mix(mix(seed) ^ tensor.step) ^ tensor.index) + tensor.offset * kNoiseStride),
      .rate = static_cast<float>(rates.rate),
      .correction = static_cast<float>(rates.correction),
      .wide = (tensor.weights.wide() ? kWideWeights : 0) | (tensor.gradients.wide() ? kWideGradients : 0),
  };
  dispatch.codes = {static_cast<u32>(tensor.offset / kGroupWeights),
                    static_cast<u32>(divide_up(tensor.int8_count, kWeightBlock))};
  if (const u64 columns = tensor.columns; columns != 0) {
    const u64 first = tensor.offset + start;
    dispatch.factors = {static_cast<u32>(tensor.factors_at),
                        static_cast<u32>(tensor.factors_at + padded_floats(columns) + first / columns),
                        static_cast<u32>(columns), static_cast<u32>(first % columns)};
    if (columns % kRowRun == 0 && first % kRowRun == 0) dispatch.item.wide |= kWideFactors;
  }
  return dispatch;
}

}  // namespace tinsmith
