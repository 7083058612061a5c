#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "tinsmith/quantize.h"
#include "typed_values.h"

namespace tinsmith::testing {
namespace {

using std::size_t;

class Quantize : public EachIsa {};
TINSMITH_ON_EACH_ISA(Quantize);

constexpr Scheme kSchemes[] = {Scheme::kInt8, Scheme::kNf4};

std::vector<double> dequantized(std::span<const std::byte> quantized) {
  const QuantizedShape shape = quantized_shape(quantized);
  std::vector<float> values(shape.rows * shape.columns);
  dequantize(quantized, values, 0, threads(3));
  return doubles(values);
}

template <class Element>
void check_round_trip(const QuantizedShape& shape) {
  const auto weight = normal_in<Element>(shape.rows * shape.columns, 1);
  const std::vector<std::byte> quantized = quantize(weight, shape, threads(3));
  EXPECT_EQ(quantized, quantize(weight, shape, threads(1)));
  const std::vector<double> exact = doubles(weight), got = dequantized(quantized);
  const double half_widest_gap = shape.scheme == Scheme::kInt8 ? 0.5 / 127 : 0.152;
  for (size_t start = 0; start < exact.size(); start += 64) {
    const size_t end = std::min(start + 64, exact.size());
    double peak = 0;
    for (size_t i = start; i < end; ++i) peak = std::max(peak, std::abs(exact[i]));
    for (size_t i = start; i < end; ++i) ASSERT_NEAR(got[i], exact[i], 1.15 * half_widest_gap * peak) << i;
  }
  const size_t skipped = shape.rows / 2;
  std::vector<Element> last_rows(exact.size() - skipped * shape.columns);
  dequantize(quantized, last_rows, skipped);
  expect_rounded_once(last_rows, {got.end() - std::ssize(last_rows), got.end()});
}

TEST_P(Quantize, StaysWithinHalfAGapOfEachWeight) {
  in_each_type([]<class Element>(Element) {
    for (const Scheme scheme : kSchemes) {
      for (const size_t columns : {1, 63, 64, 577}) check_round_trip<Element>({scheme, 33, columns});
    }
  });
}

// The hashes are of what Python's portable path makes of the same weight.
TEST_P(Quantize, GivesTheSameBytesOnEveryProcessor) {
  std::vector<float> weight(size_t{41} * 107);
  for (size_t i = 0; i < weight.size(); ++i) {
    weight[i] = (static_cast<float>(i * i % 1009) - 504) * static_cast<float>(1 + i / 300 % 7);
  }
  const auto hash = [&](Scheme scheme) {
    std::uint32_t sum = 0;
    for (const std::byte each : quantize(weight, {scheme, 41, 107})) sum = sum * 31 + std::to_integer<unsigned>(each);
    return sum;
  };
  EXPECT_EQ(hash(Scheme::kInt8), 2208715869U);
  EXPECT_EQ(hash(Scheme::kNf4), 3486128246U);
}

template <class Element>
void check_product(const QuantizedShape& shape, size_t tokens) {
  // One byte in, since a weight that is read from a file may lie anywhere.
  std::vector<std::byte> bytes = quantize(normal(shape.rows * shape.columns, 1, 0.1F), shape);
  bytes.insert(bytes.begin(), std::byte{});
  const auto quantized = std::span(bytes).subspan(1);
  const auto x = normal_in<Element>(tokens * shape.columns, 2);
  std::vector<Element> y(tokens * shape.rows);
  quantized_linear(x, quantized, y, threads(3));

  const std::vector<double> weight = dequantized(quantized), inputs = doubles(x);
  std::vector<double> exact(y.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    for (size_t k = 0; k < shape.columns; ++k) {
      exact[i] += inputs[i / shape.rows * shape.columns + k] * weight[i % shape.rows * shape.columns + k];
    }
  }
  expect_rounded_once(y, exact);
}

TEST_P(Quantize, MultipliesAsTheDequantizedWeightDoes) {
  in_each_type([]<class Element>(Element) {
    for (const Scheme scheme : kSchemes) {
      for (const size_t tokens : {0, 1, 9}) {
        for (const size_t columns : {5, 128, 203}) check_product<Element>({scheme, 21, columns}, tokens);
      }
    }
  });
}

TEST_P(Quantize, RefusesWhatIsNoNumber) {
  for (const float value : {NAN, -INFINITY, 3e38F}) {
    std::vector<float> weight = normal(3000, 1);
    weight.back() = value;
    EXPECT_THROW(quantize(weight, {Scheme::kNf4, 30, 100}), std::invalid_argument);
  }
}

TEST(QuantizeArguments, MustAgree) {
  std::vector<float> six(6), three(3), two(2);
  std::vector<BFloat16> narrow(2);
  const auto quantized = quantize(six, {Scheme::kNf4, 2, 3});
  EXPECT_THROW(quantize(six, {Scheme::kNf4, 2, 4}), std::invalid_argument);
  EXPECT_THROW(quantize(std::vector<float>{}, {Scheme::kNf4, 0, 4}), std::invalid_argument);
  EXPECT_THROW(dequantize(quantized, two), std::invalid_argument);
  EXPECT_THROW(dequantize(quantized, six, 1), std::invalid_argument);
  EXPECT_THROW(quantized_linear(two, quantized, two), std::invalid_argument);
  EXPECT_THROW(quantized_linear(three, quantized, three), std::invalid_argument);
  EXPECT_THROW(quantized_linear(three, quantized, narrow), std::invalid_argument);
}

TEST(QuantizeArguments, MustBeWholeAndOfAKnownFormat) {
  const auto quantized = quantize(std::vector<float>(6), {Scheme::kInt8, 2, 3});
  EXPECT_THROW(quantized_shape({}), std::invalid_argument);
  EXPECT_THROW(quantized_shape(std::span(quantized).first(quantized.size() - 1)), std::invalid_argument);
  for (const size_t field : {0, 4, 6, 8, 12}) {
    auto damaged = quantized;
    damaged[field] = std::byte{200};
    EXPECT_THROW(quantized_shape(damaged), std::invalid_argument) << field;
  }
}

}  // namespace
}  // namespace tinsmith::testing
