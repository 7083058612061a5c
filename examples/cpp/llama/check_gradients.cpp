// Holds the hand-written backward pass against finite differences, for every element of a tiny model's weights.
#include <cmath>
#include <iostream>
#include <random>

#include "model.h"

namespace {

constexpr float kNudge = 4e-3F;
constexpr double kTolerance = 0.01;

// The length of the difference between the two gradients, over that of the measured one.
double relative_error(llama::Model& model, const llama::Batch& batch, llama::Weight& weight) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < weight.values.size(); ++i) {
    const float value = weight.values[i];
    weight.values[i] = value + kNudge;
    const double above = model.loss(batch);
    weight.values[i] = value - kNudge;
    const double below = model.loss(batch);
    weight.values[i] = value;
    const double slope = (above - below) / (2 * kNudge);
    error += std::pow(slope - weight.gradient[i], 2);
    size += slope * slope;
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  std::mt19937 random(0);
  llama::Model model({.vocab_size = 5, .width = 8, .heads = 2, .layers = 2}, random);
  const llama::Batch batch{.inputs = {0, 1, 2, 1, 4, 3}, .targets = {1, 2, 0, 4, 3, 3}, .length = 3};
  model.loss_and_gradients(batch);
  model.loss_and_gradients(batch);  // which must not add to the first
  bool right = true;
  for (llama::Weight* weight : model.weights()) {
    const double error = relative_error(model, batch, *weight);
    std::cout << weight->rows << " x " << weight->columns << ": relative error " << error << '\n';
    right = right && error < kTolerance;
  }
  return right ? 0 : 1;
}
