#include "torch/ports.h"

#include <stdexcept>
#include <utility>

namespace tinsmith::binding {
namespace {

replay::Layout flat(const replay::Layout& layout) { return {{layout.span()}, {1}}; }

// The same memory, which this tensor does not keep from being freed.
Owned borrowed(AtenTensorHandle tensor, const replay::Layout& layout) {
  const Kind kind = kind_of(tensor);
  const replay::Layout all = flat(layout);
  if (layout.span() == 0) return allocate(all, kind);
  return made_by(aoti_torch_create_tensor_from_blob, asked(aoti_torch_get_data_ptr, tensor), 1, all.sizes.data(),
                 all.strides.data(), 0, kind.dtype, kind.device_type, kind.device_index);
}

}  // namespace

Ports::Ports(std::shared_ptr<const Player> player, std::span<const AtenTensorHandle> inputs, std::size_t moving)
    : player_(std::move(player)) {
  const replay::Tape& tape = player_->tape();
  if (moving > inputs.size() || inputs.size() != tape.inputs)
    throw std::invalid_argument("tinsmith: a graph needs another number of inputs");
  std::vector<AtenTensorHandle> bound(inputs.begin(), inputs.end());
  std::vector<Owned> places;
  for (std::size_t index = 0; index < moving; ++index) {
    places.push_back(allocate(tape.buffers[index].layout, player_->kind(index)));
    bound[index] = places.back().get();
    inputs_.push_back(borrowed(bound[index], tape.buffers[index].layout));
  }
  const std::vector<Owned> outputs = player_->play(bound);
  for (std::size_t index = 0; index < outputs.size(); ++index)
    outputs_.push_back(borrowed(outputs[index].get(), tape.views[tape.outputs[index]].layout));
}

void Ports::copy_in(std::span<const AtenTensorHandle> moving) const {
  if (moving.size() != inputs_.size()) throw std::invalid_argument("tinsmith: a graph needs another number of inputs");
  for (std::size_t index = 0; index < moving.size(); ++index) {
    player_->check(moving[index], index);
    const Owned source = view_of(moving[index], flat(player_->tape().buffers[index].layout));
    succeed(aoti_torch_copy_(inputs_[index].get(), source.get(), 0));
  }
}

std::vector<Owned> Ports::copy_out() const {
  const replay::Tape& tape = player_->tape();
  std::vector<Owned> copies;
  for (std::size_t index = 0; index < outputs_.size(); ++index) {
    const replay::Layout& layout = tape.views[tape.outputs[index]].layout;
    const Owned copy = allocate(flat(layout), kind_of(outputs_[index].get()));
    succeed(aoti_torch_copy_(copy.get(), outputs_[index].get(), 0));
    copies.push_back(view_of(copy.get(), layout));
  }
  return copies;
}

}  // namespace tinsmith::binding
