// A tensor as the host code of every back end receives it. Host only.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/types.h"

namespace tinsmith {

inline constexpr u64 kWideBytes = 16;

struct Operand {
  void* handle = nullptr;  // an address on the CPU and on CUDA; a tensor handle on Metal
  u64 address = 0;         // what alignment is judged by: on Metal, the byte offset into the buffer
  u64 count = 0;
  int type = kFloat32;
  Layout layout{};

  [[nodiscard]] bool strided() const { return layout.rank != 0; }
  [[nodiscard]] bool wide() const { return !strided() && address % kWideBytes == 0; }
};

// What a call's `work()` tells cpu::run, which shares the items among threads.
struct Work {
  const char* op;  // what the launch is counted under
  u64 items;
  u64 item_size;  // in elements
};

constexpr u64 divide_up(u64 count, u64 size) { return (count + size - 1) / size; }

constexpr int element_bytes(int type) { return type == kFloat32 ? 4 : 2; }

const char* type_name(int type);

// Merges the axes that can be merged. Takes torch's order, outermost first; throws if more than kMaxRank remain.
Layout make_layout(std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides);

}  // namespace tinsmith
