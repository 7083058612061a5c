#include "tinsmith/optim.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_set>

#include "api/spans.h"
#include "core/square_sum.h"
#include "core/update.h"
#include "cpu/factors.h"
#include "cpu/square_sum.h"
#include "cpu/update.h"

namespace tinsmith {
namespace {

constexpr std::size_t kLeastNarrowCount = 4096;
constexpr double kClipEpsilon = 1e-6;       // as in torch's clip_grad_norm_
constexpr float kOverflowScale = 0x1p-80F;  // brings the square of any finite float into range

template <class Parameters>
std::vector<UpdateTensor> describe(const char* function, Parameters parameters, int moments, bool needs_moments) {
  std::vector<UpdateTensor> tensors;
  std::unordered_set<const OptimizerState*> states;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const auto require = [function, index](bool holds, const char* rule) {
      if (holds) return;
      throw std::invalid_argument(std::string("tinsmith::") + function + ": parameter " + std::to_string(index) + " " +
                                  rule);
    };
    const Operand weights = operand_of(parameters[index].weights);
    const Operand gradients = operand_of(parameters[index].gradients);
    OptimizerState* const state = parameters[index].state;
    require(state != nullptr, "has no state");
    require(states.insert(state).second, "shares its state with an earlier one");
    require(state->count() == weights.count, "has a state made for another number of elements");
    require(state->bits() != 0 || !needs_moments, "has a state of 0 bits, which holds no momentum");
    const StateBytes bytes = state_bytes(state->count(), state->bits(), moments);
    require(state->first().size() == bytes.first, "has a state that was moved from");
    if (gradients.count == 0) continue;
    require(gradients.count == weights.count, "needs as many gradients as weights");
    require(gradients.type == weights.type || gradients.type == kFloat32,
            "needs gradients of its weights' type, or float");
    tensors.push_back(
        {weights, gradients, state->first().data(), state->second().data(), state->bits(), state->steps() + 1, index});
  }
  return tensors;
}

double gradient_norm(const std::vector<UpdateTensor>& tensors, const ParallelFor& parallel_for) {
  std::vector<Operand> gradients(tensors.size());
  std::ranges::transform(tensors, gradients.begin(), &UpdateTensor::gradients);
  std::vector<float> partials(square_sum_pieces(gradients));
  const auto norm_at = [&](float scale) {
    cpu::square_sum(gradients, scale, partials, parallel_for);
    return std::sqrt(std::accumulate(partials.begin(), partials.end(), 0.0)) / scale;
  };
  const double norm = norm_at(1);
  return std::isinf(norm) ? norm_at(kOverflowScale) : norm;
}

// Gives each tensor its place among the factors that it returns.
std::vector<float> factors_for(UpdateCall& call, std::span<const AdafactorParameter> parameters,
                               const AdafactorOptions& options, const ParallelFor& parallel_for) {
  FactorsCall found{.shared = factors_shared(options, call.gradient_scale), .matrices = {}};
  u64 size = 0;
  u64 capacity = 0;
  for (UpdateTensor& tensor : call.tensors) {
    AdafactorState& state = *parameters[tensor.index].state;
    require(state.rows().size() * state.columns().size() == state.count(), "adafactor_step", "a state was moved from");
    tensor.columns = state.columns().size();
    tensor.factors_at = size;
    const FactorsItem item = factors_item(options, state.rows().size(), tensor.columns, tensor.step, size);
    found.matrices.push_back({tensor.gradients, state.rows().data(), state.columns().data(), item});
    size += factor_count(item.rows, item.columns);
    capacity = std::max(capacity, partial_count(item));
  }
  std::vector<float> factors(size);
  std::vector<float> partials(capacity);
  found.factors = factors.data();
  found.partials = partials.data();
  cpu::find_factors(std::move(found), capacity, parallel_for);
  return factors;
}

template <class Parameters, class Options>
StepResult step(UpdateCall call, Parameters parameters, const Options& options, const ParallelFor& parallel_for) {
  const std::optional<double> max_grad_norm = options.max_grad_norm;
  StepResult result;
  if (max_grad_norm) {
    const double norm = gradient_norm(call.tensors, parallel_for);
    if (!std::isfinite(norm)) return {.grad_norm = norm, .non_finite = true, .skipped = true};
    call.gradient_scale = std::min(1.0, *max_grad_norm / (norm + kClipEpsilon));
    result.grad_norm = norm;
  }
  std::vector<float> factors;
  if constexpr (std::is_same_v<Options, AdafactorOptions>) {
    factors = factors_for(call, parameters, options, parallel_for);
    call.factors = factors.data();
  }
  result.non_finite = cpu::update(call, parallel_for);
  for (const UpdateTensor& tensor : call.tensors) parameters[tensor.index].state->set_steps(tensor.step);
  return result;
}

}  // namespace

OptimizerState::OptimizerState(std::size_t count, int bits, int moments)
    : count_(count), bits_(count < kLeastNarrowCount && bits != 0 ? 32 : bits) {
  if (bits != 4 && bits != 8 && bits != 16 && bits != 32 && (bits != 0 || moments == 2)) {
    throw std::invalid_argument("tinsmith: a state's bits must be 4, 8, 16 or 32, got " + std::to_string(bits));
  }
  const StateBytes bytes = state_bytes(count_, bits_, moments);
  first_.resize(bytes.first);
  second_.resize(bytes.second);
}

StepResult adam_step(std::span<const Parameter> parameters, const AdamOptions& options,
                     const ParallelFor& parallel_for) {
  check_options(options);
  return step({.options = options, .tensors = describe("adam_step", parameters, 2, true)}, parameters, options,
              parallel_for);
}

StepResult lion_step(std::span<const MomentumParameter> parameters, const LionOptions& options,
                     const ParallelFor& parallel_for) {
  const MomentumOptions rule = checked(options);
  return step({.options = rule, .tensors = describe("lion_step", parameters, 1, true)}, parameters, options,
              parallel_for);
}

StepResult sgd_step(std::span<const MomentumParameter> parameters, const SgdOptions& options,
                    const ParallelFor& parallel_for) {
  const MomentumOptions rule = checked(options);
  return step({.options = rule, .tensors = describe("sgd_step", parameters, 1, options.momentum > 0)}, parameters,
              options, parallel_for);
}

StepResult adafactor_step(std::span<const AdafactorParameter> parameters, const AdafactorOptions& options,
                          const ParallelFor& parallel_for) {
  const MomentumOptions rule = checked(options);
  return step({.options = rule, .tensors = describe("adafactor_step", parameters, 1, options.momentum > 0)}, parameters,
              options, parallel_for);
}

}  // namespace tinsmith
