// A compensated sum of bf16 terms: its GPU kernel, the launch plan, and the checks of a call.
#include "core/accumulate.h"

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel accumulate_kernel() {
  Kernel kernel = typed_kernel("accumulate", "accumulate", {kBFloat16}, kRowThreads);
  kernel.slots = {writes(kBFloat16), {"u8", true}, reads(kBFloat16)};
  kernel.shared = TS_STRUCT(AccumulateShared);
  kernel.item = TS_STRUCT(RowSlice);
  return kernel;
}

void launch_accumulate(Device& device, const AccumulateCall& call) {
  const bool wide = aligned(call.total) && aligned(call.term);
  Batch batch(call.shared);
  slice_rows(divide_up(call.shared.count, kRowRun), kRowRun, wide, [&](const RowSlice& runs) {
    batch.add({call.total.handle, call.residual, call.term.handle}, runs, divide_up(runs.count, kRowThreads));
  });
  device.launch(accumulate_kernel(), batch);
}

void accumulate(const Target& target, const Tensor& total, const Tensor& residual, const Tensor& term) {
  target.require(total.dtype == Dtype::kBFloat16, "the total", "must be bfloat16");
  const auto count = static_cast<u64>(total.numel);
  const AccumulateCall call{.total = target.contiguous(total, "the total"),
                            .residual = target.array(residual, Dtype::kUint8, count, "the residual"),
                            .term = target.contiguous_like(term, total, "the term"),
                            .shared = {count}};
  target.run(call, launch_accumulate);
}

}  // namespace

void register_accumulate(Registry& registry) {
  registry.add_op<accumulate>(
      "accumulate_kernel(Tensor(a!) total, Tensor(b!) residual, Tensor term, bool emulate) -> ()");
  registry.add_kernel(accumulate_kernel());
}

}  // namespace tinsmith::ops
