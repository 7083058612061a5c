// RoPE, RMSNorm, the gated linear unit and a loss without logits, forward and backward, on plain spans.
//
// Spans are row-major. Arithmetic is in fp32, and each result is rounded once. An output has the type and size of its
// input, and may be that very input, but may not overlap it otherwise. Every function throws std::invalid_argument,
// before writing anything, on a bad option or on sizes and types that do not match.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <variant>

#include "tinsmith/runtime.h"
#include "tinsmith/types.h"

namespace tinsmith {

using Input = std::variant<std::span<const float>, std::span<const BFloat16>, std::span<const Float16>>;
using Output = std::variant<std::span<float>, std::span<BFloat16>, std::span<Float16>>;

struct RopeOptions {
  std::size_t heads = 0;
  std::size_t length = 0;
  std::size_t width = 0;
  std::size_t pairs = 0;     // that are rotated; the channels after them pass through
  bool interleaved = false;  // channel 2i pairs with 2i + 1, instead of i with i + pairs
  bool heads_first = false;  // x is [batch, heads, length, width], instead of [batch, length, heads, width]
};

// The tables are [length, pairs] or [batch, length, pairs].
void rope(Input x, std::span<const float> cos, std::span<const float> sin, Output y, const RopeOptions& options,
          const ParallelFor& parallel_for = threads());
void rope_backward(Input y_gradient, std::span<const float> cos, std::span<const float> sin, Output x_gradient,
                   const RopeOptions& options, const ParallelFor& parallel_for = threads());

struct RmsNormOptions {
  double eps = 1e-6;
  double offset = 0;
};

// y = x / sqrt(mean(x^2) + eps) (offset + weight), for rows as long as the weight, which is of x's type or float.
void rms_norm(Input x, Input weight, Output y, const RmsNormOptions& options = {},
              const ParallelFor& parallel_for = threads());
// `weight_gradient` is empty for a weight that does not train.
void rms_norm_backward(Input y_gradient, Input x, Input weight, Output x_gradient, std::span<float> weight_gradient,
                       const RmsNormOptions& options = {}, const ParallelFor& parallel_for = threads());

enum class Activation { kSilu, kGeluTanh };

// y = activation(gate) up.
void glu(Input gate, Input up, Output y, Activation activation = Activation::kSilu,
         const ParallelFor& parallel_for = threads());
void glu_backward(Input y_gradient, Input gate, Input up, Output gate_gradient, Output up_gradient,
                  Activation activation = Activation::kSilu, const ParallelFor& parallel_for = threads());

// result [rows, columns] += left [rows, depth] x right [depth, columns]. These are the arguments of a row-major
// cblas_sgemm with alpha and beta 1: a stride is the distance between stored rows.
struct Product {
  bool left_transposed;
  bool right_transposed;
  std::size_t rows;
  std::size_t columns;
  std::size_t depth;
  const float* left;
  std::size_t left_stride;
  const float* right;
  std::size_t right_stride;
  float* result;
  std::size_t result_stride;
};

// NOLINTBEGIN(readability-redundant-member-init): without these, GCC warns of each field that a caller leaves out
struct LossOptions {
  std::span<const float> bias = {};  // one for each row of the weight, or empty
  // The loss is the sum of each token's loss times its factor. If empty, it is the mean over the targets not ignored.
  std::span<const float> token_factors = {};
  std::int64_t ignore_index = -100;
  double logit_scale = 1;
  std::optional<double> softcap = std::nullopt;  // a scaled logit z becomes softcap tanh(z / softcap)
  // Nearly all the time goes here, so pass your BLAS. The default is a plain loop.
  std::function<void(const Product&)> add_product = nullptr;
};

// Each is overwritten, unless it is empty. None may overlap an input.
struct LossOutputs {
  std::span<float> token_losses = {};
  std::span<float> hidden_gradient = {};
  std::span<float> weight_gradient = {};
  std::span<float> bias_gradient = {};
};
// NOLINTEND(readability-redundant-member-init)

// The cross-entropy of the logits (hidden weight^T + bias) logit_scale, of which it holds 256 tokens' at a time.
// `hidden` has a row for each target, and `weight` is [vocab_size, width]. With no target, the loss is 0.
double linear_cross_entropy(Input hidden, Input weight, std::span<const std::int64_t> targets,
                            const LossOutputs& outputs = {}, const LossOptions& options = {},
                            const ParallelFor& parallel_for = threads());

}  // namespace tinsmith
