// Runs a call's kernel on the CPU's threads.
#pragma once

#include <algorithm>

#include "core/launch_counts.h"
#include "core/operand.h"
#include "cpu/kernel.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

inline constexpr u64 kLeastShare = 16384;  // elements; fewer are not worth waking a thread for

// For any call whose `work()` is a number of items that do not depend on each other.
template <class Call>
void run(const Call& call, const ParallelFor& parallel_for) {
  const auto kernel = kernel_for<Call>();
  const Work work = call.work();
  if (work.items == 0 || work.item_size == 0) return;
  const u64 grain = divide_up(kLeastShare, work.item_size);
  parallel_for(divide_up(work.items, grain),
               [&](u64 begin, u64 end) { kernel(call, begin * grain, std::min(end * grain, work.items)); });
  count_launch(work.op, "cpu");
}

}  // namespace tinsmith::cpu
