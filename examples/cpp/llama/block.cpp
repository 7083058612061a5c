#include "block.h"

#include <tinsmith/ops.h>

namespace llama {

constexpr std::size_t kWidening = 4;

const Floats& Norm::forward(const Floats& x) {
  x_ = x;
  y_.resize(x.size());
  tinsmith::rms_norm(x_, gains.values, y_);
  return y_;
}

Floats Norm::backward(Floats gradient) {
  tinsmith::rms_norm_backward(gradient, x_, gains.values, gradient, gains.gradient);
  return gradient;
}

Block::Block(const Shape& shape, std::mt19937& random)
    : attention_norm_(shape.width),
      query_(shape.width, shape.width, random),
      key_(shape.width, shape.width, random),
      value_(shape.width, shape.width, random),
      output_(shape.width, shape.width, random),
      attention_(shape.heads, shape.width / shape.heads),
      feed_forward_norm_(shape.width),
      gate_(kWidening * shape.width, shape.width, random),
      up_(kWidening * shape.width, shape.width, random),
      down_(shape.width, kWidening * shape.width, random) {}

void Block::forward(Floats& x, std::size_t length) {
  const Floats& attended = attention_norm_.forward(x);
  mixed_ = attention_.forward({linear(attended, query_), linear(attended, key_), linear(attended, value_)}, length);
  add(x, linear(mixed_, output_));

  const Floats& fed = feed_forward_norm_.forward(x);
  gates_ = linear(fed, gate_);
  ups_ = linear(fed, up_);
  gated_.resize(gates_.size());
  tinsmith::glu(gates_, ups_, gated_);
  add(x, linear(gated_, down_));
}

void Block::backward(Floats& gradient) {
  Floats gated_gradient(gated_.size());
  linear_backward(gradient, gated_, down_, gated_gradient);
  Floats gates_gradient(gated_.size());
  Floats ups_gradient(gated_.size());
  tinsmith::glu_backward(gated_gradient, gates_, ups_, gates_gradient, ups_gradient);
  Floats fed_gradient(gradient.size());
  linear_backward(gates_gradient, feed_forward_norm_.output(), gate_, fed_gradient);
  linear_backward(ups_gradient, feed_forward_norm_.output(), up_, fed_gradient);
  add(gradient, feed_forward_norm_.backward(fed_gradient));

  Floats mixed_gradient(gradient.size());
  linear_backward(gradient, mixed_, output_, mixed_gradient);
  const Projections gradients = attention_.backward(mixed_gradient);
  Floats attended_gradient(gradient.size());
  linear_backward(gradients.queries, attention_norm_.output(), query_, attended_gradient);
  linear_backward(gradients.keys, attention_norm_.output(), key_, attended_gradient);
  linear_backward(gradients.values, attention_norm_.output(), value_, attended_gradient);
  add(gradient, attention_norm_.backward(attended_gradient));
}

std::vector<Weight*> Block::weights() {
  return {&attention_norm_.gains, &query_, &key_, &value_, &output_, &feed_forward_norm_.gains, &gate_, &up_, &down_};
}

}  // namespace llama
