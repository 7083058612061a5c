// What the launch plans of the ops that work row by row have in common.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>

#include "core/operand.h"
#include "core/rows.h"
#include "gpu/device.h"

namespace tinsmith::gpu {

inline constexpr std::array kTypes = {kFloat32, kBFloat16, kFloat16};

// An activation's type, and that of the weight or table beside it.
inline constexpr std::array<std::pair<int, int>, 5> kTypePairs = {
    {{kFloat32, kFloat32}, {kBFloat16, kBFloat16}, {kBFloat16, kFloat32}, {kFloat16, kFloat16}, {kFloat16, kFloat32}}};

// Whether the tensor's start, and any step by these numbers of elements, is aligned for wide access.
inline bool aligned(const Operand& tensor, std::initializer_list<u64> steps = {}) {
  const auto keeps = [&](u64 step) { return step * element_bytes(tensor.type) % kWideBytes == 0; };
  return tensor.count == 0 || (tensor.address % kWideBytes == 0 && std::ranges::all_of(steps, keeps));
}

// Calls `add(slice)` for each dispatch's part of `rows` rows that cost as much as `cost` elements each.
template <class Add>
void slice_rows(u64 rows, u64 cost, bool wide, const Add& add) {
  if (cost == 0) return;
  const u64 step = std::max<u64>(1, kSliceElements / cost);
  for (u64 first = 0; first < rows; first += step) {
    add(RowSlice{.first = first, .count = static_cast<u32>(std::min(step, rows - first)), .wide = wide ? 1U : 0U});
  }
}

// Launches a kernel in which each SIMD group does one of the work's items.
template <class Shared>
void launch_stretches(Device& device, Kernel kernel, const Shared& shared, const Work& work,
                      std::initializer_list<void*> buffers) {
  kernel.op = work.op;
  Batch batch(shared);
  // However short an item is, it takes a whole SIMD group.
  slice_rows(work.items, std::max<u64>(work.item_size, kRowThreads / kStretchItems), false,
             [&](const RowSlice& items) { batch.add(buffers, items, divide_up(items.count, kStretchItems)); });
  device.launch(kernel, batch);
}

}  // namespace tinsmith::gpu
