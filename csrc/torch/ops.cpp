// Makes every op of the registry a torch op: unboxes its arguments, and gives it the device that they are on.
#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "dispatch/registry.h"
#include "torch/launch.h"
#include "torch/tensor.h"

namespace tinsmith::binding {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

// An optimizer's step has thousands of tensors, so they are described through torch's C interface, which spares the
// conversions of its C++ one.
template <class Value>
Value get(AOTITorchError (*getter)(AtenTensorHandle, Value*), const Tensor& tensor) {
  Value value{};
  if (getter(tensor.get(), &value) != AOTI_TORCH_SUCCESS)
    throw std::invalid_argument("tinsmith: a tensor must be dense");
  return value;
}

// One call's arguments. The constructor owns all of the stack before anything looks at a tensor, so none can leak.
class Call {
 public:
  Call(const ops::Op& op, const StableIValue* stack) : op_(op), arguments_(op.parameters) {
    tensors_.reserve(arguments_.size());
    if (op.emulate) emulate_ = to<bool>(stack[*op.emulate]);
    for (std::size_t index = 0; index < arguments_.size(); ++index) {
      const StableIValue boxed = stack[op.emulate && index >= *op.emulate ? index + 1 : index];
      std::visit([&](auto& argument) { take(argument, boxed); }, arguments_[index]);
    }
  }

  ops::Result run() {
    const Kind leader = kind_of(tensors_.at(leader_.value_or(0)).first.get());
    for (auto& [tensor, view] : tensors_) describe(*view, tensor, leader, is_metal(leader, emulate_));
    return launch(op_, arguments_, leader, emulate_);
  }

 private:
  template <class Plain>
  static void take(Plain& argument, StableIValue boxed) {
    argument = to<Plain>(boxed);
  }

  void take(ops::Tensor& view, StableIValue boxed) {
    if (!leader_) leader_ = tensors_.size();
    tensors_.emplace_back(to<Tensor>(boxed), &view);
  }

  void take(std::optional<ops::Tensor>& view, StableIValue boxed) {
    if (auto tensor = to<std::optional<Tensor>>(boxed)) tensors_.emplace_back(std::move(*tensor), &view.emplace());
  }

  void take(std::vector<ops::Tensor>& views, StableIValue boxed) {
    auto list = to<std::vector<Tensor>>(boxed);
    views.resize(list.size());
    tensors_.reserve(tensors_.size() + list.size() + arguments_.size());
    for (std::size_t index = 0; index < list.size(); ++index)
      tensors_.emplace_back(std::move(list[index]), &views[index]);
  }

  static void describe(ops::Tensor& view, const Tensor& tensor, const Kind& leader, bool metal) {
    const Kind kind = kind_of(tensor.get());
    const auto sizes = tensor.sizes();
    view.sizes = {sizes.data(), sizes.size()};
    view.strides = {get(aoti_torch_get_strides, tensor), sizes.size()};
    view.numel = tensor.numel();
    describe_dtype(view, kind.dtype);
    view.contiguous = tensor.is_contiguous();
    view.on_target = kind.shares_device(leader);
    if (!view.on_target) return;
    if (metal) {
      // An MPS tensor's data pointer is no address. Its buffer is aligned, so only the offset into that matters.
      view.handle = tensor.get();
      view.address = static_cast<u64>(tensor.storage_offset()) * view.element_size;
    } else {
      view.handle = tensor.data_ptr();
      view.address = reinterpret_cast<std::uintptr_t>(view.handle);
    }
  }

  const ops::Op& op_;
  std::vector<ops::Argument> arguments_;
  std::vector<std::pair<Tensor, ops::Tensor*>> tensors_;  // each with its view among the arguments
  std::optional<std::size_t> leader_;                     // the first plain Tensor
  bool emulate_ = false;
};

void run_boxed(std::size_t index, StableIValue* stack) {
  const ops::Result result = Call(ops::registry().ops()[index], stack).run();
  if (const auto* const number = std::get_if<std::int64_t>(&result)) stack[0] = from(*number);
  if (const auto* const numbers = std::get_if<std::vector<std::int64_t>>(&result)) stack[0] = from(*numbers);
}

// torch calls a bare function, which cannot be told its op. So each place in the registry has a function of its own.
constexpr std::size_t kMostOps = 128;

template <std::size_t Index>
void boxed(StableIValue* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  run_boxed(Index, stack);
}

template <std::size_t... Index>
constexpr auto boxed_functions(std::index_sequence<Index...> /*all*/) {
  return std::array{&boxed<Index>...};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  for (const ops::Op& op : ops::registry().ops()) library.def(std::string(op.schema).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  constexpr auto kFunctions = boxed_functions(std::make_index_sequence<kMostOps>());
  std::size_t index = 0;
  for (const ops::Op& op : ops::registry().ops()) library.impl(std::string(op.name).c_str(), kFunctions.at(index++));
}

}  // namespace tinsmith::binding
