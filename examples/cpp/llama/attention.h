// Causal attention with rotary positions. Its arguments and results are [batch, length, heads, head width].
#pragma once

#include <tinsmith/ops.h>

#include <cstddef>

#include "matrix.h"

namespace llama {

struct Projections {
  Floats queries;
  Floats keys;
  Floats values;
};

class Attention {
 public:
  Attention(std::size_t heads, std::size_t head_width) : heads_(heads), head_width_(head_width) {}

  Floats forward(Projections projections, std::size_t length);
  // The gradients of the last forward()'s projections.
  [[nodiscard]] Projections backward(const Floats& mixed_gradient) const;

 private:
  void set_length(std::size_t length);
  // Calls visit(where a head's first row starts, its [length, length] probabilities' offset) for each row and head.
  template <typename Visit>
  void for_each_head(Visit visit) const;
  // square += left right^T, and rows += square (or its transpose) right, for one head.
  void add_dot_products(const float* left, const float* right, float* square) const;
  void add_mixture(const float* square, bool transposed, const float* right, float* rows) const;

  std::size_t heads_;
  std::size_t head_width_;
  tinsmith::RopeOptions rope_;
  Floats cos_;
  Floats sin_;
  Projections rotated_;
  Floats probabilities_;
};

}  // namespace llama
