#include "attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

namespace llama {
namespace {

constexpr double kRopeBase = 10000;

// Over the first `visible` scores of a row; the others are of later tokens.
void softmax(std::span<float> row, std::size_t visible, float scale) {
  const std::span seen = row.first(visible);
  const float top = std::ranges::max(seen);
  float sum = 0;
  for (float& score : seen) sum += score = std::exp((score - top) * scale);
  for (float& score : seen) score /= sum;
  std::ranges::fill(row.subspan(visible), 0);
}

void softmax_backward(std::span<float> gradient, const float* probabilities, float scale) {
  const float mean = std::inner_product(gradient.begin(), gradient.end(), probabilities, 0.0F);
  for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] = probabilities[i] * (gradient[i] - mean) * scale;
}

float scale_for(std::size_t head_width) { return 1 / std::sqrt(static_cast<float>(head_width)); }

}  // namespace

void Attention::set_length(std::size_t length) {
  if (length == rope_.length) return;
  rope_ = {.heads = heads_, .length = length, .width = head_width_, .pairs = head_width_ / 2};
  cos_.clear();
  sin_.clear();
  for (std::size_t position = 0; position < length; ++position) {
    for (std::size_t pair = 0; pair < rope_.pairs; ++pair) {
      const double exponent = static_cast<double>(pair) / static_cast<double>(rope_.pairs);
      const double angle = static_cast<double>(position) * std::pow(kRopeBase, -exponent);
      cos_.push_back(static_cast<float>(std::cos(angle)));
      sin_.push_back(static_cast<float>(std::sin(angle)));
    }
  }
}

template <typename Visit>
void Attention::for_each_head(Visit visit) const {
  const std::size_t row_size = rope_.length * heads_ * head_width_;
  for (std::size_t row = 0; row < rotated_.queries.size() / row_size; ++row) {
    for (std::size_t head = 0; head < heads_; ++head) {
      visit(row * row_size + head * head_width_, (row * heads_ + head) * rope_.length * rope_.length);
    }
  }
}

void Attention::add_dot_products(const float* left, const float* right, float* square) const {
  const std::size_t length = rope_.length;
  const std::size_t stride = heads_ * head_width_;
  add_product({false, true, length, length, head_width_, left, stride, right, stride, square, length});
}

void Attention::add_mixture(const float* square, bool transposed, const float* right, float* rows) const {
  const std::size_t length = rope_.length;
  const std::size_t stride = heads_ * head_width_;
  add_product({transposed, false, length, head_width_, length, square, length, right, stride, rows, stride});
}

Floats Attention::forward(Projections projections, std::size_t length) {
  set_length(length);
  rotated_ = std::move(projections);
  tinsmith::rope(rotated_.queries, cos_, sin_, rotated_.queries, rope_);
  tinsmith::rope(rotated_.keys, cos_, sin_, rotated_.keys, rope_);

  Floats mixed(rotated_.values.size());
  probabilities_.assign(mixed.size() / head_width_ * length, 0);
  for_each_head([&](std::size_t head, std::size_t square) {
    float* const scores = &probabilities_[square];
    add_dot_products(&rotated_.queries[head], &rotated_.keys[head], scores);
    for (std::size_t i = 0; i < length; ++i) softmax({scores + i * length, length}, i + 1, scale_for(head_width_));
    add_mixture(scores, false, &rotated_.values[head], &mixed[head]);
  });
  return mixed;
}

Projections Attention::backward(const Floats& mixed_gradient) const {
  const std::size_t length = rope_.length;
  const Floats zeros(mixed_gradient.size());
  Projections gradients{zeros, zeros, zeros};
  for_each_head([&](std::size_t head, std::size_t square) {
    const float* const probabilities = &probabilities_[square];
    add_mixture(probabilities, true, &mixed_gradient[head], &gradients.values[head]);
    Floats scores_gradient(length * length);
    add_dot_products(&mixed_gradient[head], &rotated_.values[head], scores_gradient.data());
    for (std::size_t i = 0; i < length; ++i) {
      softmax_backward({&scores_gradient[i * length], length}, probabilities + i * length, scale_for(head_width_));
    }
    add_mixture(scores_gradient.data(), false, &rotated_.keys[head], &gradients.queries[head]);
    add_mixture(scores_gradient.data(), true, &rotated_.queries[head], &gradients.keys[head]);
  });
  tinsmith::rope_backward(gradients.queries, cos_, sin_, gradients.queries, rope_);
  tinsmith::rope_backward(gradients.keys, cos_, sin_, gradients.keys, rope_);
  return gradients;
}

}  // namespace llama
