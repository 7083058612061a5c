// The matmul of Hopper's warpgroups with an NF4 weight: its variants, its launch plan, and the checks of a call.
#include "core/warpgroup_matmul.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>

#include "dispatch/registry.h"
#include "gpu/rows.h"
#include "ops/experts/routing.h"
#include "ops/quantized/weight.h"

namespace tinsmith::ops {
namespace {

using std::int64_t;

constexpr u32 kMostSplits = 16;

// A group does rows x columns of the output, with `stages` steps' inputs in its memory. If it has producers, those
// threads copy and dequantize, and the others only multiply.
struct WarpgroupSizes {
  int rows;
  int columns;
  int simd_rows;
  int stages;
  int producers;
  u32 resident_groups;
};

// Each was the fastest of over thirty on an H100. Dequantizing hardly overlaps with multiplying, so a layer takes many
// rows at once. Experts have few rows and short sums, and gain more if two groups hide each other's start and end.
constexpr WarpgroupSizes kLayerTiles = {256, 128, 32, 4, 128, 1};
constexpr WarpgroupSizes kExpertTiles = {128, 128, 16, 3, 0, 2};
constexpr WarpgroupSizes kSmallTiles = {32, 64, 16, 2, 0, 1};  // for any other GPU

Kernel warpgroup_kernel(int type, bool transposed, const WarpgroupSizes& sizes) {
  Kernel kernel = typed_kernel("warpgroup_matmul", "warpgroup_matmul", {type}, 0);
  std::string shape = "WarpgroupShape<" + std::to_string(type) + (transposed ? ", true" : ", false");
  kernel.name += transposed ? "_transposed" : "";
  for (const int size : {sizes.rows, sizes.columns, sizes.simd_rows, sizes.stages, sizes.producers}) {
    shape.append(", ").append(std::to_string(size));
    kernel.name.append("_").append(std::to_string(size));
  }
  kernel.body = "warpgroup_matmul<tinsmith::lanes::" + shape + "> >";
  kernel.slots = {{"uint4", false}, {"u32", false},   {"u32", false},   reads(type),
                  {"uint4", false}, {"uint4", false}, writes(kFloat32), writes(type)};
  kernel.shared = TS_STRUCT(WarpgroupMatmulShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.scratch = "WarpgroupScratch<" + shape + "> >";
  kernel.threads = static_cast<u32>(sizes.rows / sizes.simd_rows * 32 + sizes.producers);
  kernel.resident_groups = sizes.resident_groups;
  constexpr int kLineBytes = 128;
  constexpr int kCodeBytes = 40;  // of a block, with its grid and its scale's word
  const int stage = sizes.rows * kLineBytes + sizes.columns * kCodeBytes;
  const int weights = sizes.producers != 0 ? 3 : 2;
  kernel.scratch_bytes = static_cast<u32>(weights * sizes.columns * kLineBytes + sizes.stages * stage);
  return kernel;
}

Kernel sum_kernel(int type) {
  Kernel kernel = typed_kernel("warpgroup_matmul", "warpgroup_matmul_sum", {type}, kRowThreads);
  kernel.op = "warpgroup_matmul";
  kernel.slots = {reads(kFloat32), reads(type), writes(type)};
  kernel.shared = TS_STRUCT(WarpgroupMatmulShared);
  kernel.item = TS_STRUCT(RowSlice);
  return kernel;
}

// Metal wants every slot bound, so the handle of a tensor that is absent is another's.
struct WarpgroupMatmulCall {
  int type = kBFloat16;
  bool transposed = false;
  void* input = nullptr;
  void* routing = nullptr;
  void* quantized = nullptr;
  void* bias = nullptr;
  void* hidden = nullptr;
  void* factor = nullptr;
  void* partials = nullptr;
  void* output = nullptr;
  WarpgroupMatmulShared shared{};
};

void launch(Device& device, const WarpgroupMatmulCall& call) {
  const WarpgroupMatmulShared& shared = call.shared;
  const bool routed = shared.routed != 0;
  const WarpgroupSizes& sizes = !device.has_warpgroups() ? kSmallTiles : routed ? kExpertTiles : kLayerTiles;
  const u64 groups = divide_up(shared.width, sizes.columns) * shared.splits;
  const u64 tiles = routed ? tile_count(shared.routing, sizes.rows) : divide_up(shared.routing.pairs, sizes.rows);
  Batch products(shared);
  slice_rows(tiles, groups * kStepDepth, false, [&](const RowSlice& slice) {
    products.add(
        {call.input, call.routing, call.quantized, call.bias, call.hidden, call.factor, call.partials, call.output},
        slice, slice.count * groups);
  });
  device.launch(warpgroup_kernel(call.type, call.transposed, sizes), products);
  if (shared.splits == 1) return;
  Batch sums(shared);
  slice_rows(u64{shared.routing.pairs} * shared.width / kRowRun, u64{kRowRun} * shared.splits, true,
             [&](const RowSlice& runs) {
               sums.add({call.partials, call.bias, call.output}, runs, divide_up(runs.count, kRowThreads));
             });
  device.launch(sum_kernel(call.type), sums);
}

// `quantized` is [experts, output's width, input's width] if `transposed`, and else the other way round. So is
// `factor`, with the rank in the place of the input's width. `partials` is fp32 [splits, rows, width], to split the
// inner axis.
void warpgroup_matmul(const Target& target, const Tensor& input, const std::optional<Tensor>& routing,
                      const Tensor& quantized, const std::optional<Tensor>& bias, const std::optional<Tensor>& hidden,
                      const std::optional<Tensor>& factor, const std::optional<Tensor>& partials, const Tensor& output,
                      int64_t experts, bool transposed, double scale) {
  Device* const device = target.gpu();
  target.require(device != nullptr && device->multiplies_matrices(), "the device", "must be a GPU with matrix units");
  WarpgroupMatmulCall call{.type = target.operand(input, "the input").type, .transposed = transposed};
  target.require(call.type != kFloat32 && input.dim() > 0 && output.dim() > 0 && input.numel > 0 && output.numel > 0,
                 "the input", "must have 16-bit elements, and nothing may be empty");
  const u64 pairs = output.row_count();
  target.require(pairs % input.row_count() == 0 && pairs <= std::numeric_limits<std::int32_t>::max(), "the input",
                 "must have a row for each token, or for each of its choices");
  WarpgroupMatmulShared& shared = call.shared;
  shared.depth = target.axis_size(input, input.dim() - 1);
  shared.width = target.axis_size(output, output.dim() - 1);
  shared.sharing = static_cast<u32>(pairs / input.row_count());
  shared.routed = routing ? 1 : 0;
  shared.biased = bias ? 1 : 0;
  shared.rank = hidden ? target.axis_size(*hidden, 1) : 0;
  shared.scale = static_cast<float>(scale);
  shared.splits = partials ? target.axis_size(*partials, 0) : 1;
  target.require(shared.depth % kWeightBlock == 0 && shared.width % kWeightBlock == 0, "both widths",
                 "must be multiples of 64");
  target.require(routing ? !hidden && !partials : experts == 1, "several experts",
                 "need a routing, and take neither an adapter nor splits");
  target.require(hidden.has_value() == factor.has_value() && shared.rank % kRowRun == 0 && shared.rank <= kStepDepth,
                 "an adapter", "needs both its parts, and a rank of 8, 16 ... or 64");
  target.require(shared.splits >= 1 && shared.splits <= std::min(kMostSplits, shared.depth / kStepDepth), "the splits",
                 "must be at most 16, each with 64 or more of the inner axis");

  const auto wide = [&](const Tensor& tensor, u64 count, const char* name) {
    return target.array(tensor, input.dtype, count, name);
  };
  call.input = wide(input, input.numel, "the input");
  call.output = wide(output, output.numel, "the output");
  const Routing sorted =
      routing ? locate_routing(target, *routing, experts, pairs) : Routing{call.input, {1, static_cast<u32>(pairs)}};
  const QuantizedWeight weight =
      locate_weight(target, quantized, kNf4Bits, experts * (transposed ? shared.width : shared.depth),
                    transposed ? shared.depth : shared.width);
  target.require(weight.count() / kWeightBlock <= std::numeric_limits<u32>::max(), "the weight",
                 "must have fewer than 2^32 blocks");
  shared.routing = sorted.shape;
  shared.weight = weight.shape;
  call.routing = sorted.handle;
  call.quantized = weight.handle;
  call.bias = bias ? target.elements(*bias, input.dtype, experts * u64{shared.width}, "the bias") : call.input;
  call.hidden = hidden ? wide(*hidden, pairs * shared.rank, "the hidden activation") : call.input;
  call.factor = factor ? wide(*factor, u64{shared.width} * shared.rank, "the factor") : call.input;
  call.partials = partials
                      ? target.array(*partials, Dtype::kFloat32, shared.splits * pairs * shared.width, "the partials")
                      : call.output;
  launch(*device, call);
}

}  // namespace

void register_warpgroup_matmul(Registry& registry) {
  registry.add_op<warpgroup_matmul>(
      "warpgroup_matmul_kernel(Tensor input, Tensor? routing, Tensor quantized, Tensor? bias, Tensor? hidden, "
      "Tensor? factor, Tensor(a!)? partials, Tensor(b!) output, int experts, bool transposed, float scale, bool "
      "emulate) -> ()");
  for (const int type : {kBFloat16, kFloat16}) {
    for (const bool transposed : {false, true}) {
      registry.add_kernel(warpgroup_kernel(type, transposed, kSmallTiles));
      registry.add_kernel(warpgroup_kernel(type, transposed, kLayerTiles), Dialect::kCuda);
      registry.add_kernel(warpgroup_kernel(type, transposed, kExpertTiles), Dialect::kCuda);
    }
    registry.add_kernel(sum_kernel(type));
  }
}

}  // namespace tinsmith::ops
