// Tapes and their graphs, as ops. src/tinsmith/replay/tape.py and graphs.py are the other half.
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "torch/handles.h"
#include "torch/player.h"
#include "torch/ports.h"

namespace tinsmith::binding {
namespace {

using Tensors = std::vector<Tensor>;

std::vector<AtenTensorHandle> handles_of(const Tensors& tensors) {
  std::vector<AtenTensorHandle> handles;
  handles.reserve(tensors.size());
  for (const Tensor& tensor : tensors) handles.push_back(tensor.get());
  return handles;
}

Tensors returned(std::vector<Owned> owned) {
  Tensors tensors;
  tensors.reserve(owned.size());
  for (Owned& each : owned) tensors.emplace_back(each.release());
  return tensors;
}

std::int64_t fingerprint(const Tensors& tensors) {
  std::vector<replay::Placed> placed;
  placed.reserve(tensors.size());
  for (AtenTensorHandle tensor : handles_of(tensors)) {
    const Kind kind = kind_of(tensor);
    const auto size = static_cast<replay::Word>(aoti_torch_dtype_element_size(kind.dtype));
    const replay::Word offset = asked(aoti_torch_get_storage_offset, tensor);
    const auto address = reinterpret_cast<std::uintptr_t>(asked(aoti_torch_get_data_ptr, tensor));
    placed.push_back({sizes_of(tensor), strides_of(tensor), kind.dtype,
                      replay::Word{kind.device_type} * 256 + kind.device_index, size,
                      address - static_cast<std::uintptr_t>(offset * size), offset});
  }
  return static_cast<std::int64_t>(replay::fingerprint(placed));
}

Handle open_tape(const std::vector<std::int64_t>& words, const std::vector<std::string>& texts,
                 const Tensors& constants, std::int64_t twin) {
  return Handles<Player>::add(std::make_shared<Player>(words, texts, constants, twin));
}

// With copies of the first `moving` inputs.
std::int64_t peak_bytes(Handle handle, std::int64_t moving) {
  const auto player = Handles<Player>::find(handle);
  std::int64_t bytes = player->tape().peak_bytes;
  for (std::size_t index = 0; std::cmp_less(index, moving); ++index) bytes += player->tape().buffers.at(index).bytes();
  return bytes;
}

Tensors play(Handle tape, const Tensors& inputs) {
  return returned(Handles<Player>::find(tape)->play(handles_of(inputs)));
}

Handle capture(Handle tape, const Tensors& inputs, std::int64_t moving) {
  return Handles<Ports>::add(
      std::make_shared<Ports>(Handles<Player>::find(tape), handles_of(inputs), static_cast<std::size_t>(moving)));
}

void copy_in(Handle ports, const Tensors& moving) { Handles<Ports>::find(ports)->copy_in(handles_of(moving)); }

Tensors copy_out(Handle ports) { return returned(Handles<Ports>::find(ports)->copy_out()); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("_fingerprint(Tensor[] tensors) -> int");
  library.def("_tape_open(int[] words, str[] texts, Tensor[] constants, int twin) -> int");
  library.def("_tape_peak_bytes(int tape, int moving) -> int");
  library.def("_tape_play(int tape, Tensor[] inputs) -> Tensor[]");
  library.def("_tape_close(int tape) -> ()");
  library.def("_ports_open(int tape, Tensor[] inputs, int moving) -> int");
  library.def("_ports_copy_in(int ports, Tensor[] moving) -> ()");
  library.def("_ports_copy_out(int ports) -> Tensor[]");
  library.def("_ports_close(int ports) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_fingerprint", TORCH_BOX(&fingerprint));
  library.impl("_tape_open", TORCH_BOX(&open_tape));
  library.impl("_tape_peak_bytes", TORCH_BOX(&peak_bytes));
  library.impl("_tape_play", TORCH_BOX(&play));
  library.impl("_tape_close", TORCH_BOX(&Handles<Player>::close));
  library.impl("_ports_open", TORCH_BOX(&capture));
  library.impl("_ports_copy_in", TORCH_BOX(&copy_in));
  library.impl("_ports_copy_out", TORCH_BOX(&copy_out));
  library.impl("_ports_close", TORCH_BOX(&Handles<Ports>::close));
}

}  // namespace tinsmith::binding
