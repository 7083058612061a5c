#include "cpu/square_sum.h"

#include <algorithm>

#include "core/launch_counts.h"
#include "cpu/kernel.h"
#include "cpu/pieces.h"

namespace tinsmith::cpu {

void square_sum(std::span<const Operand> tensors, float scale, std::span<float> partials,
                const ParallelFor& parallel_for) {
  const auto kernel = kernel_for<SquareSumPiece>();
  Pieces pieces(kSquareSumPiece);
  for (const Operand& tensor : tensors) pieces.add_tensor(tensor.count);

  pieces.run(parallel_for, [&](std::size_t index, u64 start, u64 end) {
    const Operand& tensor = tensors[index];
    SquareSumPiece piece{tensor.handle, tensor.type, {.scale = scale, .padding = 0, .layout = tensor.layout}, nullptr};
    for (; start < end; start += kSquareSumPiece) {
      piece.sum = &partials[pieces.first_of(index) + start / kSquareSumPiece];
      kernel(piece, start, std::min(end, start + kSquareSumPiece));
    }
  });
  count_launch("square_sum", "cpu");
}

}  // namespace tinsmith::cpu
