// Every op, and every variant of a GPU kernel. Each ops/NAME.cpp adds its own, in `void register_NAME(Registry&)`.
//
// torch/ops.cpp makes each op a torch op. The MSL checker, NVRTC's check and the tests go through the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "dispatch/target.h"
#include "gpu/kernel.h"

namespace tinsmith::ops {

// In a schema: Tensor, Tensor?, Tensor[], int, int?, int[], float, float? and bool.
using Argument =
    std::variant<Tensor, std::optional<Tensor>, std::vector<Tensor>, std::int64_t, std::optional<std::int64_t>,
                 std::vector<std::int64_t>, double, std::optional<double>, bool>;
// In a schema: (), int and int[].
using Result = std::variant<std::monostate, std::int64_t, std::vector<std::int64_t>>;

struct Op {
  std::string_view schema;
  std::string_view name;
  std::vector<Argument> parameters;    // an empty value of each one's type, but for `emulate`
  std::optional<std::size_t> emulate;  // the place of that argument in the schema
  Result (*call)(const Target& target, std::span<const Argument> arguments) = nullptr;
};

class Registry {
 public:
  // `schema` is a literal in torch's notation. `Function` takes a Target, and then the schema's arguments but for
  // `bool emulate`, which asks for the Metal emulator. The target is the device of the first plain Tensor.
  //
  // Throws std::logic_error if the function does not match the schema.
  template <auto Function>
  void add_op(std::string_view schema) {
    add_op<Function>(schema, Function);
  }

  // For both dialects, or for one.
  void add_kernel(const Kernel& kernel);
  void add_kernel(const Kernel& kernel, Dialect dialect);

  [[nodiscard]] std::span<const Op> ops() const { return ops_; }
  [[nodiscard]] std::span<const Kernel> kernels(Dialect dialect) const {
    return dialect == Dialect::kMetal ? metal_ : cuda_;
  }

  // Each throws std::invalid_argument if there is none of that name.
  [[nodiscard]] const Op& op(std::string_view name) const;
  [[nodiscard]] const Kernel& kernel(std::string_view name, Dialect dialect) const;

 private:
  template <auto Function, class Returned, class... Parameters>
  void add_op(std::string_view schema, Returned (* /*signature*/)(const Target&, Parameters...)) {
    using Stored = std::conditional_t<std::is_void_v<Returned>, std::monostate, Returned>;
    add(schema, {Argument(std::in_place_type<std::decay_t<Parameters>>)...}, Result(std::in_place_type<Stored>),
        [](const Target& target, std::span<const Argument> arguments) {
          return call<Function, Returned, std::decay_t<Parameters>...>(target, arguments,
                                                                       std::index_sequence_for<Parameters...>());
        });
  }

  template <auto Function, class Returned, class... Parameters, std::size_t... Index>
  static Result call(const Target& target, std::span<const Argument> arguments, std::index_sequence<Index...> /*all*/) {
    if constexpr (std::is_void_v<Returned>) {
      Function(target, std::get<Parameters>(arguments[Index])...);
      return {};
    } else {
      return Function(target, std::get<Parameters>(arguments[Index])...);
    }
  }

  void add(std::string_view schema, std::vector<Argument> parameters, const Result& result,
           decltype(Op::call) function);

  std::vector<Op> ops_;
  std::vector<Kernel> metal_;
  std::vector<Kernel> cuda_;
};

const Registry& registry();

}  // namespace tinsmith::ops
