#include "ops/attention/launch.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/operand.h"

namespace tinsmith::ops {
namespace {

using enum AttentionPass;

constexpr u32 kSimdThreads = 32;
constexpr u64 kSecondPass = u64{1} << 32;  // in `progress`, above the start of a slice

Kernel described(std::string name, const char* file, std::string body, std::vector<Slot> slots) {
  return {
      .op = "attention",
      .name = "attention_" + std::move(name),
      .file = std::string("gpu/kernels/attention_") + file + ".h",
      .body = "attention_" + std::move(body),
      .slots = std::move(slots),
      .shared = TS_STRUCT(AttentionShared),
      .item = TS_STRUCT(AttentionItem),
      .scratch = {},
      .threads = kMergeThreads,
  };
}

Kernel merge_kernel(int type) {
  return described(std::string("merge_") + type_name(type), "merge", "merge<" + std::to_string(type) + ">",
                   {{"float", false}, {"float", false}, {"float", false}, writes(type), {"float", true}});
}

std::string shape_type(AttentionPass pass, int type, const AttentionSizes& sizes) {
  std::string text = "AttentionShape<" + std::to_string(type) + (pass == kBackwardKeys ? ", true" : ", false");
  for (const int size : {own_tensors(pass), sizes.width, sizes.teams, sizes.tile, sizes.step, sizes.stages, sizes.part,
                         sizes.shares, sizes.sides, sizes.folds}) {
    text.append(", ").append(std::to_string(size));
  }
  return text + ">";
}

Kernel pass_kernel(AttentionPass pass, int type, const AttentionSizes& sizes, bool borrowed_sizes) {
  static constexpr std::array kNames = {"forward", "decoding", "backward_queries", "backward_keys"};
  const std::string stem = kNames.at(static_cast<std::size_t>(pass));
  const std::string name =
      stem + "_" + type_name(type) + "_" + std::to_string(sizes.width) + (borrowed_sizes ? "_as_on_metal" : "");
  const std::string shape = shape_type(pass, type, sizes);
  const Slot read = reads(type);
  const Slot written = writes(type);
  std::vector<Slot> slots = {read, read, read, {"u8", false}, {"u8", false}, {"int", false}};

  Kernel kernel;
  if (pass == kForward || pass == kDecoding) {
    const int output = pass == kDecoding ? kFloat32 : type;
    slots.insert(slots.end(), {{"float", false}, writes(output), {"float", true}});
    kernel =
        described(name, "forward", "forward<tinsmith::lanes::" + shape + ", " + std::to_string(output) + ">", slots);
  } else {
    if (pass == kBackwardQueries)
      slots.insert(slots.end(), {{"float", false}, read, read, {"float", false}, {"float", true}, written});
    if (pass == kBackwardKeys) slots.insert(slots.end(), {read, {"float", false}, written, written});
    kernel = described(name, "backward", stem + "<tinsmith::lanes::" + shape + ">", slots);
  }
  kernel.scratch = "AttentionScratch<" + shape + ">";
  kernel.scratch_bytes = sizes.scratch_bytes(pass, type);
  kernel.threads = static_cast<u32>(sizes.simd_groups()) * kSimdThreads;
  kernel.resident_groups = static_cast<u32>(sizes.resident_groups);
  return kernel;
}

// Launches the slice at `start`, with the call's inputs and then `buffers`. Returns where the next starts.
template <class... Buffers>
u32 launch_slice(Device& device, const AttentionCall& call, AttentionPass pass, u32 start, Buffers... buffers) {
  AttentionShared shared = call.shared;
  const AttentionSizes sizes =
      attention_sizes(pass, call.type, std::max(shared.width, shared.value_width), call.tuning);
  const u32 groups = lay_out_grid(shared, pass, sizes, call.tuning);
  const AttentionSlice slice = slice_at(shared, pass, sizes, groups, start, call.slice_operations);
  Batch batch(shared);
  batch.add({call.query, call.key, call.value, call.bias, call.key_mask, call.segments, buffers...}, slice.item,
            slice.groups);
  device.launch(pass_kernel(pass, call.type, sizes, call.tuning != device.dialect()), batch);
  return slice.next;
}

void merge(Device& device, const AttentionCall& call, const AttentionSplits& splits) {
  AttentionShared shared = call.shared;
  shared.splits = attention_splits(shared);
  const auto queries = static_cast<u32>(shared.batch * shared.key_heads * shared.group_heads * shared.queries);
  Batch batch(shared);
  for (u32 first = 0; first < queries; first += kMostSliceGroups) {
    batch.add({splits.outputs, splits.statistics, call.sinks, call.output, call.statistics},
              AttentionItem{first, 0, 0, 0}, std::min(kMostSliceGroups, queries - first));
  }
  device.launch(merge_kernel(call.type), batch);
}

}  // namespace

u64 attention_forward(Device& device, const AttentionCall& call, const AttentionSplits& splits, u64 progress) {
  const auto first = static_cast<u32>(progress);
  if (attention_splits(call.shared) == 0) {
    return launch_slice(device, call, kForward, first, call.sinks, call.output, call.statistics);
  }
  AttentionCall split_call = call;
  split_call.shared.has_sinks = 0;  // they count once, in the merge
  HeadStrides& strides = split_call.shared.output;
  strides.row = static_cast<u64>(call.shared.value_width);
  strides.head = strides.row * static_cast<u64>(call.shared.queries);
  strides.batch = strides.head * static_cast<u64>(call.shared.key_heads) * static_cast<u64>(call.shared.group_heads);
  const u32 next = launch_slice(device, split_call, kDecoding, first, call.sinks, splits.outputs, splits.statistics);
  if (next == 0) merge(device, call, splits);
  return next;
}

u64 attention_backward(Device& device, const AttentionCall& call, const AttentionGradients& gradients, u64 progress) {
  if (progress < kSecondPass) {
    const u32 next =
        launch_slice(device, call, kBackwardQueries, static_cast<u32>(progress), call.sinks, gradients.grad_output,
                     call.output, call.statistics, gradients.terms, gradients.grad_query);
    if (next != 0) return next;
    if (progress != 0) return kSecondPass;  // a call that is small enough for one slice goes on without a pause
  }
  const u32 next = launch_slice(device, call, kBackwardKeys, static_cast<u32>(progress), gradients.grad_output,
                                gradients.terms, gradients.grad_key, gradients.grad_value);
  return next == 0 ? 0 : kSecondPass + next;
}

std::vector<Kernel> attention_kernels(Dialect dialect) {
  std::vector<Kernel> kernels;
  for (const int type : {kFloat32, kBFloat16, kFloat16}) {
    kernels.push_back(merge_kernel(type));
    for (const int width : kPaddedWidths) {
      for (const AttentionPass pass : {kForward, kDecoding, kBackwardQueries, kBackwardKeys}) {
        kernels.push_back(pass_kernel(pass, type, attention_sizes(pass, type, width, dialect), false));
      }
    }
  }
  return kernels;
}

}  // namespace tinsmith::ops
