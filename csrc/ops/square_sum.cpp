// A sum of squares: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/square_sum.h"

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/square_sum.h"
#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel square_sum_kernel(int type) {
  Kernel kernel = typed_kernel("square_sum", "square_sum", {type}, kSquareSumThreads);
  kernel.slots = {reads(type), {"float", true}};
  kernel.shared = TS_STRUCT(SquareSumShared);
  kernel.item = TS_STRUCT(SquareSumItem);
  kernel.scratch = "SquareSumScratch";
  return kernel;
}

// As cpu::square_sum, with `partials` a handle to the floats.
void launch_square_sum(Device& device, std::span<const Operand> tensors, float scale, void* partials, u64 slice) {
  slice = divide_up(slice, kSquareSumPiece) * kSquareSumPiece;
  u32 pieces = 0;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const Operand& leader = *next;
    Batch batch(SquareSumShared{.scale = scale, .padding = 0, .layout = leader.layout});
    do {
      for (u64 start = 0; start < next->count; start += slice) {
        const u64 groups = divide_up(std::min(slice, next->count - start), kSquareSumPiece);
        batch.add({next->handle, partials}, SquareSumItem{start, next->count, pieces, next->wide() ? 1U : 0U}, groups);
        pieces += static_cast<u32>(groups);
      }
      ++next;
    } while (next != tensors.end() && next->type == leader.type && !next->strided() && !leader.strided());
    device.launch(square_sum_kernel(leader.type), batch);
  }
}

void square_sum(const Target& target, const std::vector<Tensor>& tensors, double scale, const Tensor& partials,
                std::int64_t slice) {
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const Tensor& tensor : tensors) operands.push_back(target.operand(tensor, "a tensor"));
  const u64 pieces = square_sum_pieces(operands);
  void* const sums = target.array(partials, Dtype::kFloat32, pieces, "the partial sums");
  if (target.gpu() != nullptr) {
    launch_square_sum(*target.gpu(), operands, static_cast<float>(scale), sums,
                      slice > 0 ? static_cast<u64>(slice) : kSliceElements);
  } else {
    cpu::square_sum(operands, static_cast<float>(scale), {static_cast<float*>(sums), pieces}, target.threads());
  }
}

}  // namespace

void register_square_sum(Registry& registry) {
  registry.add_op<square_sum>(
      "square_sum(Tensor[] tensors, float scale, Tensor(a!) partials, bool emulate, int slice=0) -> ()");
  for (const int type : kTypes) registry.add_kernel(square_sum_kernel(type));
}

}  // namespace tinsmith::ops
