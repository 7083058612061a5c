// One layer of the model: x += attention(norm(x)), then x += feed_forward(norm(x)).
//
// Each forward() keeps what its backward() needs, and each backward() sets its own weights' gradients.
#pragma once

#include <cstddef>
#include <random>
#include <vector>

#include "attention.h"
#include "matrix.h"

namespace llama {

struct Shape {
  std::size_t vocab_size;
  std::size_t width;
  std::size_t heads;
  std::size_t layers;
};

class Norm {
 public:
  explicit Norm(std::size_t width) : gains(width) {}

  const Floats& forward(const Floats& x);
  [[nodiscard]] const Floats& output() const { return y_; }
  Floats backward(Floats gradient);

  Weight gains;

 private:
  Floats x_;
  Floats y_;
};

class Block {
 public:
  Block(const Shape& shape, std::mt19937& random);

  // Both work in place, on the residual stream and on its gradient.
  void forward(Floats& x, std::size_t length);
  void backward(Floats& gradient);

  std::vector<Weight*> weights();

 private:
  Norm attention_norm_;
  Weight query_, key_, value_, output_;
  Attention attention_;
  Floats mixed_;

  Norm feed_forward_norm_;
  Weight gate_, up_, down_;
  Floats gates_, ups_, gated_;
};

}  // namespace llama
