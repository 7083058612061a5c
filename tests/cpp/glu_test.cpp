#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <stdexcept>
#include <vector>

#include "tinsmith/ops.h"
#include "typed_values.h"

namespace tinsmith::testing {
namespace {

using std::size_t;

class Glu : public EachIsa {};
TINSMITH_ON_EACH_ISA(Glu);

double activated(double x, Activation activation) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

template <class Element>
void check(size_t count, Activation activation) {
  const auto gate = normal_in<Element>(count, 1, 3);
  const auto up = normal_in<Element>(count, 2);
  const auto grad_output = normal_in<Element>(count, 3);
  std::vector<Element> y(count), for_gate(count), for_up(count);
  glu(gate, up, y, activation, threads(3));
  glu_backward(grad_output, gate, up, for_gate, for_up, activation, threads(3));

  const std::vector<double> gates = doubles(gate);
  std::vector<double> products = doubles(up), gate_slopes = doubles(grad_output), up_slopes = doubles(grad_output);
  for (size_t i = 0; i < count; ++i) {
    gate_slopes[i] *= products[i] * slope_of([&](double x) { return activated(x, activation); }, gates[i]);
    up_slopes[i] *= activated(gates[i], activation);
    products[i] *= activated(gates[i], activation);
  }
  expect_rounded_once(y, products);
  expect_rounded_once(for_gate, gate_slopes);
  expect_rounded_once(for_up, up_slopes);
}

TEST_P(Glu, MatchesDoubles) {
  in_each_type([]<class Element>(Element) {
    for (const size_t count : {0, 1, 15, 16, 17, 33001}) check<Element>(count, Activation::kSilu);
    check<Element>(301, Activation::kGeluTanh);
  });
}

TEST_P(Glu, SaturatesAndKeepsNan) {
  std::vector<float> gate = {3e38F, -3e38F, NAN};
  glu(gate, std::vector<float>(3, 1), gate, Activation::kGeluTanh);
  EXPECT_EQ(gate[0], 3e38F);
  EXPECT_EQ(gate[1], 0);
  EXPECT_TRUE(std::isnan(gate[2]));
}

TEST(GluArguments, MustAgree) {
  std::vector<float> three(3), four(4);
  std::vector<BFloat16> narrow(3);
  EXPECT_THROW(glu(three, four, three), std::invalid_argument);
  EXPECT_THROW(glu(three, three, narrow), std::invalid_argument);
  EXPECT_THROW(glu_backward(three, three, three, three, four), std::invalid_argument);
}

}  // namespace
}  // namespace tinsmith::testing
