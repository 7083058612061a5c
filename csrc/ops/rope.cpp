// A rotary position embedding: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/rope.h"

#include <limits>
#include <span>
#include <stdexcept>
#include <vector>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel rope_kernel(int type, int table_type) {
  Kernel kernel = typed_kernel("rope", "rope", {type, table_type}, kRowThreads);
  kernel.slots = {reads(type), reads(table_type), reads(table_type), writes(type)};
  kernel.shared = TS_STRUCT(RopeBatch);
  kernel.item = TS_STRUCT(RopeItem);
  kernel.resident_groups = type == kFloat32 ? 2 : 3;
  return kernel;
}

void add_slices(Batch& batch, const RopeCall& call) {
  const RopeShared& shared = call.shared;
  const u64 rows = call.batch * shared.length * divide_up(shared.heads, kRopeHeads);
  if (rows > std::numeric_limits<u32>::max())
    throw std::invalid_argument("tinsmith rope: too many rows; split the batch");
  const u64 second_half = shared.interleaved != 0 ? 2 * shared.pairs : shared.pairs;
  const auto rows_aligned = [](const Operand& tensor, const RopeStrides& strides, u64 column) {
    return aligned(tensor, {strides.batch, strides.head, strides.position, column});
  };
  const bool wide = rows_aligned(call.input, shared.input, second_half) &&
                    rows_aligned(call.output, shared.output, second_half) && rows_aligned(call.cos, shared.table, 0) &&
                    rows_aligned(call.sin, shared.table, 0);
  const auto angle_runs = static_cast<u32>(divide_up(shared.pairs, kRowRun));
  const auto threads = static_cast<u32>(2 * u64{angle_runs} + divide_up(shared.width - 2 * shared.pairs, kRowRun));
  slice_rows(rows, u64{threads} * kRopeHeads * kRowRun, wide, [&](const RowSlice& slice) {
    batch.add({call.input.handle, call.cos.handle, call.sin.handle, call.output.handle},
              RopeItem{shared, slice, angle_runs, threads}, divide_up(u64{slice.count} * threads, kRowThreads));
  });
}

// The calls have the same element types.
void launch_rope(Device& device, std::span<const RopeCall> calls) {
  if (calls.empty()) return;
  Batch batch(RopeBatch{});
  for (const RopeCall& call : calls) add_slices(batch, call);
  device.launch(rope_kernel(calls[0].input.type, calls[0].cos.type), batch);
}

RopeStrides strides_of(const Tensor& tensor) { return {tensor.step(0), tensor.step(1), tensor.step(2)}; }

RopeStrides table_strides_of(const Tensor& table) {
  return {table.dim() == 3 ? table.step(0) : 0, 0, table.step(table.dim() - 2)};
}

RopeCall describe(const Target& target, const Tensor& input, const Tensor& cos, const Tensor& sin, const Tensor& output,
                  bool interleaved, bool inverse) {
  target.require(input.dim() == 4 && (cos.dim() == 2 || cos.dim() == 3), "the input and the tables",
                 "need 4, and 2 or 3, axes");
  target.require(std::ranges::equal(output.sizes, input.sizes) && std::ranges::equal(sin.sizes, cos.sizes),
                 "the output and sin", "must have the shapes of the input and cos");
  RopeCall call{.input = target.rows_like(input, input, "the input"),
                .cos = target.rows_like(cos, cos, "cos"),
                .sin = target.rows_like(sin, cos, "sin"),
                .output = target.rows_like(output, input, "the output"),
                .batch = static_cast<u64>(input.size(0))};
  call.shared = {.input = strides_of(input),
                 .output = strides_of(output),
                 .table = table_strides_of(cos),
                 .heads = target.axis_size(input, 1),
                 .length = target.axis_size(input, 2),
                 .width = target.axis_size(input, 3),
                 .pairs = target.axis_size(cos, cos.dim() - 1),
                 .interleaved = interleaved ? 1U : 0U,
                 .direction = inverse ? -1.0F : 1.0F};
  const RopeShared& shared = call.shared;
  target.require(cos.size(cos.dim() - 2) == shared.length && shared.pairs > 0 && 2 * shared.pairs <= shared.width &&
                     (cos.dim() == 2 || cos.size(0) == 1 || cos.size(0) == input.size(0)),
                 "the tables", "do not fit the input");
  target.require(call.cos.type == call.input.type || call.cos.type == kFloat32, "the tables",
                 "must have the input's dtype, or float32");
  if (call.input.count == 0) return call;
  const RopeStrides sines = table_strides_of(sin);
  target.require(sines.batch == shared.table.batch && sines.position == shared.table.position, "the tables",
                 "must have equal strides");
  return call;
}

void rope(const Target& target, const std::vector<Tensor>& inputs, const Tensor& cos, const Tensor& sin,
          const std::vector<Tensor>& outputs, bool interleaved, bool inverse) {
  target.require(inputs.size() == outputs.size(), "each input", "needs an output");
  std::vector<RopeCall> calls;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const RopeCall call = describe(target, inputs[index], cos, sin, outputs[index], interleaved, inverse);
    target.require(calls.empty() || call.input.type == calls[0].input.type, "the inputs", "must have one dtype");
    if (call.input.count != 0) calls.push_back(call);
  }
  if (target.gpu() != nullptr) {
    launch_rope(*target.gpu(), calls);
  } else {
    for (const RopeCall& call : calls) cpu::run(call, target.threads());
  }
}

}  // namespace

void register_rope(Registry& registry) {
  registry.add_op<rope>(
      "rope_kernel(Tensor[] inputs, Tensor cos, Tensor sin, Tensor(a!)[] outputs, bool interleaved, bool inverse, bool "
      "emulate) -> ()");
  for (const auto& [type, table_type] : kTypePairs) registry.add_kernel(rope_kernel(type, table_type));
}

}  // namespace tinsmith::ops
