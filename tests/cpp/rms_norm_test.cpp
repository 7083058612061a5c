#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>
#include <vector>

#include "tinsmith/ops.h"
#include "typed_values.h"

namespace tinsmith::testing {
namespace {

using std::size_t;

class RmsNorm : public EachIsa {};
TINSMITH_ON_EACH_ISA(RmsNorm);

constexpr RmsNormOptions kOptions = {.eps = 0.25, .offset = 1};

template <class Element, class Weight>
void check(size_t rows, size_t width) {
  const auto x = normal_in<Element>(rows * width, 1, 2);
  const auto grad_output = normal_in<Element>(x.size(), 2);
  const auto weight = normal_in<Weight>(width, 3);
  std::vector<Element> y(x.size()), for_x(x.size()), frozen = grad_output;
  std::vector<float> for_weight(width, NAN);
  rms_norm(x, weight, y, kOptions, threads(3));
  rms_norm_backward(grad_output, x, weight, for_x, for_weight, kOptions, threads(3));
  rms_norm_backward(frozen, x, weight, frozen, {}, kOptions);

  const std::vector<double> xs = doubles(x), gradients = doubles(grad_output), weights = doubles(weight);
  std::vector<double> ys(x.size()), x_slopes(x.size()), weight_slopes(width);
  const auto root = [&](double squares) { return std::sqrt(squares / static_cast<double>(width) + kOptions.eps); };
  for (size_t first = 0; first < x.size(); first += width) {
    double squares = 0, pulled = 0;
    for (size_t i = first; i < first + width; ++i) {
      squares += xs[i] * xs[i];
      pulled += gradients[i] * (weights[i - first] + kOptions.offset) * xs[i];
    }
    for (size_t i = first; i < first + width; ++i) {
      const double gain = weights[i - first] + kOptions.offset;
      ys[i] = xs[i] / root(squares) * gain;
      weight_slopes[i - first] += gradients[i] * xs[i] / root(squares);
      // The row's sum of gradient x output, with this one element moved.
      const auto moved = [&](double value) {
        return (pulled + gradients[i] * gain * (value - xs[i])) / root(squares + value * value - xs[i] * xs[i]);
      };
      x_slopes[i] = slope_of(moved, xs[i]);
    }
  }
  expect_rounded_once(y, ys);
  expect_rounded_once(for_x, x_slopes);
  expect_rounded_once(frozen, x_slopes);
  expect_rounded_once(for_weight, weight_slopes);
}

TEST_P(RmsNorm, MatchesDoubles) {
  in_each_type([]<class Element>(Element) {
    for (const size_t width : {1, 15, 64, 65, 83}) check<Element, Element>(3, width);
    check<Element, float>(131, 257);
    check<Element, Element>(0, 8);
  });
}

TEST(RmsNormArguments, MustAgree) {
  std::vector<float> x(12), weight(4), odd(5);
  std::vector<BFloat16> narrow(4);
  EXPECT_THROW(rms_norm(x, odd, x), std::invalid_argument);
  EXPECT_THROW(rms_norm(x, narrow, x), std::invalid_argument);
  EXPECT_THROW(rms_norm(x, weight, odd), std::invalid_argument);
  EXPECT_THROW(rms_norm(x, weight, x, {.eps = -1}), std::invalid_argument);
  EXPECT_THROW(rms_norm_backward(x, x, weight, x, odd), std::invalid_argument);
}

}  // namespace
}  // namespace tinsmith::testing
