// An adapter's hidden activation in decoding: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/lora_hidden.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel hidden_kernel(int type, int lora_type) {
  Kernel kernel = typed_kernel("lora_hidden", "lora_hidden", {type, lora_type}, kRowThreads);
  kernel.slots = {reads(type), reads(lora_type), {"float", true}};
  kernel.shared = TS_STRUCT(LoraHiddenShared);
  kernel.item = TS_STRUCT(LoraHiddenItem);
  kernel.scratch = "HiddenSums";
  return kernel;
}

// The calls have one input, one scale and one type of lora_a.
void launch_lora_hidden(Device& device, std::span<const LoraHiddenCall> calls) {
  const LoraHiddenCall& first = calls.front();
  const u64 width = first.shared.width;
  Batch batch(first.shared);
  for (const LoraHiddenCall& call : calls) {
    const bool wide = aligned(call.input, {width}) && aligned(call.lora_a, {width});
    slice_rows(call.hidden.count, std::max(width, u64{kRowThreads} * kRowRun), wide, [&](const RowSlice& elements) {
      batch.add({call.input.handle, call.lora_a.handle, call.hidden.handle}, LoraHiddenItem{elements, call.rank, 0},
                elements.count);
    });
  }
  device.launch(hidden_kernel(first.input.type, first.lora_a.type), batch);
}

void lora_hidden(const Target& target, const Tensor& input, const std::vector<Tensor>& lora_a,
                 const std::vector<Tensor>& hidden, double scale) {
  target.require(!lora_a.empty() && hidden.size() == lora_a.size(), "each list",
                 "must have a tensor for each of one or more adapters");
  std::vector<LoraHiddenCall> calls;
  for (std::size_t layer = 0; layer < lora_a.size(); ++layer) {
    const Tensor& matrix = lora_a[layer];
    target.require(matrix.dim() == 2 && matrix.numel > 0 && matrix.row_width() == input.row_width(), "lora_a",
                   "must be a matrix that is as wide as the input, and not empty");
    const LoraHiddenCall call{.input = target.contiguous(input, "the input"),
                              .lora_a = target.contiguous(matrix, "lora_a"),
                              .hidden = target.contiguous(hidden[layer], "an output"),
                              .shared = {target.axis_size(matrix, 1), static_cast<float>(scale)},
                              .rank = target.axis_size(matrix, 0)};
    target.require(
        matrix.dtype == lora_a.front().dtype && (matrix.dtype == input.dtype || call.lora_a.type == kFloat32),
        "each lora_a", "must be fp32, or each have the input's dtype");
    target.require(call.hidden.type == kFloat32 && call.hidden.count == input.row_count() * call.rank &&
                       call.hidden.count <= std::numeric_limits<std::int32_t>::max(),
                   "an output", "must be fp32, with an element for each token and each row of its lora_a");
    calls.push_back(call);
  }
  if (target.gpu() != nullptr) {
    launch_lora_hidden(*target.gpu(), calls);
  } else {
    for (const LoraHiddenCall& call : calls) cpu::run(call, target.threads());
  }
}

}  // namespace

void register_lora_hidden(Registry& registry) {
  registry.add_op<lora_hidden>(
      "lora_hidden_kernel(Tensor input, Tensor[] lora_a, Tensor(a!)[] hidden, float scale, bool emulate) -> ()");
  for (const auto& [type, lora_type] : kTypePairs) registry.add_kernel(hidden_kernel(type, lora_type));
}

}  // namespace tinsmith::ops
