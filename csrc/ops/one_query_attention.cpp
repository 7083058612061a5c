// One query's attention: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/one_query_attention.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>
#include <optional>
#include <string>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr std::array<u32, 3> kWidths = {64, 128, kOneQueryMostWidth};

Kernel one_query_kernel(int type, u32 width) {
  Kernel kernel = typed_kernel("one_query_attention", "one_query_attention", {type}, kRowThreads);
  kernel.name += "_" + std::to_string(width);
  kernel.body.insert(kernel.body.size() - 1, ", " + std::to_string(width / kRowRun));
  kernel.slots = {reads(type), reads(type), reads(type), {"u8", false}, {"float", false}, writes(type)};
  kernel.shared = TS_STRUCT(OneQueryShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.scratch = "OneQueryScratch";
  kernel.resident_groups = 2;
  return kernel;
}

void launch_one_query(Device& device, const OneQueryCall& call) {
  const Work work = call.work();
  Batch batch(call.shared);
  slice_rows(work.items, std::max<u64>(work.item_size, kRowThreads), true, [&](const RowSlice& heads) {
    batch.add({call.query.handle, call.key.handle, call.value.handle, call.mask, call.sinks, call.output.handle}, heads,
              heads.count);
  });
  const u32 width = *std::ranges::lower_bound(kWidths, std::max(call.shared.width, call.shared.value_width));
  device.launch(one_query_kernel(call.query.type, width), batch);
}

void check_shapes(const Target& target, const Tensor& query, const Tensor& key, const Tensor& value,
                  const Tensor& output) {
  for (const Tensor* heads : {&query, &key, &value, &output}) {
    target.require(heads->dim() == 4 && heads->numel > 0 && heads->size(0) == query.size(0), "each tensor",
                   "must be [batch, heads, length, width], and not empty");
    target.require(heads->dtype == query.dtype, "each tensor", "must have the query's dtype");
    target.require(heads->row_width() % kRowRun == 0 && heads->row_width() <= kOneQueryMostWidth, "a width",
                   "must be a multiple of 8, up to 256");
  }
  target.require(query.size(2) == 1 && query.size(3) == key.size(3) && query.size(1) % key.size(1) == 0, "the query",
                 "must be one token, as wide as the keys, with a multiple of their heads");
  target.require(value.size(1) == key.size(1) && value.size(2) == key.size(2), "the values", "do not fit the keys");
  target.require(output.size(1) == query.size(1) && output.size(2) == 1 && output.size(3) == value.size(3),
                 "the output", "does not fit the query and the values");
  target.require(query.size(0) * query.size(1) <= std::numeric_limits<int>::max(), "the query", "is too large");
}

void one_query_attention(const Target& target, const Tensor& query, const Tensor& key, const Tensor& value,
                         const Tensor& mask, const std::optional<Tensor>& sinks, const Tensor& output, double scale,
                         std::optional<double> softcap) {
  check_shapes(target, query, key, value, output);
  const u32 heads = target.axis_size(query, 1);
  const u32 keys = target.axis_size(key, 2);
  const auto batch = static_cast<u64>(query.size(0));
  void* const shown = target.elements(mask, Dtype::kBool, batch * keys, "the mask");
  const OneQueryCall call{
      .query = target.rows_like(query, query, "the query"),
      .key = target.contiguous(key, "the keys"),
      .value = target.contiguous(value, "the values"),
      .output = target.contiguous(output, "the output"),
      .mask = shown,
      .sinks = sinks ? target.elements(*sinks, Dtype::kFloat32, heads, "the sinks") : target.locate(key, "").handle,
      .batch = batch,
      .shared = {.query_batch = query.step(0),
                 .query_head = query.step(1),
                 .heads = heads,
                 .group_heads = heads / target.axis_size(key, 1),
                 .keys = keys,
                 .width = target.axis_size(key, 3),
                 .value_width = target.axis_size(value, 3),
                 .has_sinks = sinks ? 1U : 0U,
                 .scale = static_cast<float>(softcap ? scale / *softcap : scale * std::numbers::log2e),
                 .cap = static_cast<float>(softcap.value_or(0) * std::numbers::log2e)}};
  target.require(aligned(call.query, {query.step(0), query.step(1)}) && aligned(call.key) && aligned(call.value),
                 "the query, the keys and the values", "must be aligned to 16 bytes");
  target.run(call, launch_one_query);
}

}  // namespace

void register_one_query_attention(Registry& registry) {
  registry.add_op<one_query_attention>(
      "one_query_attention_kernel(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor? sinks, Tensor(a!) "
      "output, float scale, float? softcap, bool emulate) -> ()");
  for (const int type : kTypes) {
    for (const u32 width : kWidths) registry.add_kernel(one_query_kernel(type, width));
  }
}

}  // namespace tinsmith::ops
