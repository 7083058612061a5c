#include "torch/player.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <stdexcept>
#include <utility>

#include "torch/shims.h"

namespace tinsmith::binding {
namespace {

using replay::Call;
using replay::Value;
using replay::Word;
using torch::stable::detail::from;
using torch::stable::detail::to;

Owned owned(StableIValue boxed) { return Owned(to<AtenTensorHandle>(boxed)); }

StableIValue buffers_away(Owned tensor) { return reinterpret_cast<StableIValue>(tensor.release()); }

double real(const Value& value) { return std::bit_cast<double>(value.word); }

std::int32_t memory_format(Word place) {
  static const std::array formats = {
      aoti_torch_memory_format_contiguous_format(), aoti_torch_memory_format_preserve_format(),
      aoti_torch_memory_format_channels_last(), aoti_torch_memory_format_channels_last_3d()};
  return formats.at(static_cast<std::size_t>(place));
}

}  // namespace

// One replay, with its buffers.
class Player::Pass {
 public:
  Pass(const Player& player, std::span<const AtenTensorHandle> inputs)
      : player_(player), tape_(player.tape_), buffers_(inputs.begin(), inputs.end()), made_(tape_.buffers.size()) {
    for (const Tensor& constant : player.constants_) buffers_.push_back(constant.get());
    buffers_.resize(made_.size());
  }

  std::vector<Owned> run() {
    for (std::size_t place = 0; place < tape_.calls.size(); ++place) {
      const Call& call = tape_.calls[place];
      try {
        perform(call, place);
      } catch (const TorchError&) {
        if (call.kind != Call::Kind::kPython) call_python(call, place);  // which then has torch's own error to raise
        throw;
      }
      for (const std::size_t buffer : call.spent) made_[buffer].reset();
    }
    std::vector<Owned> outputs;
    outputs.reserve(tape_.outputs.size());
    for (const std::size_t output : tape_.outputs) outputs.push_back(view(output));
    return outputs;
  }

 private:
  void perform(const Call& call, std::size_t place) {
    if (const auto& kernel = player_.kernels_[place]) return kernel->run(buffers_);
    if (call.allocates()) make(static_cast<std::size_t>(call.results[0]));
    switch (call.kind) {
      case Call::Kind::kAllocate:
        break;
      case Call::Kind::kAdd:
        keep(call, 0,
             made_by(aoti_torch_aten_subtract_Tensor, operand(call, 0).get(), operand(call, 1).get(),
                     -real(call.arguments.at(2))));
        break;
      case Call::Kind::kAddmm:
      case Call::Kind::kMm:
      case Call::Kind::kBmm:
        multiply(call);
        break;
      case Call::Kind::kPython:
        call_python(call, place);
        break;
      default:
        dispatch(call);
    }
  }

  void multiply(const Call& call) {
    const Owned output = output_of(call);
    const Owned first = operand(call, 0);
    const Owned second = operand(call, 1);
    const Products& products = products_on(asked(aoti_torch_get_device_type, output.get()));
    if (call.kind == Call::Kind::kAddmm) {
      succeed(products.addmm(output.get(), first.get(), second.get(), operand(call, 2).get(),
                             real(call.arguments.at(3)), real(call.arguments.at(4))));
    } else {
      succeed((call.kind == Call::Kind::kMm ? products.mm : products.bmm)(output.get(), first.get(), second.get()));
    }
  }

  // A buffer is only ever reached through views, so that of a donor serves as it is.
  void make(std::size_t buffer) {
    const replay::Buffer& wanted = tape_.buffers[buffer];
    store(buffer, wanted.donor ? std::move(made_[*wanted.donor]) : allocate(wanted.layout, player_.kind(buffer)));
  }

  [[nodiscard]] Owned output_of(const Call& call) const {
    if (call.results.empty()) return operand(call, call.arguments.size() - 1);
    const auto buffer = static_cast<std::size_t>(call.results[0]);
    return view_of(buffers_[buffer], tape_.buffers[buffer].layout);
  }

  void dispatch(const Call& call) {
    stack_.assign(std::max({call.arguments.size(), call.results.size(), std::size_t{1}}), 0);
    std::ranges::transform(call.arguments, stack_.begin(), [&](const Value& value) { return boxed(value); });
    succeed(torch_call_dispatcher(player_.texts_[call.name].c_str(), player_.texts_[call.overload].c_str(),
                                  stack_.data(), TORCH_ABI_VERSION));
    if (call.kind == Call::Kind::kDispatchWord) return;
    if (call.kind == Call::Kind::kDispatchList) stack_ = to<std::vector<StableIValue>>(stack_[0]);
    for (std::size_t index = 0; index < call.results.size(); ++index) keep(call, index, owned(stack_.at(index)));
  }

  // Python returns the results that are not dropped, or nothing after an error.
  void call_python(const Call& call, std::size_t place) {
    std::vector<StableIValue> tensors;
    tensors.reserve(call.views.size());
    for (const std::size_t index : call.views) tensors.push_back(buffers_away(view(index)));
    std::array stack = {from(player_.twin_), from(static_cast<std::int64_t>(place)), from(tensors)};
    succeed(torch_call_dispatcher("tinsmith::_call_twin", "", stack.data(), TORCH_ABI_VERSION));
    const auto results = to<std::optional<std::vector<StableIValue>>>(stack[0]);
    if (!results) throw TorchError();
    std::size_t taken = 0;
    for (std::size_t index = 0; index < call.results.size(); ++index) {
      if (call.results[index] != Call::kDropped) keep(call, index, owned(results->at(taken++)));
    }
  }

  void keep(const Call& call, std::size_t index, Owned result) {
    if (call.results.at(index) == Call::kDropped) return;
    const auto buffer = static_cast<std::size_t>(call.results[index]);
    if (!tape_.buffers[buffer].layout.matches(sizes_of(result.get()), strides_of(result.get())))
      throw std::runtime_error("tinsmith: " + player_.texts_[call.name] + " gave another shape than on its tape");
    store(buffer, std::move(result));
  }

  void store(std::size_t buffer, Owned tensor) {
    buffers_[buffer] = tensor.get();
    made_[buffer] = std::move(tensor);
  }

  [[nodiscard]] Owned view(std::size_t index) const {
    const auto& [buffer, offset, layout] = tape_.views[index];
    return view_of(buffers_[buffer], layout, offset);
  }

  [[nodiscard]] Owned operand(const Call& call, std::size_t index) const {
    const Value& value = call.arguments.at(index);
    if (value.kind != Value::Kind::kView) throw std::invalid_argument("tinsmith: an operand on a tape is no tensor");
    return view(static_cast<std::size_t>(value.word));
  }

  // The dispatcher takes over whatever the result owns.
  [[nodiscard]] StableIValue boxed(const Value& value) const {
    const auto index = static_cast<std::size_t>(value.word);
    switch (value.kind) {
      case Value::Kind::kView:
        return buffers_away(view(index));
      case Value::Kind::kText:
        return from(player_.texts_[index]);
      case Value::Kind::kDtypeOf:
        return from(player_.kinds_[index].dtype);
      case Value::Kind::kDeviceOf:
        return from(player_.constants_[index].device());
      case Value::Kind::kStrided:
        return from(aoti_torch_layout_strided());
      case Value::Kind::kMemoryFormat:
        return from(memory_format(value.word));
      case Value::Kind::kPresent:
        return from(std::optional(boxed(value.items[0])));
      case Value::Kind::kList: {
        std::vector<StableIValue> items;
        items.reserve(value.items.size());
        for (const Value& item : value.items) items.push_back(boxed(item));
        return from(items);
      }
      default:
        return from(value.word);
    }
  }

  const Player& player_;
  const replay::Tape& tape_;
  std::vector<AtenTensorHandle> buffers_;  // all that are there at the moment
  std::vector<Owned> made_;
  std::vector<StableIValue> stack_;
};

Player::Player(replay::Words words, std::vector<std::string> texts, std::vector<Tensor> constants, std::int64_t twin)
    : tape_(replay::read_tape(words, texts.size(), constants.size())),
      texts_(std::move(texts)),
      constants_(std::move(constants)),
      twin_(twin) {
  for (const Tensor& constant : constants_) kinds_.push_back(kind_of(constant.get()));
  for (std::size_t index = 0; index < constants_.size(); ++index) check(constants_[index].get(), tape_.inputs + index);
  for (const Call& call : tape_.calls) kernels_.push_back(KernelCall::of(tape_, call, texts_[call.name], kinds_));
}

std::vector<Owned> Player::play(std::span<const AtenTensorHandle> inputs) const {
  if (inputs.size() != tape_.inputs) throw std::invalid_argument("tinsmith: a tape needs another number of inputs");
  for (std::size_t index = 0; index < inputs.size(); ++index) check(inputs[index], index);
  return Pass(*this, inputs).run();
}

void Player::check(AtenTensorHandle tensor, std::size_t buffer) const {
  if (kind_of(tensor) != kind(buffer) || !tape_.buffers[buffer].layout.matches(sizes_of(tensor), strides_of(tensor)))
    throw std::invalid_argument("tinsmith: a tensor's layout, dtype or device is not the one on its tape");
}

}  // namespace tinsmith::binding
