// The matmul of a few tokens: its GPU kernels' variants, their launch plans, and the checks of a call.
#include "core/quantized_matmul.h"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "dispatch/registry.h"
#include "gpu/rows.h"
#include "ops/quantized/weight.h"

namespace tinsmith::ops {
namespace {

using std::int64_t;
using Tensors = std::vector<Tensor>;

constexpr u64 kSlowPathCost = 4;
constexpr u64 kSimdWidth = 32;
constexpr u64 kGroupsAtOnce = 256;  // about what an H100 holds
constexpr u64 kMostRounds = 8;      // of kFragmentRows rows, for one group

// Apple's matrix instructions run on the same units as all arithmetic, so a fragment's idle tokens cost time there.
constexpr u64 kMostScalarTokens = 2;

Kernel matmul_kernel(const std::string& stem, int type, int bits) {
  Kernel kernel = reading_kernel(stem, type, bits);
  kernel.op = "quantized_matmul";
  kernel.slots = {reads(type), {"u32", false}, reads(type), reads(kFloat32), {"u8", false}, writes(type)};
  kernel.shared = TS_STRUCT(QuantizedMatmulShared);
  kernel.item = TS_STRUCT(QuantizedMatmulItem);
  return kernel;
}

Kernel scalar_kernel(int type, int bits) { return matmul_kernel("quantized_matmul", type, bits); }

// For `fragments` times kFragmentTokens tokens.
Kernel fragments_kernel(int type, int bits, u64 fragments) {
  Kernel kernel = matmul_kernel("quantized_fragments", type, bits);
  kernel.name = scalar_kernel(type, bits).name + "_fragments_" + std::to_string(fragments * kFragmentTokens);
  const std::string arguments = std::to_string(type) + ", " + std::to_string(bits) + ", " + std::to_string(fragments);
  kernel.body = "quantized_fragments<" + arguments + ">";
  kernel.scratch = "FragmentScratch<" + arguments + ">";
  kernel.resident_groups = 2;
  return kernel;
}

// A quantized weight is aligned for wide access.
bool is_wide(const QuantizedMatmulCall& call) {
  return call.weight.shape.columns % kMatmulSpan == 0 && aligned(call.input);
}

bool takes_fragments(const Device& device, const QuantizedMatmulCall& call) {
  // In fp32 a product on tensor cores takes three instructions.
  const u64 most_scalar = device.dialect() == Dialect::kMetal ? kMostScalarTokens : call.input.type == kFloat32 ? 1 : 0;
  return call.tokens > most_scalar && is_wide(call) && call.weight.shape.columns % kWeightBlock == 0 &&
         device.multiplies_matrices();
}

// Starting a group takes longer than multiplying its first rows. So it gets more, as far as there are groups to spare.
u64 rows_of_a_group(std::span<const QuantizedMatmulCall> calls) {
  u64 rows = 0;
  for (const QuantizedMatmulCall& call : calls) rows += call.weight.shape.rows;
  return kFragmentRows * std::min(divide_up(rows, kFragmentRows * kGroupsAtOnce), kMostRounds);
}

// No `group_rows` stands for the scalar kernel.
void add_layer(Batch& batch, const QuantizedMatmulCall& call, u64 group_rows) {
  const bool in_fragments = group_rows != 0;
  const QuantizedWeight& weight = call.weight;
  const u64 columns = weight.shape.columns;
  const bool wide = is_wide(call);
  const bool lora_wide = aligned(call.hidden, {call.rank}) && aligned(call.lora_b, {call.rank});
  // On an M1 a weight's products with a fragment's tokens take about as long as an elementwise op's one element. And
  // however short a row is, it takes a SIMD group a turn.
  const u64 passes = in_fragments ? divide_up(call.tokens, kFragmentTokens) : call.tokens * (wide ? 1 : kSlowPathCost);
  const u64 row_cost = passes * std::max(columns, kSimdWidth * kMatmulSpan) + call.tokens * call.rank;
  const auto handle = [&](const Operand& tensor) { return tensor.count != 0 ? tensor.handle : weight.handle; };
  slice_rows(weight.shape.rows, row_cost, wide, [&](const RowSlice& rows) {
    const QuantizedMatmulItem item{.rows = rows,
                                   .shape = weight.shape,
                                   .biased = call.bias.count != 0 ? 1U : 0U,
                                   .rank = static_cast<u32>(call.rank),
                                   .lora_type = static_cast<u32>(call.lora_b.type),
                                   .lora_wide = lora_wide ? 1U : 0U};
    const u64 groups = in_fragments ? divide_up(rows.count, group_rows)
                                    : divide_up(divide_up(rows.count, kMatmulRows) * call.tokens, kStretchItems);
    batch.add({call.input.handle, weight.handle, handle(call.bias), handle(call.hidden), handle(call.lora_b),
               call.output.handle},
              item, groups);
  });
}

// The calls have one input, and codes of one size.
void launch_quantized_matmuls(Device& device, std::span<const QuantizedMatmulCall> calls) {
  const QuantizedMatmulCall& first = calls.front();
  const bool in_fragments = std::ranges::all_of(calls, [&](const auto& call) { return takes_fragments(device, call); });
  const u64 group_rows = in_fragments ? rows_of_a_group(calls) : 0;
  Batch batch(QuantizedMatmulShared{static_cast<u32>(first.tokens), static_cast<u32>(first.weight.shape.columns),
                                    static_cast<u32>(group_rows), 0});
  for (const QuantizedMatmulCall& call : calls) add_layer(batch, call, group_rows);
  device.launch(in_fragments
                    ? fragments_kernel(first.input.type, first.weight.bits, divide_up(first.tokens, kFragmentTokens))
                    : scalar_kernel(first.input.type, first.weight.bits),
                batch);
}

QuantizedWeight plain_weight(const Target& target, const Tensor& weight, const Tensor& input, int64_t rows,
                             int64_t columns) {
  target.require(target.gpu() == nullptr, "a plain weight", "must be on the CPU");
  target.require(weight.dim() == 2 && weight.size(0) == rows && weight.size(1) == columns && weight.numel > 0 &&
                     weight.dtype == input.dtype,
                 "a plain weight", "must have the input's dtype and the given shape, and not be empty");
  return {.handle = target.contiguous(weight, "the weight").handle,
          .bits = kPlainBits,
          .shape = {static_cast<u64>(rows), static_cast<u64>(columns), 0, 0}};
}

void add_adapter(QuantizedMatmulCall& call, const Target& target, const Tensor& hidden, const Tensor& lora_b) {
  call.hidden = target.contiguous(hidden, "the adapter's hidden activation");
  call.lora_b = target.contiguous(lora_b, "lora_b");
  target.require(lora_b.dim() == 2 && lora_b.row_count() == call.weight.shape.rows &&
                     (call.lora_b.type == call.input.type || call.lora_b.type == kFloat32),
                 "lora_b", "must be fp32 or have the input's dtype, with a row for each of the weight's");
  call.rank = target.axis_size(lora_b, 1);
  target.require(call.hidden.type == kFloat32 && call.hidden.count == call.tokens * call.rank,
                 "the adapter's hidden activation", "must be fp32, with a row for each token as long as lora_b's");
}

// The lists have a tensor for each layer, which is empty where it has no bias or no adapter. If no layer has one, the
// list may be empty. With no bits, the weights are plain matrices.
void quantized_matmul(const Target& target, const Tensor& input, const Tensors& weights, const Tensors& biases,
                      const Tensors& hidden, const Tensors& lora_b, const Tensors& outputs, int64_t bits) {
  const auto has_each = [&](const Tensors& list) { return list.size() == weights.size(); };
  target.require(!weights.empty() && has_each(outputs) && (biases.empty() || has_each(biases)) &&
                     (hidden.empty() || has_each(hidden)) && lora_b.size() == hidden.size(),
                 "each list", "must have a tensor for each of one or more weights");
  const u64 tokens = input.row_count();
  const auto columns = static_cast<int64_t>(input.row_width());
  target.require(input.numel > 0 && tokens <= kMostMatmulTokens, "the input", "must have from 1 to 16 rows");
  std::vector<QuantizedMatmulCall> calls;
  for (std::size_t layer = 0; layer < weights.size(); ++layer) {
    const auto rows = static_cast<int64_t>(outputs[layer].row_width());
    QuantizedMatmulCall call{.input = target.contiguous(input, "the input"),
                             .weight = bits == kPlainBits ? plain_weight(target, weights[layer], input, rows, columns)
                                                          : locate_weight(target, weights[layer], bits, rows, columns),
                             .output = target.contiguous(outputs[layer], "an output"),
                             .tokens = tokens};
    target.require(outputs[layer].row_count() == tokens && call.output.type == call.input.type, "an output",
                   "must have the input's dtype, and a row for each of its rows");
    if (!biases.empty()) call.bias = target.contiguous(biases[layer], "a bias");
    target.require(call.bias.count == 0 || (biases[layer].numel == rows && call.bias.type == call.input.type), "a bias",
                   "must have the input's dtype, and an element for each row of its weight");
    if (!hidden.empty() && hidden[layer].numel + lora_b[layer].numel != 0) {
      add_adapter(call, target, hidden[layer], lora_b[layer]);
    }
    calls.push_back(call);
  }
  if (target.gpu() != nullptr) {
    launch_quantized_matmuls(*target.gpu(), calls);
  } else {
    for (const QuantizedMatmulCall& call : calls) cpu::run(call, target.threads());
  }
}

}  // namespace

void register_quantized_matmul(Registry& registry) {
  registry.add_op<quantized_matmul>(
      "quantized_matmul_kernel(Tensor input, Tensor[] weights, Tensor[] biases, Tensor[] hidden, Tensor[] lora_b, "
      "Tensor(a!)[] outputs, int bits, bool emulate) -> ()");
  for (const int type : kTypes) {
    for (const int bits : {kInt8Bits, kNf4Bits}) {
      registry.add_kernel(scalar_kernel(type, bits));
      for (u64 fragments = 1; fragments <= kMostMatmulTokens / kFragmentTokens; ++fragments) {
        registry.add_kernel(fragments_kernel(type, bits, fragments));
      }
    }
  }
}

}  // namespace tinsmith::ops
