// Frozen weights that are read from disk ahead of their use. src/tinsmith/nn/weight_stream.py is the other half.
#include "disk/weight_stream.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "torch/handles.h"
#include "torch/tensor.h"

namespace tinsmith::binding {
namespace {

using Integers = std::vector<std::int64_t>;

constexpr std::size_t kExtentFields = 6;

struct Weights {
  static constexpr const char* kClosed = "the files of the streamed weights have been closed";

  Weights(std::vector<std::unique_ptr<disk::File>> files, const std::vector<disk::Block>& blocks, Tensor memory,
          std::size_t slots)
      : ring(std::move(memory)), stream(std::move(files), blocks, std::span(start(), ring.numel()), slots) {}

  [[nodiscard]] std::byte* start() const { return static_cast<std::byte*>(ring.data_ptr()); }

  Tensor ring;
  disk::WeightStream stream;
};

bool is_bytes(const Tensor& tensor) {
  return tensor.dim() == 1 && tensor.is_contiguous() && tensor.scalar_type() == ScalarType::Byte;
}

// The caller keeps its descriptors. An extent is six numbers: its block, and then the fields of disk::Extent.
Handle open(const Integers& descriptors, const std::vector<std::string>& paths, const Integers& extents,
            const Tensor& ring, std::int64_t slots) {
  if (descriptors.size() != paths.size() || extents.size() % kExtentFields != 0 || slots < 1 || !ring.is_cpu() ||
      !is_bytes(ring) || std::ranges::any_of(extents, [](std::int64_t field) { return field < 0; })) {
    throw std::invalid_argument("tinsmith: a stream takes files, whole extents, bytes on the CPU and a slot");
  }
  std::vector<std::unique_ptr<disk::File>> files;
  files.reserve(paths.size());
  for (std::size_t index = 0; index < paths.size(); ++index) {
    files.push_back(disk::reopen(static_cast<int>(descriptors[index]), paths[index]));
  }
  const std::vector<std::size_t> fields(extents.begin(), extents.end());
  std::vector<disk::Block> blocks;
  for (std::span rest(fields); !rest.empty(); rest = rest.subspan(kExtentFields)) {
    blocks.resize(std::max(blocks.size(), rest[0] + 1));
    blocks[rest[0]].push_back({rest[1], rest[2], rest[3], rest[4], rest[5]});
  }
  return Handles<Weights>::add(std::make_shared<Weights>(std::move(files), blocks, ring, slots));
}

bool visit(Handle handle, std::int64_t block, bool trains, bool backward) {
  const disk::Pass forward = trains ? disk::Pass::kForward : disk::Pass::kInference;
  const disk::Visit visit{static_cast<std::size_t>(block), backward ? disk::Pass::kBackward : forward};
  return Handles<Weights>::find(handle)->stream.visit(visit);
}

// Each copy is complete when it returns, on CUDA's current stream too, so the ring can be filled again at once.
void deliver(Handle handle, std::vector<Tensor> into) {
  if (!std::ranges::all_of(into, is_bytes)) throw std::invalid_argument("tinsmith: a block is delivered into bytes");
  const auto weights = Handles<Weights>::find(handle);
  weights->stream.deliver([&](const disk::Extent& piece, std::span<const std::byte> bytes) {
    Tensor target =
        torch::stable::narrow(into.at(piece.tensor), 0, static_cast<std::int64_t>(piece.place), std::ssize(bytes));
    torch::stable::copy_(
        target, torch::stable::narrow(weights->ring, 0, bytes.data() - weights->start(), std::ssize(bytes)), false);
  });
}

// Bytes read, and blocks that were not foreseen.
Integers report(Handle handle) {
  const disk::Traffic traffic = Handles<Weights>::find(handle)->stream.traffic();
  return {static_cast<std::int64_t>(traffic.bytes_read), static_cast<std::int64_t>(traffic.surprises)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("_weights_open(int[] descriptors, str[] paths, int[] extents, Tensor ring, int slots) -> int");
  library.def("_weights_close(int stream) -> ()");
  library.def("_weights_visit(int stream, int block, bool trains, bool backward) -> bool");
  library.def("_weights_deliver(int stream, Tensor(a!)[] into) -> ()");
  library.def("_weights_report(int stream) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_weights_open", TORCH_BOX(&open));
  library.impl("_weights_close", TORCH_BOX(&Handles<Weights>::close));
  library.impl("_weights_visit", TORCH_BOX(&visit));
  library.impl("_weights_deliver", TORCH_BOX(&deliver));
  library.impl("_weights_report", TORCH_BOX(&report));
}

}  // namespace tinsmith::binding
