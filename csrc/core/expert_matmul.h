// The grouped matmuls of a mixture of experts, over a routing (core/expert_sort.h):
//
//   output[pair] = input[pair / input_pairs] weight[its expert] + bias[its expert]
//   gradient[expert] = the sum over its pairs of left[pair / left_pairs]^T right[pair / right_pairs]
//
// So a tensor has a row for each pair, or one for each token, which its pairs share. The experts' weights are one
// matrix, each expert's rows below the last one's. If it is quantized, only tiles of it are ever dequantized.
#pragma once

#include "core/expert_sort.h"
#include "core/quantize.h"

namespace tinsmith {

// The rows of a contiguous tensor.
struct PairRows {
  u32 width;
  u32 pairs;  // that share a row
  u32 wide;   // whether each is aligned for 16-byte access
  u32 padding;
};

struct ExpertMatmulShared {
  QuantizedLayout weight;  // a plain one has no offsets
  RoutingShape routing;
  PairRows input;
  PairRows output;
  u32 wide_weight;
  u32 biased;
};

struct ExpertGradientShared {
  RoutingShape routing;
  PairRows left;
  PairRows right;
  u32 wide_output;
  u32 padding;
};

}  // namespace tinsmith

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// An item of a CPU's work is a tile of the output.
inline constexpr u64 kCpuTileRows = 128;
inline constexpr u64 kCpuTileColumns = 256;

// One of `count` equal shares of a call's work. Python ends Metal's command buffer after each.
struct CallPart {
  u64 index = 0;
  u64 count = 1;
};

struct ExpertMatmulCall {
  Operand input{};
  void* routing = nullptr;
  QuantizedWeight weight{};
  Operand bias{};  // [experts, output's width], or empty
  Operand output{};
  bool transposed = false;  // whether an expert's matrix is [output's width, input's width], as nn.Linear's is
  ExpertMatmulShared shared{};
  CallPart part{};

  [[nodiscard]] Work work() const {
    const u64 tiles = tile_count(shared.routing, kCpuTileRows) * divide_up(shared.output.width, kCpuTileColumns);
    return {"expert_matmul", tiles, kCpuTileColumns * shared.input.width};
  }
};

struct ExpertGradientCall {
  Operand left{};
  Operand right{};
  void* routing = nullptr;
  Operand output{};  // [experts, left's width, right's width]
  ExpertGradientShared shared{};
  CallPart part{};

  // Here the lanes lie along the right rows, so a tile is kCpuTileColumns x kCpuTileRows.
  [[nodiscard]] Work work() const {
    const u64 tiles = divide_up(shared.left.width, kCpuTileColumns) * divide_up(shared.right.width, kCpuTileRows);
    return {"expert_gradient", tiles * shared.routing.experts, kCpuTileRows * kCpuTileColumns};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
