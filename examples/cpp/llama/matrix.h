// Matmuls, the one thing that Tinsmith leaves to a BLAS, and the linear layer that is made of them.
#pragma once

#include <tinsmith/ops.h>

#include <cstddef>
#include <random>
#include <span>
#include <vector>

namespace llama {

using Floats = std::vector<float>;  // row-major, with a row for each token

void add_product(const tinsmith::Product& product);

// sum += addend
void add(std::span<float> sum, std::span<const float> addend);

struct Weight {
  // A norm's gains, all 1.
  explicit Weight(std::size_t columns);
  // A matrix of small random numbers.
  Weight(std::size_t rows, std::size_t columns, std::mt19937& random);

  std::size_t rows;
  std::size_t columns;
  Floats values;
  Floats gradient;
  std::vector<std::byte> quantized;  // once quantized; linear() then reads these instead of the values
};

// x weight^T
Floats linear(std::span<const float> x, const Weight& weight);
// Sets the weight's gradient, and adds to that of x.
void linear_backward(const Floats& y_gradient, const Floats& x, Weight& weight, Floats& x_gradient);

}  // namespace llama
