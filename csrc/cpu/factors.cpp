#include "cpu/factors.h"

#include "core/launch_counts.h"
#include "cpu/kernel.h"
#include "cpu/pieces.h"

namespace tinsmith::cpu {
namespace {

constexpr u64 kColumnsInPiece = 512;

}  // namespace

void find_factors(FactorsCall call, u64 capacity, const ParallelFor& parallel_for) {
  const auto kernel = kernel_for<FactorsStage>();
  for (const std::span<const FactoredMatrix> wave : in_waves(call.matrices, capacity)) {
    for (const auto items : {FactorsStage::kStrips, FactorsStage::kColumns, FactorsStage::kMatrix}) {
      Pieces pieces(items == FactorsStage::kColumns ? kColumnsInPiece : 1);
      for (const FactoredMatrix& matrix : wave) {
        const u64 count = items == FactorsStage::kStrips ? matrix.item.end_strip : matrix.item.columns;
        pieces.add_tensor(items == FactorsStage::kMatrix ? 1 : count);
      }
      pieces.run(parallel_for, [&](std::size_t index, u64 begin, u64 end) {
        kernel(
            {items, &wave[index], call.shared, static_cast<float*>(call.factors), static_cast<float*>(call.partials)},
            begin, end);
      });
    }
  }
  count_launch("adafactor", "cpu");
}

}  // namespace tinsmith::cpu
