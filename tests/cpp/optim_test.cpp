#include "tinsmith/optim.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "each_isa.h"

namespace tinsmith::testing {
namespace {

constexpr int kWidths[] = {4, 8, 16, 32};
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using tinsmith::to_float;
float to_float(float value) { return value; }

template <class Element>
std::vector<Element> narrowed(const std::vector<float>& values) {
  if constexpr (std::is_same_v<Element, float>) {
    return values;
  } else {
    std::vector<Element> elements(values.size());
    if constexpr (std::is_same_v<Element, BFloat16>) std::ranges::transform(values, elements.begin(), to_bfloat16);
    if constexpr (std::is_same_v<Element, Float16>) std::ranges::transform(values, elements.begin(), to_float16);
    return elements;
  }
}

template <class Element>
struct Tensor {
  Tensor(const std::vector<float>& values, int bits) : weights(narrowed<Element>(values)), state(values.size(), bits) {}

  template <class Gradient>
  StepResult step(const std::vector<Gradient>& gradients, const AdamOptions& options, unsigned thread_count = 1) {
    const Parameter parameter{std::span(weights), std::span(gradients), &state};
    return adam_step({&parameter, 1}, options, threads(thread_count));
  }

  [[nodiscard]] std::vector<double> values() const {
    std::vector<double> wide(weights.size());
    std::ranges::transform(weights, wide.begin(), [](Element weight) { return to_float(weight); });
    return wide;
  }

  bool operator==(const Tensor& other) const {
    return values() == other.values() && state.steps() == other.state.steps() &&
           std::ranges::equal(state.first(), other.state.first()) &&
           std::ranges::equal(state.second(), other.state.second());
  }

  std::vector<Element> weights;
  AdamState state;
};

// The textbook rule, in double.
struct Exact {
  explicit Exact(std::vector<double> start) : weights(std::move(start)), first(weights.size()), second(first) {}

  template <class Gradient>
  void step(const std::vector<Gradient>& gradients, const AdamOptions& options, double scale = 1) {
    ++steps;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double decay = options.weight_decay * weights[i];
      const double gradient = scale * to_float(gradients[i]) + (options.decoupled_weight_decay ? 0 : decay);
      first[i] += (1 - options.beta1) * (gradient - first[i]);
      second[i] += (1 - options.beta2) * (gradient * gradient - second[i]);
      const double root = std::sqrt(second[i] / (1 - std::pow(options.beta2, steps)));
      const double direction = first[i] / (1 - std::pow(options.beta1, steps)) / (root + options.eps);
      weights[i] -= options.lr * (direction + (options.decoupled_weight_decay ? decay : 0));
    }
  }

  std::vector<double> weights, first, second;
  int steps = 0;
};

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double distance(const std::vector<double>& one, const std::vector<double>& other) {
  double squares = 0;
  for (std::size_t i = 0; i < one.size(); ++i) squares += (one[i] - other[i]) * (one[i] - other[i]);
  return std::sqrt(squares);
}

template <class Element, class Gradient>
void expect_first_step_within(double unit, std::size_t count, int bits) {
  const AdamOptions options{.lr = 0.1, .eps = 0.1, .weight_decay = 0.1};
  Tensor<Element> tensor(normal(count, 1), bits);
  Exact exact(tensor.values());
  const auto gradients = narrowed<Gradient>(normal(count, 2));
  tensor.step(gradients, options);
  exact.step(gradients, options);
  const std::vector<double> got = tensor.values();
  for (std::size_t i = 0; i < count; ++i) {
    ASSERT_NEAR(got[i], exact.weights[i], unit * std::fabs(exact.weights[i]) + 2e-7) << i << " of " << count;
  }
}

class Adam : public EachIsa {};
TINSMITH_ON_EACH_ISA(Adam);

TEST_P(Adam, AFirstStepIsWithinOneUnitForEveryTypeAndLength) {
  for (const int bits : kWidths) {
    for (const std::size_t count : {1, 15, 17, 4095, 4096, 4097, 16385}) {
      expect_first_step_within<float, float>(0x1p-22, count, bits);
      expect_first_step_within<BFloat16, BFloat16>(0x1p-7, count, bits);
      expect_first_step_within<BFloat16, float>(0x1p-7, count, bits);
      expect_first_step_within<Float16, Float16>(0x1p-10, count, bits);
      expect_first_step_within<Float16, float>(0x1p-10, count, bits);
    }
  }
}

TEST_P(Adam, ARunStaysNearTheExactRule) {
  for (const auto& [bits, tolerance] : {std::pair{4, 0.25}, {8, 0.02}, {16, 0.01}, {32, 1e-5}}) {
    for (const bool decoupled : {true, false}) {
      const AdamOptions options{.decoupled_weight_decay = decoupled};
      Tensor<float> tensor(std::vector<float>(4100), bits);
      Exact exact(tensor.values());
      for (unsigned step = 0; step < 30; ++step) {
        std::vector<float> gradients = normal(4100, step);
        for (float& gradient : gradients) gradient += 1;
        tensor.step(gradients, options);
        exact.step(gradients, options);
      }
      EXPECT_LT(distance(tensor.values(), exact.weights) / distance(exact.weights, std::vector<double>(4100)),
                tolerance)
          << bits;
    }
  }
}

TEST_P(Adam, UpdatesBelowTheSpacingAddUp) {
  for (const int bits : kWidths) {
    const std::vector<float> ones(4096, 1);
    Tensor<BFloat16> tensor(ones, bits);
    for (int step = 0; step < 200; ++step) tensor.step(ones, {.lr = 1e-4, .weight_decay = 0});
    EXPECT_NEAR(mean(tensor.values()), 0.98, 1e-3) << bits;
  }
}

TEST_P(Adam, ANonFiniteGradientCountsAsZero) {
  for (const int bits : kWidths) {
    Tensor<BFloat16> clean(normal(5000, 1), bits);
    Tensor<BFloat16> faulty = clean;
    std::vector<float> gradients = normal(5000, 2, 0.1F);
    gradients[9] = gradients[4999] = 0;
    EXPECT_FALSE(clean.step(gradients, {}).non_finite);
    gradients[9] = kNan;
    gradients[4999] = -std::numeric_limits<float>::infinity();
    EXPECT_TRUE(faulty.step(gradients, {}).non_finite);
    EXPECT_TRUE(faulty == clean) << bits;
  }
}

TEST_P(Adam, ClipsByTheGlobalNormOrSkips) {
  const AdamOptions options{.eps = 1e-2, .max_grad_norm = 1.0};
  for (const float deviation : {1.0F, 1e30F}) {
    Tensor<float> tensor(std::vector<float>(70001), 8);
    Exact exact(tensor.values());
    std::vector<float> gradients = normal(70001, 1, deviation);
    const double norm = distance({gradients.begin(), gradients.end()}, exact.weights);
    EXPECT_NEAR(tensor.step(gradients, options).grad_norm.value_or(0) / norm, 1, 1e-6);
    exact.step(gradients, options, 1 / norm);
    EXPECT_LT(distance(tensor.values(), exact.weights), 1e-6);

    const Tensor<float> before = tensor;
    gradients.back() = kNan;
    EXPECT_TRUE(tensor.step(gradients, options).skipped);
    EXPECT_TRUE(tensor == before);
  }
}

TEST_P(Adam, ThreadsChangeNothingAndStoredStateContinues) {
  const AdamOptions options{.seed = 5, .max_grad_norm = 1.0};
  Tensor<BFloat16> one(normal(150001, 1), 4);
  one.step(normal(150001, 2), options);
  Tensor<BFloat16> restored(std::vector<float>(150001), 4);
  restored.weights = one.weights;
  std::ranges::copy(one.state.first(), restored.state.first().begin());
  std::ranges::copy(one.state.second(), restored.state.second().begin());
  restored.state.set_steps(one.state.steps());
  one.step(normal(150001, 3), options, 1);
  restored.step(normal(150001, 3), options, 3);
  EXPECT_TRUE(one == restored);
}

TEST(AdamState, TakesTheDocumentedBytes) {
  const auto bytes = [](const AdamState& state) { return state.first().size() + state.second().size(); };
  EXPECT_EQ(bytes(AdamState(4097, 4)), 33U * (128 + 12));
  EXPECT_EQ(bytes(AdamState(4097, 8)), 17U * (512 + 12));
  EXPECT_EQ(bytes(AdamState(4097, 16)), 4097U * 4);
  EXPECT_EQ(bytes(AdamState(4095, 4)), 4095U * 8);
  EXPECT_THROW(AdamState(10, 5), std::invalid_argument);
}

TEST(AdamStep, RefusesBadInputBeforeAnythingChanges) {
  Tensor<float> tensor(normal(10, 1), 8);
  const Tensor<float> before = tensor;
  EXPECT_THROW(tensor.step(normal(9, 2), {}), std::invalid_argument);
  EXPECT_THROW(tensor.step(std::vector<BFloat16>(10), {}), std::invalid_argument);
  EXPECT_THROW(tensor.step(normal(10, 2), {.lr = -1}), std::invalid_argument);
  EXPECT_THROW(tensor.step(normal(10, 2), {.beta2 = 1}), std::invalid_argument);
  const std::vector<float> gradients = normal(10, 2);
  const Parameter parameter{std::span(tensor.weights), std::span(gradients), &tensor.state};
  EXPECT_THROW(adam_step(std::vector{parameter, parameter}, {}), std::invalid_argument);
  tensor.step(std::vector<float>(), {});  // no gradient, so no step
  EXPECT_TRUE(tensor == before);
}

// Lion and SGD as their papers and torch's manual have them, in double.
struct ExactMomentum {
  explicit ExactMomentum(std::size_t count) : weights(count), moment(count) {}

  void step(const std::vector<float>& gradients, const LionOptions& options) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double direction = std::copysign(1, std::lerp(double{gradients[i]}, moment[i], options.beta1));
      weights[i] -= options.lr * (direction + options.weight_decay * weights[i]);
      moment[i] = std::lerp(double{gradients[i]}, moment[i], options.beta2);
    }
  }

  void step(const std::vector<float>& gradients, const SgdOptions& options) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double gradient = gradients[i] + options.weight_decay * weights[i];
      moment[i] = started ? options.momentum * moment[i] + (1 - options.dampening) * gradient : gradient;
      weights[i] -= options.lr * (options.nesterov ? gradient + options.momentum * moment[i] : moment[i]);
    }
    started = true;
  }

  std::vector<double> weights, moment;
  bool started = false;
};

template <class Options, class Step>
double error_of_a_run(const Options& options, Step step, int bits) {
  std::vector<float> weights(4100);
  MomentumState state(weights.size(), bits);
  ExactMomentum exact(weights.size());
  for (unsigned number = 0; number < 20; ++number) {
    std::vector<float> gradients = normal(weights.size(), number);
    for (float& gradient : gradients) gradient += 1;
    const MomentumParameter parameter{std::span(weights), std::span<const float>(gradients), &state};
    step({&parameter, 1}, options, threads(1));
    exact.step(gradients, options);
  }
  EXPECT_EQ(state.steps(), 20U);
  return distance({weights.begin(), weights.end()}, exact.weights) / distance(exact.weights, std::vector<double>(4100));
}

class Momentum : public EachIsa {};
TINSMITH_ON_EACH_ISA(Momentum);

TEST_P(Momentum, SgdStaysNearTheExactRule) {
  for (const auto& [bits, tolerance] : {std::pair{4, 0.2}, {8, 0.02}, {16, 0.01}, {32, 1e-5}}) {
    EXPECT_LT(error_of_a_run(SgdOptions{.momentum = 0.9, .weight_decay = 5, .nesterov = true}, sgd_step, bits),
              tolerance);
    EXPECT_LT(error_of_a_run(SgdOptions{.momentum = 0.8, .dampening = 0.3}, sgd_step, bits), tolerance);
  }
  EXPECT_LT(error_of_a_run(SgdOptions{.weight_decay = 5}, sgd_step, 0), 1e-5);
}

TEST_P(Momentum, LionStaysNearTheExactRule) {
  for (const auto& [bits, tolerance] : {std::pair{4, 0.2}, {8, 0.04}, {16, 0.02}, {32, 1e-5}}) {
    EXPECT_LT(error_of_a_run(LionOptions{.lr = 0.01, .weight_decay = 2}, lion_step, bits), tolerance) << bits;
  }
}

TEST(MomentumState, TakesTheDocumentedBytes) {
  const auto bytes = [](const MomentumState& state) { return state.first().size() + state.second().size(); };
  EXPECT_EQ(bytes(MomentumState(4097, 4)), 33U * (64 + 4));
  EXPECT_EQ(bytes(MomentumState(4097, 8)), 17U * (256 + 4));
  EXPECT_EQ(bytes(MomentumState(4097, 16)), 4097U * 2);
  EXPECT_EQ(bytes(MomentumState(4095, 4)), 4095U * 4);
  EXPECT_EQ(bytes(MomentumState(10, 0)), 0U);
  EXPECT_THROW(AdamState(10, 0), std::invalid_argument);
}

TEST(MomentumStep, ClipsAndRefusesBadInput) {
  std::vector<float> weights(2);
  const std::vector<float> gradients{3, 4};
  MomentumState none(2, 0);
  const std::vector<MomentumParameter> parameters{{std::span(weights), std::span(gradients), &none}};
  EXPECT_THROW(lion_step(parameters, {}), std::invalid_argument);
  EXPECT_THROW(sgd_step(parameters, {.momentum = 0.9}), std::invalid_argument);
  EXPECT_THROW(sgd_step(parameters, {.nesterov = true}), std::invalid_argument);
  EXPECT_THROW(sgd_step(parameters, {.lr = -1}), std::invalid_argument);
  EXPECT_EQ(sgd_step(parameters, {.lr = 1, .max_grad_norm = 1.0}).grad_norm, 5);
  EXPECT_NEAR(weights[0], -0.6, 1e-6);
}

TEST_P(Momentum, AdafactorFollowsItsPaper) {
  constexpr std::size_t kRows = 70;
  constexpr std::size_t kColumns = 91;
  std::vector<float> weights(kRows * kColumns);
  std::vector<float> gradients(weights.size());
  std::vector<double> expected(weights.size());
  std::vector<double> rows(kRows);
  std::vector<double> columns(kColumns);
  AdafactorState state(kRows, kColumns);
  const std::vector<AdafactorParameter> parameters{{std::span(weights), std::span<const float>(gradients), &state}};
  for (int step = 1; step <= 3; ++step) {
    const double keep = 1 - std::pow(step, -0.8);
    for (double& mean : rows) mean *= keep;
    for (double& mean : columns) mean *= keep;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      gradients[i] = static_cast<float>(step * std::sin(static_cast<double>(i * i) + step));
      rows[i / kColumns] += (1 - keep) * gradients[i] * gradients[i] / kColumns;
      columns[i % kColumns] += (1 - keep) * gradients[i] * gradients[i] / kRows;
    }
    const double mean = std::accumulate(rows.begin(), rows.end(), 0.0) / kRows;
    const auto direction = [&](std::size_t i) {
      return gradients[i] / std::sqrt(rows[i / kColumns] * columns[i % kColumns] / mean);
    };
    double square_sum = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) square_sum += direction(i) * direction(i);
    const double excess = std::max(1.0, std::sqrt(square_sum / static_cast<double>(weights.size())));
    for (std::size_t i = 0; i < weights.size(); ++i) expected[i] -= 0.5 * direction(i) / excess;
    adafactor_step(parameters, {.lr = 0.5, .beta2_decay = -0.8});
  }
  for (std::size_t i = 0; i < weights.size(); ++i) ASSERT_NEAR(weights[i], expected[i], 1e-5) << i;
  EXPECT_NEAR(state.columns().back(), columns.back(), 1e-5);
  EXPECT_THROW(adafactor_step(parameters, {.momentum = 0.9}), std::invalid_argument);
  EXPECT_THROW(adafactor_step(parameters, {.clip_threshold = 0}), std::invalid_argument);
  EXPECT_EQ(state.steps(), 3U);
}

TEST(Runtime, PicksAVectorInstructionSetWhereThereIsOne) {
#ifdef __aarch64__
  EXPECT_EQ(available_cpu_isas().front(), "neon");
#endif
  EXPECT_EQ(available_cpu_isas().back(), "generic");
}

}  // namespace
}  // namespace tinsmith::testing
