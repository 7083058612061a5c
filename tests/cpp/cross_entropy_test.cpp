#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "tinsmith/ops.h"
#include "typed_values.h"

namespace tinsmith::testing {
namespace {

using std::size_t;

class CrossEntropy : public EachIsa {};
TINSMITH_ON_EACH_ISA(CrossEntropy);

constexpr size_t kWidth = 3;

struct Exact {
  double loss = 0;
  std::vector<double> losses, hidden, weight, bias;
};

Exact exact_of(const std::vector<double>& hidden, const std::vector<double>& weight,
               const std::vector<std::int64_t>& targets, const LossOptions& options) {
  const size_t vocab_size = weight.size() / kWidth;
  const auto counted = static_cast<double>(targets.size() - std::ranges::count(targets, options.ignore_index));
  const auto logit = [&](double product) {
    return options.softcap ? *options.softcap * std::tanh(product * options.logit_scale / *options.softcap)
                           : product * options.logit_scale;
  };
  Exact exact{0, std::vector<double>(targets.size()), std::vector<double>(hidden.size()),
              std::vector<double>(weight.size()), std::vector<double>(vocab_size)};
  for (size_t token = 0; token < targets.size(); ++token) {
    if (targets[token] == options.ignore_index) continue;
    const auto target = static_cast<size_t>(targets[token]);
    const double factor = options.token_factors.empty() ? 1 / counted : options.token_factors[token];
    std::vector<double> products(options.bias.begin(), options.bias.end());
    products.resize(vocab_size);
    double sum = 0;
    for (size_t column = 0; column < vocab_size; ++column) {
      for (size_t k = 0; k < kWidth; ++k) products[column] += hidden[token * kWidth + k] * weight[column * kWidth + k];
      sum += std::exp(logit(products[column]));
    }
    exact.losses[token] = std::log(sum) - logit(products[target]);
    exact.loss += factor * exact.losses[token];
    for (size_t column = 0; column < vocab_size; ++column) {
      const double slope = factor * (std::exp(logit(products[column])) / sum - (column == target ? 1 : 0)) *
                           slope_of(logit, products[column]);
      exact.bias[column] += slope;
      for (size_t k = 0; k < kWidth; ++k) {
        exact.hidden[token * kWidth + k] += slope * weight[column * kWidth + k];
        exact.weight[column * kWidth + k] += slope * hidden[token * kWidth + k];
      }
    }
  }
  return exact;
}

template <class Element>
void check(size_t tokens, size_t vocab_size, const LossOptions& options) {
  const auto hidden = normal_in<Element>(tokens * kWidth, 1);
  const auto weight = normal_in<Element>(vocab_size * kWidth, 2);
  std::vector<std::int64_t> targets(tokens);
  for (size_t token = 0; token < tokens; ++token) {
    targets[token] =
        token % 5 == 2 ? options.ignore_index : static_cast<std::int64_t>((vocab_size - 1 + token * 37) % vocab_size);
  }
  std::vector<float> losses(tokens, NAN), for_hidden(hidden.size(), NAN), for_weight(weight.size(), NAN),
      for_bias(vocab_size, NAN);
  const double loss =
      linear_cross_entropy(hidden, weight, targets, {losses, for_hidden, for_weight, for_bias}, options, threads(2));
  const Exact exact = exact_of(doubles(hidden), doubles(weight), targets, options);
  EXPECT_NEAR(loss, exact.loss, 1e-6 * static_cast<double>(tokens + 8));
  expect_rounded_once(losses, exact.losses);
  expect_rounded_once(for_hidden, exact.hidden);
  expect_rounded_once(for_weight, exact.weight);
  expect_rounded_once(for_bias, exact.bias);
  EXPECT_EQ(linear_cross_entropy(hidden, weight, targets, {}, options), loss);
}

TEST_P(CrossEntropy, MatchesDoubles) {
  in_each_type([]<class Element>(Element) {
    for (const size_t vocab_size : {1, 17, 128, 531}) check<Element>(7, vocab_size, {});
    const std::vector<float> bias = normal(33, 3), factors = normal(260, 4);
    check<Element>(260, 33,
                   {.bias = bias, .token_factors = factors, .ignore_index = 4, .logit_scale = 0.5, .softcap = 2});
  });
}

TEST_P(CrossEntropy, TakesTheCallersProduct) {
  size_t multiplications = 0;
  const auto add_product = [&](const Product& p) {
    for (size_t index = 0; index < p.rows * p.columns * p.depth; ++index, ++multiplications) {
      const size_t row = index % p.rows, column = index / p.rows % p.columns, k = index / p.rows / p.columns;
      p.result[row * p.result_stride + column] +=
          p.left[p.left_transposed ? k * p.left_stride + row : row * p.left_stride + k] *
          p.right[p.right_transposed ? column * p.right_stride + k : k * p.right_stride + column];
    }
  };
  check<float>(5, 531, {.add_product = add_product});
  EXPECT_EQ(multiplications, kWidth * 5 * 531 * (3 + 1));  // with gradients, then without
}

TEST(CrossEntropyArguments, NoTargetMeansNoLoss) {
  const std::vector<float> hidden(6, 1), weight(12, 1);
  std::vector<float> gradient(12, NAN);
  EXPECT_EQ(linear_cross_entropy(hidden, weight, std::vector<std::int64_t>(2, -100), {.weight_gradient = gradient}), 0);
  EXPECT_EQ(gradient, std::vector<float>(12));
  EXPECT_EQ(linear_cross_entropy(std::span<const float>(), weight, {}), 0);
}

TEST(CrossEntropyArguments, MustAgree) {
  const std::vector<float> hidden(6, 1), weight(12, 1);
  const std::vector<std::int64_t> targets = {0, 3}, stray = {0, 4}, many(4);
  std::vector<float> gradient(12, 7);
  EXPECT_THROW(linear_cross_entropy(hidden, weight, stray, {.weight_gradient = gradient}), std::invalid_argument);
  EXPECT_THROW(linear_cross_entropy(hidden, weight, many), std::invalid_argument);
  EXPECT_THROW(linear_cross_entropy(hidden, weight, targets, {.hidden_gradient = gradient}), std::invalid_argument);
  EXPECT_THROW(linear_cross_entropy(hidden, weight, targets, {}, {.bias = hidden}), std::invalid_argument);
  EXPECT_THROW(linear_cross_entropy(hidden, weight, targets, {}, {.softcap = 0}), std::invalid_argument);
  EXPECT_EQ(gradient, std::vector<float>(12, 7));
}

}  // namespace
}  // namespace tinsmith::testing
