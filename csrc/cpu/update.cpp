#include "cpu/update.h"

#include <atomic>

#include "core/launch_counts.h"
#include "cpu/kernel.h"
#include "cpu/pieces.h"

namespace tinsmith::cpu {
namespace {

constexpr u64 kPiece = 16384;  // a multiple of every block size, and worth waking a thread for

}  // namespace

bool update(const UpdateCall& call, const ParallelFor& parallel_for) {
  const auto kernel = kernel_for<UpdateSlice>();
  Pieces pieces(kPiece);
  for (const UpdateTensor& tensor : call.tensors) pieces.add_tensor(tensor.weights.count);

  std::atomic<bool> non_finite = false;
  pieces.run(parallel_for, [&](std::size_t index, u64 start, u64 end) {
    const UpdateTensor& tensor = call.tensors[index];
    bool found = false;
    const UpdateSlice slice{
        .weights = tensor.weights.handle,
        .gradients = tensor.gradients.handle,
        .first = tensor.first,
        .second = tensor.second,
        .weight_type = tensor.weights.type,
        .gradient_type = tensor.gradients.type,
        .bits = tensor.kernel_bits(),
        .moments = call.moments(),
        .item = update_item(call, tensor),
        .shared = update_shared(call, tensor),
        .non_finite = &found,
    };
    kernel(slice, start, end);
    if (found) non_finite = true;
  });
  count_launch(update_op(call.moments()), "cpu");
  return non_finite;
}

}  // namespace tinsmith::cpu
