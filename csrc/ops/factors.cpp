// Adafactor's factors: their GPU kernels' variants, the launch plan, and the checks of a call.
#include "core/factors.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "core/update.h"
#include "cpu/factors.h"
#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr u32 kLeastTeam = 32;
constexpr u32 kLongestHeldRow = kRowThreads * kFactorColumnsEach;

Kernel described(Kernel kernel, std::vector<Slot> slots, const char* scratch) {
  kernel.op = "adafactor";
  kernel.file = "gpu/kernels/factors.h";
  kernel.slots = std::move(slots);
  kernel.shared = TS_STRUCT(FactorsShared);
  kernel.item = TS_STRUCT(FactorsItem);
  kernel.scratch = scratch;
  kernel.threads = kRowThreads;
  return kernel;
}

Kernel named(const char* name) {
  Kernel kernel;
  kernel.name = kernel.body = name;
  return kernel;
}

Kernel strips_kernel(int type) {
  Kernel kernel = described(typed_kernel("factors", "adafactor_strips", {type}, kRowThreads),
                            {reads(type), {"float", true}, {"float", true}, writes(kFloat32)}, "StripScratch");
  kernel.resident_groups = type == kFloat32 ? 1 : 2;
  return kernel;
}

Kernel columns_kernel() {
  return described(named("adafactor_columns"), {{"float", false}, {"float", true}, {"float", true}}, "ColumnScratch");
}

Kernel finish_kernel() {
  return described(named("adafactor_finish"), {reads(kFloat32), writes(kFloat32)}, "ColumnScratch");
}

void add_strips(Batch& batch, const FactorsCall& call, const FactoredMatrix& matrix, u32 sums, u64 slice) {
  FactorsItem item = matrix.item;
  const u64 threads = divide_up(std::min(item.columns, kLongestHeldRow), kFactorColumnsEach);
  item.team = std::max(kLeastTeam, std::bit_ceil(static_cast<u32>(threads)));
  item.sums = sums;
  item.wide = aligned(matrix.gradients, {item.columns}) ? 1 : 0;
  if (sums == kSumsRows) item.strip_rows = kFactorRowsAbreast;  // which leave no partial sums
  const u64 strips = divide_up(item.rows, item.strip_rows);
  const u64 chunks = sums == kSumsRows ? 1 : divide_up(item.columns, kLongestHeldRow);
  // However short a row is, it takes a whole team.
  const u64 cost = u64{item.strip_rows} * std::max(item.columns, item.team * kFactorColumnsEach);
  const u64 step = std::max<u64>(kRowThreads / item.team, slice / cost);
  for (u64 first = 0; first < strips; first += step) {
    item.first_strip = static_cast<u32>(first);
    item.end_strip = static_cast<u32>(std::min(first + step, strips));
    batch.add({matrix.gradients.handle, matrix.row_means, call.factors, call.partials}, item,
              divide_up((item.end_strip - first) * chunks, kRowThreads / item.team));
  }
}

void launch_wave(Device& device, const FactorsCall& call, std::span<const FactoredMatrix> wave, u64 slice) {
  Batch long_rows(call.shared);
  Batch strips(call.shared);
  Batch columns(call.shared);
  Batch finish(call.shared);
  for (const FactoredMatrix& matrix : wave) {
    const bool is_long = matrix.item.columns > kLongestHeldRow;
    if (is_long) add_strips(long_rows, call, matrix, kSumsRows, slice);
    add_strips(strips, call, matrix, is_long ? kSumsColumns : kSumsRows | kSumsColumns, slice);
    columns.add({call.partials, matrix.column_means, call.factors}, matrix.item,
                divide_up(matrix.item.columns, kFactorColumnsAbreast));
    finish.add({matrix.column_means, call.factors}, matrix.item, 1);
  }
  const Kernel kernel = strips_kernel(wave.front().gradients.type);
  device.launch(kernel, long_rows);
  device.launch(kernel, strips);
  device.launch(columns_kernel(), columns);
  device.launch(finish_kernel(), finish);
}

using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

// Updates the mean squares of each gradient's rows and columns, and writes its factors from its place on.
void find_factors(const Target& target, const Tensor& factors, const Tensor& partials, const Tensors& gradients,
                  const Tensors& row_means, const Tensors& column_means, const Integers& steps, const Integers& places,
                  double beta2, double beta2_decay, double eps, double clip_threshold, double gradient_scale,
                  std::int64_t slice) {
  const AdafactorOptions options{
      .beta2 = beta2, .beta2_decay = beta2_decay, .eps = eps, .clip_threshold = clip_threshold};
  checked(options);
  for (const std::size_t size : {row_means.size(), column_means.size(), steps.size(), places.size()}) {
    target.require(size == gradients.size(), "every list", "must be as long as that of the gradients");
  }
  const auto floats = [&](const Tensor& tensor, const char* name) {
    return target.array(tensor, Dtype::kFloat32, static_cast<u64>(tensor.numel), name);
  };
  FactorsCall call{factors_shared(options, gradient_scale),
                   floats(factors, "the factors"),
                   floats(partials, "the partial sums"),
                   {}};
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const auto rows = static_cast<u64>(row_means[i].numel);
    const auto columns = static_cast<u64>(column_means[i].numel);
    const Operand gradient = target.contiguous(gradients[i], "a gradient");
    target.require(gradient.count == rows * columns && gradients[i].dtype == gradients[0].dtype, "a gradient",
                   "must have its state's size, and the dtype of the others");
    if (gradient.count == 0) continue;
    const auto place = static_cast<u64>(places[i]);
    target.require(steps[i] >= 1, "a step number", "must be at least 1");
    target.require(places[i] >= 0 && place % kRowRun == 0 &&
                       std::cmp_less_equal(place + factor_count(rows, columns), factors.numel),
                   "a place", "must begin a run, and leave room for the factors");
    call.matrices.push_back({gradient, floats(row_means[i], "the rows' state"),
                             floats(column_means[i], "the columns' state"),
                             factors_item(options, rows, columns, static_cast<u64>(steps[i]), place)});
  }
  const auto capacity = static_cast<u64>(partials.numel);
  if (target.gpu() == nullptr) {
    cpu::find_factors(std::move(call), capacity, target.threads());
    return;
  }
  for (const std::span<const FactoredMatrix> wave : in_waves(call.matrices, capacity)) {
    launch_wave(*target.gpu(), call, wave, slice > 0 ? static_cast<u64>(slice) : kSliceElements);
  }
}

}  // namespace

void register_factors(Registry& registry) {
  registry.add_op<find_factors>(
      "find_factors(Tensor(a!) factors, Tensor(b!) partials, Tensor[] gradients, Tensor(c!)[] row_means, "
      "Tensor(d!)[] column_means, int[] steps, int[] places, float beta2, float beta2_decay, float eps, "
      "float clip_threshold, float gradient_scale, bool emulate, int slice=0) -> ()");
  for (const int type : kTypes) registry.add_kernel(strips_kernel(type));
  registry.add_kernel(columns_kernel());
  registry.add_kernel(finish_kernel());
}

}  // namespace tinsmith::ops
