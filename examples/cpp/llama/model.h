// A Llama: an embedding, blocks, a norm, and the embedding again as the output layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "block.h"
#include "matrix.h"

namespace llama {

using Tokens = std::vector<std::int64_t>;

// Rows of `length` tokens, one after another, and the token that follows each.
struct Batch {
  Tokens inputs;
  Tokens targets;
  std::size_t length;
};

class Model {
 public:
  Model(const Shape& shape, std::mt19937& random);

  double loss(const Batch& batch);
  double loss_and_gradients(const Batch& batch);
  // Of the token that follows these.
  Floats logits(std::span<const std::int64_t> context);

  std::vector<Weight*> weights();

 private:
  const Floats& hidden(std::span<const std::int64_t> tokens, std::size_t length);

  Weight embedding_;
  std::vector<Block> blocks_;
  Norm norm_;
};

}  // namespace llama
