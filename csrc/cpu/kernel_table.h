// The entry points that each instruction set provides.
#pragma once

#include "core/column_sum_call.h"
#include "core/cross_entropy_call.h"
#include "core/glu_call.h"
#include "core/quantize_call.h"
#include "core/rms_norm_call.h"
#include "core/rope_call.h"
#include "core/square_sum_arguments.h"
#include "core/update_arguments.h"
#include "cpu/attention_work.h"

namespace tinsmith::cpu {

// The elements from item.start to `end` of one tensor. item.start is a multiple of the block size.
struct UpdateSlice {
  void* weights;
  const void* gradients;
  void* first;
  void* second;
  int weight_type;
  int gradient_type;
  int bits;
  int moments;
  UpdateItem item;
  u64 end;
};

struct KernelTable {
  // Returns whether a gradient was non-finite.
  bool (*update)(const UpdateSlice& slice, const UpdateShared& shared);
  float (*square_sum)(const void* tensor, int type, u64 start, u64 end, const SquareSumShared& shared);
  // Each of these does a range: of rows, of elements, of bands of rows, of rows, and of columns.
  void (*rope)(const RopeCall& call, u64 begin, u64 end);
  void (*glu)(const GluCall& call, u64 begin, u64 end);
  void (*rms_norm)(const RmsNormCall& call, u64 begin, u64 end);
  void (*cross_entropy)(const CrossEntropyCall& call, u64 begin, u64 end);
  void (*column_sum)(const ColumnSumCall& call, u64 begin, u64 end);
  // Likewise: of groups, of the output's elements, and of the weight's rows.
  void (*quantize)(const QuantizeCall& call, u64 begin, u64 end);
  void (*dequantize)(const DequantizeCall& call, u64 begin, u64 end);
  void (*quantized_matmul)(const QuantizedMatmulCall& call, u64 begin, u64 end);
  void (*attention_forward)(const AttentionWork& work, u64 item, AttentionScratch& scratch);
  void (*attention_backward)(const AttentionWork& work, u64 item, AttentionScratch& scratch);
  // Adds up one key head's parts, and writes its dK and dV.
  void (*attention_sums)(const AttentionWork& work, u64 head);
};

// That of the instruction set in use.
const KernelTable& kernels();

}  // namespace tinsmith::cpu
