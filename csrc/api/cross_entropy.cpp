// The loss a chunk of tokens at a time, around the caller's matmul.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "api/spans.h"
#include "core/cross_entropy.h"
#include "cpu/run.h"
#include "tinsmith/ops.h"

namespace tinsmith {
namespace {

using std::size_t;

constexpr size_t kChunkTokens = 256;
constexpr size_t kBlockRows = 512;  // of the weight, which is widened a block at a time

void add_plain_matmul(Product product, const ParallelFor& parallel_for) {
  // With the right factor upright, the inner loop runs along rows and the compiler can vectorise it.
  std::vector<float> upright;
  if (product.right_transposed) {
    upright.resize(product.depth * product.columns);
    for (size_t column = 0; column < product.columns; ++column) {
      for (size_t k = 0; k < product.depth; ++k)
        upright[k * product.columns + column] = product.right[column * product.right_stride + k];
    }
    product.right = upright.data();
    product.right_stride = product.columns;
  }
  parallel_for(product.rows, [&product](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) {
      float* const result = product.result + row * product.result_stride;
      for (size_t k = 0; k < product.depth; ++k) {
        const float factor =
            product.left[product.left_transposed ? k * product.left_stride + row : row * product.left_stride + k];
        const float* const right = product.right + k * product.right_stride;
        for (size_t column = 0; column < product.columns; ++column) result[column] += factor * right[column];
      }
    }
  });
}

// A stretch of the input as floats: itself, or a copy in `buffer`.
const float* widened(const Input& input, size_t first, size_t count, std::vector<float>& buffer) {
  return std::visit(
      [&]<class Element>(std::span<const Element> values) -> const float* {
        if constexpr (std::is_same_v<Element, float>) {
          return values.data() + first;
        } else {
          buffer.resize(count);
          std::ranges::transform(values.subspan(first, count), buffer.begin(),
                                 [](Element value) { return to_float(value); });
          return buffer.data();
        }
      },
      input);
}

struct Head {
  const Input& weight;
  size_t vocab_size;
  size_t width;

  // Calls `work(first row, rows, their weights)`.
  template <class Work>
  void each_block(const Work& work) const {
    std::vector<float> buffer;
    for (size_t first = 0; first < vocab_size; first += kBlockRows) {
      const size_t count = std::min(kBlockRows, vocab_size - first);
      work(first, count, widened(weight, first * width, count * width, buffer));
    }
  }
};

void check(const Head& head, std::span<const std::int64_t> targets, const LossOutputs& outputs,
           const LossOptions& options) {
  const auto need = [](bool holds, const char* rule) { require(holds, "linear_cross_entropy", rule); };
  const auto fits = [](std::span<const float> values, size_t size) { return values.empty() || values.size() == size; };
  need(head.vocab_size > 0 && head.vocab_size <= std::numeric_limits<std::int32_t>::max() &&
           head.vocab_size * head.width == operand_of(head.weight).count,
       "the weight must be from 1 to 2^31 - 1 rows as wide as hidden's");
  need(fits(options.bias, head.vocab_size) && fits(outputs.bias_gradient, head.vocab_size),
       "the bias and its gradient need one value for each token of the vocabulary");
  need(fits(options.token_factors, targets.size()) && fits(outputs.token_losses, targets.size()),
       "token_factors and token_losses need one value for each target");
  need(fits(outputs.hidden_gradient, targets.size() * head.width) &&
           fits(outputs.weight_gradient, head.vocab_size * head.width),
       "a gradient needs the size of what it belongs to");
  need(std::isfinite(options.logit_scale), "logit_scale must be finite");
  need(!options.softcap || (*options.softcap > 0 && std::isfinite(*options.softcap)),
       "softcap must be positive and finite");
  const auto known = [&](std::int64_t target) {
    return target == options.ignore_index || static_cast<u64>(target) < head.vocab_size;
  };
  need(std::ranges::all_of(targets, known), "each target must be a row of the weight, or ignore_index");
}

std::vector<float> factors_of(std::span<const std::int64_t> targets, const LossOptions& options) {
  std::vector<float> factors(options.token_factors.begin(), options.token_factors.end());
  const size_t counted = targets.size() - std::ranges::count(targets, options.ignore_index);
  factors.resize(targets.size(), 1.0F / static_cast<float>(std::max<size_t>(1, counted)));
  return factors;
}

}  // namespace

double linear_cross_entropy(Input hidden, Input weight, std::span<const std::int64_t> targets,
                            const LossOutputs& outputs, const LossOptions& options, const ParallelFor& parallel_for) {
  const size_t values = operand_of(hidden).count;
  const size_t width = targets.empty() ? 0 : values / targets.size();
  require(width * targets.size() == values && (width > 0 || targets.empty()), "linear_cross_entropy",
          "hidden needs one row for each target");
  const size_t vocab_size = width == 0 ? 0 : operand_of(weight).count / width;
  const Head head{weight, vocab_size, width};
  if (!targets.empty()) check(head, targets, outputs, options);

  bool backward = false;
  for (const std::span<float> gradient : {outputs.hidden_gradient, outputs.weight_gradient, outputs.bias_gradient}) {
    std::ranges::fill(gradient, 0.0F);
    backward = backward || !gradient.empty();
  }
  const auto add = [&](const Product& product) {
    options.add_product ? options.add_product(product) : add_plain_matmul(product, parallel_for);
  };
  CrossEntropyCall call{.bias = operand_of(options.bias)};
  call.shared.ignored = static_cast<u64>(options.ignore_index);
  call.shared.vocab_size = static_cast<u32>(vocab_size);
  call.shared.biased = options.bias.empty() ? 0 : 1;
  call.shared.backward = backward ? 1 : 0;
  set_logit_options(call.shared, options.logit_scale, options.softcap.value_or(0));

  const std::vector<float> factors = factors_of(targets, options);
  std::vector<float> grad_losses = factors;
  for (float& factor : grad_losses) factor *= call.shared.scale;
  std::vector<float> losses(targets.size());
  std::vector<float> logits;
  std::vector<float> buffer;
  for (size_t token = 0; token < targets.size(); token += kChunkTokens) {
    const size_t tokens = std::min(kChunkTokens, targets.size() - token);
    const float* const inputs = widened(hidden, token * width, tokens * width, buffer);
    logits.assign(tokens * vocab_size, 0.0F);
    head.each_block([&](size_t column, size_t count, const float* weights) {
      add({false, true, tokens, count, width, inputs, width, weights, width, &logits[column], vocab_size});
    });
    call.logits = operand_of(std::span(logits));
    call.targets = const_cast<std::int64_t*>(&targets[token]);  // only read
    call.grad_losses = &grad_losses[token];
    call.losses = &losses[token];
    call.rows = tokens;
    cpu::run(call, parallel_for);

    if (!outputs.hidden_gradient.empty()) {
      head.each_block([&](size_t column, size_t count, const float* weights) {
        add({false, false, tokens, width, count, &logits[column], vocab_size, weights, width,
             &outputs.hidden_gradient[token * width], width});
      });
    }
    if (!outputs.weight_gradient.empty()) {
      add({true, false, vocab_size, width, tokens, logits.data(), vocab_size, inputs, width,
           outputs.weight_gradient.data(), width});
    }
    for (size_t row = 0; row < tokens; ++row) {
      for (size_t column = 0; column < outputs.bias_gradient.size(); ++column)
        outputs.bias_gradient[column] += logits[row * vocab_size + column];
    }
  }

  double loss = 0;
  for (size_t token = 0; token < targets.size(); ++token) loss += double{losses[token]} * factors[token];
  if (!outputs.token_losses.empty()) std::ranges::copy(losses, outputs.token_losses.begin());
  return loss;
}

}  // namespace tinsmith
