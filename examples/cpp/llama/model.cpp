#include "model.h"

#include <tinsmith/ops.h>

namespace llama {

Model::Model(const Shape& shape, std::mt19937& random)
    : embedding_(shape.vocab_size, shape.width, random), norm_(shape.width) {
  while (blocks_.size() < shape.layers) blocks_.emplace_back(shape, random);
}

const Floats& Model::hidden(std::span<const std::int64_t> tokens, std::size_t length) {
  const std::size_t width = embedding_.columns;
  Floats x;
  for (const std::int64_t token : tokens) {
    const std::span row = std::span(embedding_.values).subspan(token * width, width);
    x.insert(x.end(), row.begin(), row.end());
  }
  for (Block& block : blocks_) block.forward(x, length);
  return norm_.forward(x);
}

double Model::loss(const Batch& batch) {
  return tinsmith::linear_cross_entropy(hidden(batch.inputs, batch.length), embedding_.values, batch.targets, {},
                                        {.add_product = add_product});
}

double Model::loss_and_gradients(const Batch& batch) {
  const Floats& last = hidden(batch.inputs, batch.length);
  Floats gradient(last.size());
  const double loss = tinsmith::linear_cross_entropy(
      last, embedding_.values, batch.targets, {.hidden_gradient = gradient, .weight_gradient = embedding_.gradient},
      {.add_product = add_product});
  gradient = norm_.backward(gradient);
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) block->backward(gradient);

  const std::size_t width = embedding_.columns;
  for (std::size_t i = 0; i < batch.inputs.size(); ++i) {
    add({&embedding_.gradient[batch.inputs[i] * width], width}, {&gradient[i * width], width});
  }
  return loss;
}

Floats Model::logits(std::span<const std::int64_t> context) {
  return linear(std::span(hidden(context, context.size())).last(embedding_.columns), embedding_);
}

std::vector<Weight*> Model::weights() {
  std::vector<Weight*> all{&embedding_, &norm_.gains};
  for (Block& block : blocks_) {
    for (Weight* weight : block.weights()) all.push_back(weight);
  }
  return all;
}

}  // namespace llama
