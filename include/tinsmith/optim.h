// Adam, AdamW, Lion, SGD and Adafactor with 4-, 8-, 16- or 32-bit state and stochastic rounding, on plain spans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "tinsmith/runtime.h"
#include "tinsmith/types.h"

namespace tinsmith {

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool decoupled_weight_decay = true;  // AdamW; false adds the decay to the gradient, as Adam does
  std::uint64_t seed = 0;              // of the rounding noise
  std::optional<double> max_grad_norm = std::nullopt;
};

// Each weight moves by lr against the sign of beta1 m + (1 - beta1) g, where m is the gradients' average at beta2.
struct LionOptions {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;  // decoupled
  std::uint64_t seed = 0;
  std::optional<double> max_grad_norm = std::nullopt;
};

// Those of torch.optim.SGD.
struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;  // added to the gradient
  bool nesterov = false;
  std::uint64_t seed = 0;
  std::optional<double> max_grad_norm = std::nullopt;
};

// The second moment is a mean for each row and each column. `lr` is the step's size, as in Adam.
struct AdafactorOptions {
  double lr = 1e-3;
  double momentum = 0;        // of the normalised gradient
  double beta2 = 0.999;       // the most that the means keep of themselves...
  double beta2_decay = -1;    // ...and before that, 1 - step^beta2_decay
  double eps = 1e-30;         // added to each square
  double clip_threshold = 1;  // the greatest root mean square of a tensor's normalised gradient
  double weight_decay = 0;    // decoupled
  std::uint64_t seed = 0;
  std::optional<double> max_grad_norm = std::nullopt;
};

// One parameter's moments and step count. To store it, keep first(), second() and steps(); to restore it, copy them
// into a new state of the same count and bits. The bytes are those of the Python optimizer's state.
class OptimizerState {
 public:
  [[nodiscard]] std::size_t count() const { return count_; }
  [[nodiscard]] int bits() const { return bits_; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }
  void set_steps(std::uint64_t steps) { steps_ = steps; }

  [[nodiscard]] std::span<std::byte> first() { return first_; }
  [[nodiscard]] std::span<std::byte> second() { return second_; }
  [[nodiscard]] std::span<const std::byte> first() const { return first_; }
  [[nodiscard]] std::span<const std::byte> second() const { return second_; }

 protected:
  OptimizerState(std::size_t count, int bits, int moments);

 private:
  std::size_t count_;
  int bits_;
  std::uint64_t steps_ = 0;
  std::vector<std::byte> first_;
  std::vector<std::byte> second_;
};

class AdamState : public OptimizerState {
 public:
  // `bits` is 4, 8, 16 or 32. Fewer than 4,096 elements always get 32.
  explicit AdamState(std::size_t count, int bits = 8) : OptimizerState(count, bits, 2) {}
};

// Lion's or SGD's.
class MomentumState : public OptimizerState {
 public:
  // `bits` is as for AdamState, or 0 for SGD without momentum, which keeps only the step count.
  explicit MomentumState(std::size_t count, int bits = 8) : OptimizerState(count, bits, 1) {}
};

// To store it, keep rows() and columns() too.
class AdafactorState : public OptimizerState {
 public:
  // Of a matrix in row-major order; a vector has one column. `bits` are the momentum's, or 0 for none.
  AdafactorState(std::size_t rows, std::size_t columns, int bits = 0)
      : OptimizerState(rows * columns, bits, 1), rows_(rows), columns_(columns) {}

  [[nodiscard]] std::span<float> rows() { return rows_; }
  [[nodiscard]] std::span<float> columns() { return columns_; }
  [[nodiscard]] std::span<const float> rows() const { return rows_; }
  [[nodiscard]] std::span<const float> columns() const { return columns_; }

 private:
  std::vector<float> rows_;
  std::vector<float> columns_;
};

struct Parameter {
  std::variant<std::span<float>, std::span<BFloat16>, std::span<Float16>> weights;
  // Of the weights' type, or float. Empty if the parameter has no gradient at this step.
  std::variant<std::span<const float>, std::span<const BFloat16>, std::span<const Float16>> gradients;
  AdamState* state;
};

struct MomentumParameter {
  decltype(Parameter::weights) weights;
  decltype(Parameter::gradients) gradients;
  MomentumState* state;
};

struct AdafactorParameter {
  decltype(Parameter::weights) weights;
  decltype(Parameter::gradients) gradients;
  AdafactorState* state;
};

struct StepResult {
  std::optional<double> grad_norm;  // before clipping; only with max_grad_norm
  bool non_finite = false;          // some gradient element was NaN or infinite, and counted as zero
  bool skipped = false;             // ...or, with max_grad_norm, nothing was changed at all
};

// One step. A parameter's place in the span feeds its rounding noise, so keep the order from step to step.
// Throws std::invalid_argument, before changing anything, on a bad option or on sizes that do not match.
StepResult adam_step(std::span<const Parameter> parameters, const AdamOptions& options,
                     const ParallelFor& parallel_for = threads());
StepResult lion_step(std::span<const MomentumParameter> parameters, const LionOptions& options,
                     const ParallelFor& parallel_for = threads());
StepResult sgd_step(std::span<const MomentumParameter> parameters, const SgdOptions& options,
                    const ParallelFor& parallel_for = threads());
StepResult adafactor_step(std::span<const AdafactorParameter> parameters, const AdafactorOptions& options,
                          const ParallelFor& parallel_for = threads());

}  // namespace tinsmith
