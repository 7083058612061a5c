// Optimizer state on disk.
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "disk/claim.h"
#include "disk/heap.h"
#include "disk/page_unmapper.h"
#include "disk/stream.h"
#include "torch/handles.h"
#include "torch/tensor.h"

namespace tinsmith::binding {
namespace {

using Integers = std::vector<std::int64_t>;
using Tensors = std::vector<Tensor>;

struct Store {
  static constexpr const char* kClosed = "the file of the optimizer's state has been closed";
  Store(const std::string& folder, int rank) : claim(folder, rank), heap(std::make_shared<disk::Heap>(claim.file())) {}

  disk::Stream& streaming() const {
    if (!stream) throw std::logic_error("tinsmith: the offloaded state has no buffer yet");
    return *stream;
  }

  disk::Claim claim;
  std::shared_ptr<disk::Heap> heap;
  std::optional<disk::PageUnmapper> unmapper;  // while the mapping is lent out
  Tensor buffer;
  std::unique_ptr<disk::Stream> stream;
};

std::shared_ptr<Store> store_of(Handle handle) { return Handles<Store>::find(handle); }

Handle open(const std::string& folder, std::int64_t rank) {
  return Handles<Store>::add(std::make_shared<Store>(folder, static_cast<int>(rank)));
}

std::string path(Handle handle) { return store_of(handle)->claim.file()->path().string(); }

void reserve(Handle handle, const Integers& sizes) {
  store_of(handle)->heap->reserve(std::vector<std::size_t>(sizes.begin(), sizes.end()));
}

Tensor allocate(Handle handle, std::int64_t bytes) {
  const std::shared_ptr<std::byte> memory = store_of(handle)->heap->allocate(bytes);
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(memory.get(), {bytes}, {1}, cpu, ScalarType::Byte, [memory](void*) {});
}

bool holds(Handle handle, const Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && store_of(handle)->heap->contains(tensor.data_ptr());
}

void lend(Handle handle) {
  const auto store = store_of(handle);
  if (!store->unmapper) store->unmapper.emplace(*store->heap);
}

// Returns the most bytes that a piece may have.
std::int64_t attach(Handle handle, const Tensor& buffer) {
  if (!buffer.is_cpu() || !buffer.is_contiguous() || buffer.scalar_type() != ScalarType::Byte) {
    throw std::invalid_argument("tinsmith offload_attach: the buffer must be contiguous bytes on the CPU");
  }
  const auto store = store_of(handle);
  if (store->stream) store->stream->end();
  const std::span bytes(static_cast<std::byte*>(buffer.data_ptr()), buffer.numel());
  store->stream = std::make_unique<disk::Stream>(*store->claim.file(), bytes);
  store->buffer = buffer;
  return static_cast<std::int64_t>(store->streaming().piece_bytes());
}

disk::Piece piece_of(const Store& store, std::span<const Tensor> parts) {
  disk::Piece piece;
  for (const Tensor& part : parts) {
    if (!part.is_cpu() || !part.is_contiguous()) throw std::invalid_argument("tinsmith: this state is not offloaded");
    piece.push_back(store.heap->range_of(part.data_ptr(), part.numel() * part.element_size()));
  }
  return piece;
}

// Each piece takes as many of the parts as its count says.
void begin(Handle handle, const Tensors& parts, const Integers& counts, bool guessed) {
  const auto store = store_of(handle);
  if (store->unmapper) {
    store->unmapper.reset();
    store->heap->settle();
  }
  std::vector<disk::Piece> pieces;
  std::span rest(parts);
  for (const std::size_t count : counts) {
    if (count > rest.size()) throw std::invalid_argument("tinsmith: the pieces have more parts than were given");
    pieces.push_back(piece_of(*store, rest.first(count)));
    rest = rest.subspan(count);
  }
  store->streaming().begin(std::move(pieces), guessed ? disk::Order::kGuessed : disk::Order::kExact);
}

// Returns where in the buffer each part starts, and then where the last one ends.
Integers acquire(Handle handle, const Tensors& parts) {
  const auto store = store_of(handle);
  const disk::Piece piece = piece_of(*store, parts);
  Integers bounds{store->streaming().acquire(piece).data() - static_cast<std::byte*>(store->buffer.data_ptr())};
  for (const disk::Range& range : piece) bounds.push_back(bounds.back() + static_cast<std::int64_t>(range.bytes));
  return bounds;
}

void release(Handle handle) { store_of(handle)->streaming().release(); }

void end(Handle handle) { store_of(handle)->streaming().end(); }

// Bytes read, bytes written, pieces that were not foreseen, whether transfers are direct, and whether the disk is
// memory.
Integers report(Handle handle) {
  const auto store = store_of(handle);
  const disk::File& file = *store->claim.file();
  const disk::Traffic all = store->stream ? store->stream->traffic() : disk::Traffic{};
  return {static_cast<std::int64_t>(all.bytes_read), static_cast<std::int64_t>(all.bytes_written),
          static_cast<std::int64_t>(all.surprises), file.is_direct() ? 1 : 0, file.is_in_memory() ? 1 : 0};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("_offload_open(str folder, int rank) -> int");
  library.def("_offload_close(int store) -> ()");
  library.def("_offload_path(int store) -> str");
  library.def("_offload_reserve(int store, int[] sizes) -> ()");
  library.def("_offload_allocate(int store, int bytes) -> Tensor");
  library.def("_offload_holds(int store, Tensor tensor) -> bool");
  library.def("_offload_lend(int store) -> ()");
  library.def("_offload_attach(int store, Tensor buffer) -> int");
  library.def("_offload_begin(int store, Tensor[] parts, int[] counts, bool guessed) -> ()");
  library.def("_offload_acquire(int store, Tensor[] parts) -> int[]");
  library.def("_offload_release(int store) -> ()");
  library.def("_offload_end(int store) -> ()");
  library.def("_offload_report(int store) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_offload_open", TORCH_BOX(&open));
  library.impl("_offload_close", TORCH_BOX(&Handles<Store>::close));
  library.impl("_offload_path", TORCH_BOX(&path));
  library.impl("_offload_reserve", TORCH_BOX(&reserve));
  library.impl("_offload_allocate", TORCH_BOX(&allocate));
  library.impl("_offload_holds", TORCH_BOX(&holds));
  library.impl("_offload_lend", TORCH_BOX(&lend));
  library.impl("_offload_attach", TORCH_BOX(&attach));
  library.impl("_offload_begin", TORCH_BOX(&begin));
  library.impl("_offload_acquire", TORCH_BOX(&acquire));
  library.impl("_offload_release", TORCH_BOX(&release));
  library.impl("_offload_end", TORCH_BOX(&end));
  library.impl("_offload_report", TORCH_BOX(&report));
}

}  // namespace tinsmith::binding
