// The CPU's kernel, for the sanitizers and NEON. The Python tests try far more cases.
#include "cpu/attention.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <vector>

#include "core/operand.h"
#include "typed_values.h"

namespace tinsmith::testing {
namespace {

using std::size_t;

class Attention : public EachIsa {};
TINSMITH_ON_EACH_ISA(Attention);

// Three heads on one key head. Samples are packed, and every seventh key is padding.
struct Case {
  size_t length;
  size_t width;
  int window;
  double cap;

  static constexpr size_t kHeads = 3;
  static int segment(size_t token) { return static_cast<int>(token / 83); }
  static bool present(size_t token) { return token % 7 != 0; }

  [[nodiscard]] bool sees(size_t query, size_t key) const {
    return key <= query && query - key < static_cast<size_t>(window) && present(key) && segment(key) == segment(query);
  }

  [[nodiscard]] std::vector<double> output(const std::vector<std::vector<double>>& qkv) const {
    std::vector<double> result(kHeads * length * width);
    for (size_t row = 0; row < kHeads * length; ++row) {
      double total = 0;
      for (size_t key = 0; key < length; ++key) {
        if (!sees(row % length, key)) continue;
        double score = 0;
        for (size_t i = 0; i < width; ++i) score += qkv[0][row * width + i] * qkv[1][key * width + i] * kScale;
        const double weight = std::exp(cap > 0 ? cap * std::tanh(score / cap) : score);
        total += weight;
        for (size_t i = 0; i < width; ++i) result[row * width + i] += weight * qkv[2][key * width + i];
      }
      for (size_t i = 0; i < width && total > 0; ++i) result[row * width + i] /= total;
    }
    return result;
  }

  [[nodiscard]] AttentionShared shared() const {
    AttentionShared shared{};
    shared.query = shared.key = shared.value = shared.output = {0, length * width, width};
    shared.grad_output = shared.grad_query = shared.grad_key = shared.grad_value = shared.query;
    shared.batch = shared.key_heads = shared.has_key_mask = shared.has_segments = 1;
    shared.group_heads = kHeads;
    shared.queries = shared.keys = static_cast<int>(length);
    shared.width = shared.value_width = static_cast<int>(width);
    shared.window = window;
    shared.bias_type = kNoBias;
    shared.scale = kScale;
    shared.score_factor = static_cast<float>(cap > 0 ? kScale / cap : kScale * std::numbers::log2e);
    shared.cap_factor = static_cast<float>(cap * std::numbers::log2e);
    return shared;
  }

  static constexpr float kScale = 0.125F;
};

double dot(const std::vector<double>& left, const std::vector<double>& right) {
  double sum = 0;
  for (size_t i = 0; i < left.size(); ++i) sum += left[i] * right[i];
  return sum;
}

void check(const Case& test) {
  const size_t per_head = test.length * test.width;
  std::vector<std::vector<float>> inputs = {normal(Case::kHeads * per_head, 1), normal(per_head, 2),
                                            normal(per_head, 3)};
  std::vector<std::vector<float>> gradients = inputs;
  std::vector<float> grad_output = normal(Case::kHeads * per_head, 4), output(grad_output.size());
  std::vector<float> statistics(2 * Case::kHeads * test.length);
  std::vector<u8> present;
  std::vector<int> segments;
  for (size_t token = 0; token < test.length; ++token) {
    present.push_back(Case::present(token) ? 1 : 0);
    segments.push_back(Case::segment(token));
  }
  const AttentionOperands call{test.shared(), kFloat32,       inputs[0].data(), inputs[1].data(), inputs[2].data(),
                               nullptr,       present.data(), segments.data(),  output.data(),    statistics.data()};
  cpu::attention_forward(call, threads(2));
  cpu::attention_backward(
      call, {grad_output.data(), nullptr, gradients[0].data(), gradients[1].data(), gradients[2].data()}, threads(2));

  const std::vector<std::vector<double>> exact = {doubles(inputs[0]), doubles(inputs[1]), doubles(inputs[2])};
  expect_rounded_once(output, test.output(exact));
  for (size_t which = 0; which < exact.size(); ++which) {
    const std::vector<double> direction = doubles(normal(exact[which].size(), 5));
    const auto moved = [&](double distance) {
      std::vector<std::vector<double>> there = exact;
      for (size_t i = 0; i < direction.size(); ++i) there[which][i] += distance * direction[i];
      return dot(test.output(there), doubles(grad_output));
    };
    EXPECT_NEAR(dot(doubles(gradients[which]), direction), slope_of(moved, 0), 1e-3) << "input " << which;
  }
}

TEST_P(Attention, MatchesDoubles) {
  check({.length = 1, .width = 8, .window = 1, .cap = 0});
  check({.length = 90, .width = 24, .window = 90, .cap = 0});
  check({.length = 11, .width = 512, .window = 11, .cap = 2});
  check({.length = 350, .width = 8, .window = 5, .cap = 0});  // in two parts
}

}  // namespace
}  // namespace tinsmith::testing
