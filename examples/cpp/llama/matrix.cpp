#include "matrix.h"

#include <tinsmith/quantize.h>

#include <algorithm>
#include <cmath>
#include <functional>

namespace llama {

#ifdef HAS_BLAS

// Every BLAS has the Fortran entry point, while the headers for C go by many names.
extern "C" void sgemm_(const char* a_form, const char* b_form, const int* m, const int* n, const int* k,
                       const float* alpha, const float* a, const int* a_stride, const float* b, const int* b_stride,
                       const float* beta, float* c, const int* c_stride, std::size_t a_form_length,
                       std::size_t b_form_length);

// Fortran is column-major, so it is asked for result^T += right^T left^T.
void add_product(const tinsmith::Product& product) {
  const int rows = static_cast<int>(product.rows);
  const int columns = static_cast<int>(product.columns);
  const int depth = static_cast<int>(product.depth);
  const int left_stride = static_cast<int>(product.left_stride);
  const int right_stride = static_cast<int>(product.right_stride);
  const int result_stride = static_cast<int>(product.result_stride);
  const float one = 1;
  sgemm_(product.right_transposed ? "T" : "N", product.left_transposed ? "T" : "N", &columns, &rows, &depth, &one,
         product.right, &right_stride, product.left, &left_stride, &one, product.result, &result_stride, 1, 1);
}

#else

void add_product(const tinsmith::Product& product) {
  const auto& [left_transposed, right_transposed, rows, columns, depth, left, left_stride, right, right_stride, result,
               result_stride] = product;
  // With the right side in rows, the innermost loop is one that compilers vectorise.
  Floats in_rows(depth * columns);
  for (std::size_t k = 0; k < depth; ++k) {
    for (std::size_t j = 0; j < columns; ++j) {
      in_rows[k * columns + j] = right[right_transposed ? j * right_stride + k : k * right_stride + j];
    }
  }
  for (std::size_t i = 0; i < rows; ++i) {
    float* const sums = result + i * result_stride;
    for (std::size_t k = 0; k < depth; ++k) {
      const float factor = left[left_transposed ? k * left_stride + i : i * left_stride + k];
      const float* const row = &in_rows[k * columns];
      for (std::size_t j = 0; j < columns; ++j) sums[j] += factor * row[j];
    }
  }
}

#endif

void add(std::span<float> sum, std::span<const float> addend) {
  std::ranges::transform(sum, addend, sum.begin(), std::plus{});
}

Weight::Weight(std::size_t columns) : rows(1), columns(columns), values(columns, 1), gradient(columns) {}

Weight::Weight(std::size_t rows, std::size_t columns, std::mt19937& random)
    : rows(rows), columns(columns), values(rows * columns), gradient(rows * columns) {
  // The standard's distributions differ between libraries, and its engines do not.
  const float bound = 1 / std::sqrt(static_cast<float>(columns));
  for (float& value : values) value = bound * (std::ldexp(static_cast<float>(random()), -31) - 1);
}

Floats linear(std::span<const float> x, const Weight& weight) {
  const std::size_t in = weight.columns;
  const std::size_t out = weight.rows;
  const std::size_t tokens = x.size() / in;
  Floats y(tokens * out);
  if (weight.quantized.empty()) {
    add_product({false, true, tokens, out, in, x.data(), in, weight.values.data(), in, y.data(), out});
  } else {
    tinsmith::quantized_linear(x, weight.quantized, y);
  }
  return y;
}

void linear_backward(const Floats& y_gradient, const Floats& x, Weight& weight, Floats& x_gradient) {
  const std::size_t in = weight.columns;
  const std::size_t out = weight.rows;
  const std::size_t tokens = x.size() / in;
  std::ranges::fill(weight.gradient, 0);
  add_product({true, false, out, in, tokens, y_gradient.data(), out, x.data(), in, weight.gradient.data(), in});
  add_product({false, false, tokens, in, out, y_gradient.data(), out, weight.values.data(), in, x_gradient.data(), in});
}

}  // namespace llama
