// What an op's launch code needs from a GPU. Metal (torch/metal_device.h) and CUDA (gpu/cuda/device.h) provide it.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "gpu/kernel.h"

namespace tinsmith::gpu {

// An elementwise dispatch covers at most this many elements: about 10 ms on an M1, well inside macOS's watchdog.
inline constexpr u64 kSliceElements = u64{1} << 26;

// Dispatches of one kernel that do not depend on each other. Metal encodes each by itself; CUDA runs many in a launch.
class Batch {
 public:
  template <class Shared>
  explicit Batch(const Shared& shared) {
    append(shared_, shared);
  }

  // `buffers` are Operand::handle values, one for each of the kernel's slots. A dispatch of no groups is dropped.
  template <class Item>
  void add(std::initializer_list<void*> buffers, const Item& item, u64 groups) {
    if (groups == 0) return;
    if (groups > kMostGroups) throw std::invalid_argument("tinsmith: a dispatch is too large and must be sliced");
    buffers_.insert(buffers_.end(), buffers);
    append(items_, item);
    groups_.push_back(static_cast<u32>(groups));
  }

  [[nodiscard]] std::size_t size() const { return groups_.size(); }
  [[nodiscard]] std::span<const std::byte> shared() const { return shared_; }
  [[nodiscard]] std::span<void* const> buffers(std::size_t index) const { return part(buffers_, index); }
  [[nodiscard]] std::span<const std::byte> item(std::size_t index) const { return part(items_, index); }
  [[nodiscard]] u32 groups(std::size_t index) const { return groups_[index]; }

 private:
  // Metal counts a grid in threads, of which a group has up to 256 and an axis fewer than 2^31.
  static constexpr u64 kMostGroups = (u64{1} << 23) - 1;

  template <class Value>
  static void append(std::vector<std::byte>& bytes, const Value& value) {
    static_assert(std::is_trivially_copyable_v<Value> && sizeof(Value) % 8 == 0);
    bytes.resize(bytes.size() + sizeof value);
    std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
  }

  template <class Value>
  [[nodiscard]] std::span<const Value> part(const std::vector<Value>& all, std::size_t index) const {
    const std::size_t each = all.size() / size();
    return std::span(all).subspan(index * each, each);
  }

  std::vector<std::byte> shared_;
  std::vector<void*> buffers_;
  std::vector<std::byte> items_;
  std::vector<u32> groups_;
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual Dialect dialect() const = 0;

  // Whether kernels may use gpu/kernels/matrix_dialect.h.
  [[nodiscard]] virtual bool multiplies_matrices() const { return true; }

  // Whether it has the warpgroups of gpu/kernels/warpgroup_dialect.h.
  [[nodiscard]] virtual bool has_warpgroups() const { return false; }

  // Compiles the kernel at its first use, queues the batch behind earlier work and returns. Throws
  // std::runtime_error, with the compiler's log, if that fails.
  void launch(const Kernel& kernel, const Batch& batch);

 private:
  virtual void enqueue(const Kernel& kernel, const Batch& batch) = 0;
};

}  // namespace tinsmith::gpu
