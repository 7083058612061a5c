#include "cpu/update.h"

#include <atomic>

#include "core/launch_counts.h"
#include "cpu/kernel.h"
#include "cpu/pieces.h"

namespace tinsmith::cpu {
namespace {

constexpr u64 kPiece = 16384;  // a multiple of every block and group, and worth waking a thread for

}  // namespace

bool update(const UpdateCall& call, const ParallelFor& parallel_for) {
  const auto kernel = kernel_for<UpdateSlice>();
  const auto int8_kernel = kernel_for<Int8UpdateSlice>();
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
        .factors = static_cast<const float*>(call.factors),
        .window = 0,
        .weight_type = tensor.weights.type,
        .gradient_type = tensor.gradients.type,
        .bits = tensor.bits,
        .moments = call.moments(),
        .dispatch = update_dispatch(call, tensor),
        .shared = update_shared(call, tensor),
        .non_finite = &found,
    };
    if (tensor.int8_count == 0) {
      kernel(slice, start, end);
    } else {
      const QuantizedWeight weight = quantized_weight(kInt8Bits, 1, tensor.int8_count);
      int8_kernel({slice, weight.shape, weight.ninth_bits_offset()}, start, end);
    }
    if (found) non_finite = true;
  });
  count_launch(update_op(call.moments()), "cpu");
  return non_finite;
}

}  // namespace tinsmith::cpu
