// Rows of weights that stay in their file. src/tinsmith/models/deferring.py is the other half.
#include "disk/row_file.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "torch/handles.h"
#include "torch/tensor.h"

namespace tinsmith::binding {
namespace {

struct OpenRowFile : disk::RowFile {
  static constexpr const char* kClosed = "the file of the weights has been closed";
  using RowFile::RowFile;
};

// The caller keeps its own descriptor. `path` is for messages.
Handle open(std::int64_t file, const std::string& path) {
  disk::Descriptor own(fcntl(static_cast<int>(file), F_DUPFD_CLOEXEC, 0));
  if (!own) disk::fail("open", path, errno);
  return Handles<OpenRowFile>::add(std::make_shared<OpenRowFile>(std::move(own), path));
}

// The matrix at `offset` has `count` rows like those of `into`, which has one for each index.
void gather(Handle handle, std::int64_t offset, std::int64_t count, const Tensor& indices, const Tensor& into) {
  if (!indices.is_cpu() || !indices.is_contiguous() || indices.scalar_type() != ScalarType::Long || !into.is_cpu() ||
      !into.is_contiguous() || into.dim() == 0 || into.size(0) != indices.numel() || offset < 0 || count < 0) {
    throw std::invalid_argument("tinsmith: rows are read by int64 indices into as many contiguous rows, on the CPU");
  }
  if (into.numel() == 0) return;
  const auto wanted = static_cast<std::size_t>(indices.numel());
  const std::size_t bytes = static_cast<std::size_t>(into.numel()) * into.element_size();
  const disk::StoredRows rows{static_cast<std::uint64_t>(offset), static_cast<std::uint64_t>(count), bytes / wanted};
  Handles<OpenRowFile>::find(handle)->gather(rows, {static_cast<const std::int64_t*>(indices.data_ptr()), wanted},
                                             {static_cast<std::byte*>(into.data_ptr()), bytes}, torch_threads);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("_rows_open(int file, str path) -> int");
  library.def("_rows_gather(int file, int offset, int count, Tensor indices, Tensor(a!) into) -> ()");
  library.def("_rows_close(int file) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_rows_open", TORCH_BOX(&open));
  library.impl("_rows_close", TORCH_BOX(&Handles<OpenRowFile>::close));
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CPU, library) { library.impl("_rows_gather", TORCH_BOX(&gather)); }

}  // namespace tinsmith::binding
