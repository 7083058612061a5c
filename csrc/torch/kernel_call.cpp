#include "torch/kernel_call.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <variant>

#include "torch/launch.h"

namespace tinsmith::binding {
namespace {

using replay::Value;

// Fills an op's parameters from a tape's values.
struct Unpacker {
  const replay::Tape& tape;
  std::span<const Kind> kinds;
  std::vector<const replay::View*> views;

  static void take(std::int64_t& number, const Value& value) { number = value.word; }
  static void take(bool& flag, const Value& value) { flag = value.word != 0; }
  static void take(double& number, const Value& value) { number = std::bit_cast<double>(value.word); }

  void take(ops::Tensor& tensor, const Value& value) {
    if (value.kind != Value::Kind::kView) throw std::invalid_argument("tinsmith: an operand on a tape is no tensor");
    const replay::View& view = *views.emplace_back(&tape.views[static_cast<std::size_t>(value.word)]);
    tensor.sizes = view.layout.sizes;
    tensor.strides = view.layout.strides;
    tensor.numel = view.layout.count();
    tensor.contiguous = view.layout.is_contiguous();
    describe_dtype(tensor, kind_of(view).dtype);
  }

  template <class Item>
  void take(std::optional<Item>& optional, const Value& value) {
    if (value.kind == Value::Kind::kPresent) take(optional.emplace(), value.items[0]);
  }

  template <class Item>
  void take(std::vector<Item>& list, const Value& value) {
    for (const Value& item : value.items) take(list.emplace_back(), item);
  }

  [[nodiscard]] const Kind& kind_of(const replay::View& view) const { return kinds[tape.buffers[view.buffer].like]; }
};

template <class Visit>
void each_tensor(std::span<ops::Argument> arguments, const Visit& visit) {
  for (ops::Argument& argument : arguments) {
    if (auto* const plain = std::get_if<ops::Tensor>(&argument)) visit(*plain);
    if (auto* const optional = std::get_if<std::optional<ops::Tensor>>(&argument); optional && *optional)
      visit(**optional);
    if (auto* const list = std::get_if<std::vector<ops::Tensor>>(&argument)) std::ranges::for_each(*list, visit);
  }
}

}  // namespace

std::optional<KernelCall> KernelCall::of(const replay::Tape& tape, const replay::Call& call, std::string_view name,
                                         std::span<const Kind> kinds) {
  constexpr std::string_view kOurs = "tinsmith::";
  const auto ops = ops::registry().ops();
  if (call.kind == replay::Call::Kind::kPython || !name.starts_with(kOurs)) return std::nullopt;
  const auto op = std::ranges::find(ops, name.substr(kOurs.size()), &ops::Op::name);
  if (op == ops.end()) return std::nullopt;

  KernelCall made;
  made.op_ = &*op;
  made.arguments_ = op->parameters;
  const std::size_t emulate = op->emulate.value_or(op->parameters.size());
  made.emulate_ = op->emulate && call.arguments.at(emulate).word != 0;
  Unpacker unpacker{tape, kinds, {}};
  std::optional<Kind> leader;
  for (std::size_t index = 0; index < made.arguments_.size(); ++index) {
    const Value& value = call.arguments.at(index >= emulate ? index + 1 : index);
    std::visit([&](auto& argument) { unpacker.take(argument, value); }, made.arguments_[index]);
    if (!leader && std::holds_alternative<ops::Tensor>(made.arguments_[index]))
      leader = unpacker.kind_of(*unpacker.views.back());
  }
  made.kind_ = leader.value_or(Kind{});
  made.views_ = unpacker.views;
  auto view = made.views_.begin();
  each_tensor(made.arguments_,
              [&](ops::Tensor& tensor) { tensor.on_target = unpacker.kind_of(**view++).shares_device(made.kind_); });
  return made;
}

void KernelCall::run(std::span<const AtenTensorHandle> buffers) const {
  std::vector<ops::Argument> arguments = arguments_;
  std::vector<Owned> for_metal;
  const bool metal = is_metal(kind_, emulate_);
  auto next = views_.begin();
  each_tensor(arguments, [&](ops::Tensor& tensor) {
    const auto& [buffer, offset, layout] = **next++;
    if (!tensor.on_target) return;
    if (metal) {
      tensor.handle = for_metal.emplace_back(view_of(buffers[buffer], layout, offset)).get();
      const replay::Word first = asked(aoti_torch_get_storage_offset, buffers[buffer]) + offset;
      tensor.address = static_cast<u64>(first) * tensor.element_size;
    } else if (tensor.numel != 0) {
      auto* const start = static_cast<std::byte*>(asked(aoti_torch_get_data_ptr, buffers[buffer]));
      tensor.handle = start == nullptr ? nullptr : start + static_cast<u64>(offset) * tensor.element_size;
      tensor.address = reinterpret_cast<std::uintptr_t>(tensor.handle);
    }
  });
  launch(*op_, arguments, kind_, emulate_);
}

}  // namespace tinsmith::binding
