// The sort of token-expert pairs: its GPU kernel, the launch plan, and the checks of a call.
#include "core/expert_sort.h"

#include "dispatch/registry.h"
#include "gpu/rows.h"
#include "ops/experts/routing.h"

namespace tinsmith::ops {
namespace {

constexpr u64 kPairCost = 4;  // in elements copied

Kernel sort_kernel() {
  return {.op = "expert_sort",
          .name = "expert_sort_int64",
          .file = "gpu/kernels/expert_sort.h",
          .body = "expert_sort",
          .slots = {{"u64", false}, {"u32", true}},
          .shared = TS_STRUCT(RoutingShape),
          .item = TS_STRUCT(RowSlice),
          .scratch = "SortCounts",
          .threads = kRowThreads};
}

void launch_sort(Device& device, const ExpertSortCall& call) {
  Batch batch(call.shape);
  slice_rows(u64{call.shape.experts} + 1, call.shape.pairs * kPairCost, false,
             [&](const RowSlice& experts) { batch.add({call.indices, call.routing}, experts, experts.count); });
  device.launch(sort_kernel(), batch);
}

void expert_sort(const Target& target, const Tensor& indices, const Tensor& routing, std::int64_t experts) {
  const Operand chosen = target.locate(indices, "the indices");
  target.require(indices.dtype == Dtype::kInt64 && !chosen.strided(), "the indices", "must be contiguous and int64");
  const Routing sorted = locate_routing(target, routing, experts, chosen.count);
  target.run(ExpertSortCall{chosen.handle, sorted.handle, sorted.shape}, launch_sort);
}

}  // namespace

void register_expert_sort(Registry& registry) {
  registry.add_op<expert_sort>(
      "expert_sort_kernel(Tensor indices, Tensor(a!) routing, int experts, bool emulate) -> ()");
  registry.add_kernel(sort_kernel());
}

}  // namespace tinsmith::ops
