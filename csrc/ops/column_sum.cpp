// A sum over columns: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/column_sum.h"

#include <limits>
#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr u64 kSimdThreads = 32;

Kernel column_sum_kernel(int type) {
  Kernel kernel = typed_kernel("column_sum", "column_sum", {type}, kRowThreads);
  kernel.slots = {reads(kFloat32), {"float", false}, writes(type)};
  kernel.shared = TS_STRUCT(ColumnSumShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.resident_groups = 6;
  return kernel;
}

void launch_column_sum(Device& device, const ColumnSumCall& call) {
  const ColumnSumShared& shared = call.shared;
  const u64 run_threads = shared.rows > 1 ? kSimdThreads : 1;
  const bool wide = aligned(call.input, {shared.rows > 1 ? shared.width : 0}) && aligned(call.output);
  // Metal wants every slot bound, though this one is then never touched.
  void* const factor = shared.scaled != 0 ? call.factor.handle : call.input.handle;
  Batch batch(shared);
  slice_rows(divide_up(shared.width, kRowRun), std::max<u64>(shared.rows, run_threads) * kRowRun, wide,
             [&](const RowSlice& runs) {
               batch.add({call.input.handle, factor, call.output.handle}, runs,
                         divide_up(runs.count * run_threads, kRowThreads));
             });
  device.launch(column_sum_kernel(call.output.type), batch);
}

// The input is any number of stacked tensors like the output.
void column_sum(const Target& target, const Tensor& input, const std::optional<Tensor>& factor, const Tensor& output) {
  ColumnSumCall call{.input = target.operand(input, "the input"), .output = target.operand(output, "the output")};
  if (call.output.count == 0) return;
  const u64 rows = call.input.count / call.output.count;
  target.require(!call.input.strided() && !call.output.strided(), "the input and the output", "must be contiguous");
  target.require(call.input.type == kFloat32 && rows * call.output.count == call.input.count && rows > 0 &&
                     rows <= std::numeric_limits<std::int32_t>::max(),
                 "the input", "must be float32 rows of the output's size");
  call.shared = {.width = call.output.count, .rows = static_cast<u32>(rows), .scaled = factor ? 1U : 0U};
  if (factor) {
    call.factor = target.operand(*factor, "the factor");
    target.require(call.factor.type == kFloat32 && call.factor.count == 1, "the factor", "must be one float32");
  }
  target.run(call, launch_column_sum);
}

}  // namespace

void register_column_sum(Registry& registry) {
  registry.add_op<column_sum>("column_sum_kernel(Tensor input, Tensor? factor, Tensor(a!) output, bool emulate) -> ()");
  for (const int type : kTypes) registry.add_kernel(column_sum_kernel(type));
}

}  // namespace tinsmith::ops
