#include "ops/experts/tiles.h"

#include <string>

#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

// A group does rows x columns of the output, `depth` of the inner axis at a time, and each of its SIMD groups a part.
struct TileSizes {
  int rows;
  int columns;
  int depth;
  int simd_rows;
  int simd_columns;
  int stages;
  u32 resident_groups;
};

// A lane sums 32 floats, and a group takes at most 18 KiB, so that several fit on an Apple core.
constexpr TileSizes kMetalTiles = {64, 64, 32, 32, 32, 1, 2};
// Every CUDA card with these tensor cores grants a group 99 KiB. The 16-bit sizes were the fastest of seven on an H100.
constexpr TileSizes kCudaTiles = {128, 128, 64, 64, 32, 2, 2};
constexpr TileSizes kCudaFloatTiles = {64, 64, 32, 32, 32, 2, 2};

// Multiply-adds that take as long as copying an element: a slice is then 2^34 of them, about 20 ms on an M1.
constexpr u64 kProductsPerElement = 256;
constexpr u64 kCudaGroupCost = 16;  // only keeps a slice below the most groups of a dispatch
constexpr u64 kMatvecPairs = 2;     // for each expert, up to which tiles would be mostly empty
constexpr u64 kMatvecRows = u64{kRowThreads} / 32 * kMatmulRows;  // of a group

const TileSizes& tile_sizes(int type, Dialect dialect) {
  return dialect == Dialect::kMetal ? kMetalTiles : type == kFloat32 ? kCudaFloatTiles : kCudaTiles;
}

Kernel tile_kernel(const std::string& op, const std::string& variant, int type, bool left_transposed,
                   bool right_transposed, const TileSizes& sizes) {
  std::string shape = "MatmulShape<" + std::to_string(type) + (left_transposed ? ", true" : ", false") +
                      (right_transposed ? ", true" : ", false");
  Kernel kernel;
  kernel.op = op;
  kernel.name = op + "_" + variant + type_name(type);
  for (const int size : {sizes.rows, sizes.columns, sizes.depth, sizes.simd_rows, sizes.simd_columns, sizes.stages}) {
    shape.append(", ").append(std::to_string(size));
    kernel.name.append("_").append(std::to_string(size));
  }
  kernel.file = "gpu/kernels/expert_matmul.h";
  kernel.body = op + "<tinsmith::lanes::" + shape + ">";
  kernel.item = TS_STRUCT(RowSlice);
  kernel.scratch = "MatmulScratch<" + shape + "> >";
  kernel.threads = static_cast<u32>(sizes.rows / sizes.simd_rows * (sizes.columns / sizes.simd_columns) * 32);
  kernel.resident_groups = sizes.resident_groups;
  constexpr int kChunk = kWideBytes;  // pads each line
  constexpr int kTableBytes = 16 * sizeof(float);
  const int lines = (left_transposed ? sizes.depth : sizes.rows) + (right_transposed ? sizes.columns : sizes.depth);
  const int stage = (sizes.rows + sizes.columns) * sizes.depth * element_bytes(type) + lines * kChunk;
  kernel.scratch_bytes = static_cast<u32>(sizes.stages * stage + kTableBytes);
  return kernel;
}

std::string scheme_prefix(int bits) { return bits == kPlainBits ? "" : bits == kInt8Bits ? "int8_" : "nf4_"; }

void set_matmul_arguments(Kernel& kernel, int type) {
  kernel.slots = {reads(type), {"u32", false}, {"u8", false}, reads(type), writes(type)};
  kernel.shared = TS_STRUCT(ExpertMatmulShared);
}

Kernel matmul_kernel(int type, int bits, bool transposed, const TileSizes& sizes) {
  Kernel kernel = tile_kernel("expert_matmul", (transposed ? "transposed_" : "") + scheme_prefix(bits), type, false,
                              transposed, sizes);
  kernel.body.append(", ").append(std::to_string(bits)).append(">");
  set_matmul_arguments(kernel, type);
  return kernel;
}

Kernel matvec_kernel(int type, int bits) {
  Kernel kernel;
  kernel.op = "expert_matmul";
  kernel.name = "expert_matmul_decoding_" + scheme_prefix(bits) + type_name(type);
  kernel.file = "gpu/kernels/expert_matvec.h";
  kernel.body = "expert_matvec<" + std::to_string(type) + ", " + std::to_string(bits) + ">";
  set_matmul_arguments(kernel, type);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.scratch = "LevelTable";
  kernel.threads = kRowThreads;
  kernel.resident_groups = 4;
  return kernel;
}

Kernel gradient_kernel(int type, const TileSizes& sizes) {
  Kernel kernel = tile_kernel("expert_gradient", "", type, true, false, sizes);
  kernel.body += " >";
  kernel.slots = {reads(type), reads(type), {"u32", false}, writes(type)};
  kernel.shared = TS_STRUCT(ExpertGradientShared);
  return kernel;
}

// As slice_rows, over this part's share of the rows.
template <class Add>
void slice_part(u64 rows, const CallPart& part, u64 cost, const Add& add) {
  const u64 first = rows * part.index / part.count;
  slice_rows(rows * (part.index + 1) / part.count - first, std::max<u64>(cost, 1), false, [&](RowSlice slice) {
    slice.first += first;
    add(slice);
  });
}

}  // namespace

void launch_expert_matmul(Device& device, const ExpertMatmulCall& call) {
  const ExpertMatmulShared& shared = call.shared;
  const int type = call.input.type;
  Batch batch(shared);
  const auto add_rows = [&](u64 rows, u64 cost, u64 groups_each) {
    void* const bias = shared.biased != 0 ? call.bias.handle : call.input.handle;
    slice_part(rows, call.part, cost, [&](const RowSlice& slice) {
      batch.add({call.input.handle, call.routing, call.weight.handle, bias, call.output.handle}, slice,
                slice.count * groups_each);
    });
  };
  if (call.transposed && shared.routing.pairs <= kMatvecPairs * shared.routing.experts) {
    const u64 groups = divide_up(shared.output.width, kMatvecRows);
    // However short a row is, it takes a SIMD group a turn.
    add_rows(shared.routing.pairs, groups * kMatvecRows * std::max<u64>(shared.input.width, u64{32} * kMatmulSpan),
             groups);
    return device.launch(matvec_kernel(type, call.weight.bits), batch);
  }
  const TileSizes& sizes = tile_sizes(type, device.dialect());
  const u64 groups = divide_up(shared.output.width, sizes.columns);
  const u64 products = groups * sizes.rows * sizes.columns * std::max<u64>(shared.input.width, sizes.depth);
  add_rows(tile_count(shared.routing, sizes.rows), products / kProductsPerElement, groups);
  device.launch(matmul_kernel(type, call.weight.bits, call.transposed, sizes), batch);
}

void launch_expert_gradient(Device& device, const ExpertGradientCall& call) {
  const ExpertGradientShared& shared = call.shared;
  const TileSizes& sizes = tile_sizes(call.left.type, device.dialect());
  const u64 tiles = divide_up(shared.left.width, sizes.rows) * divide_up(shared.right.width, sizes.columns);
  const u64 products = tile_count(shared.routing, sizes.depth) * sizes.depth * sizes.rows * sizes.columns;
  Batch batch(shared);
  // Each slice reads all rows again, so CUDA, which has no watchdog, takes as few as it can.
  const u64 cost =
      device.dialect() == Dialect::kMetal ? products / kProductsPerElement : kCudaGroupCost * shared.routing.experts;
  slice_part(tiles, call.part, cost, [&](const RowSlice& slice) {
    batch.add({call.left.handle, call.right.handle, call.routing, call.output.handle}, slice,
              u64{slice.count} * shared.routing.experts);
  });
  device.launch(gradient_kernel(call.left.type, sizes), batch);
}

void add_expert_matmul_kernels(Registry& registry) {
  for (const int type : kTypes) {
    for (const Dialect dialect : {Dialect::kMetal, Dialect::kCuda}) {
      const TileSizes& sizes = tile_sizes(type, dialect);
      registry.add_kernel(gradient_kernel(type, sizes), dialect);
      for (const int bits : {kPlainBits, kInt8Bits, kNf4Bits}) {
        registry.add_kernel(matvec_kernel(type, bits), dialect);
        for (const bool transposed : {false, true}) {
          registry.add_kernel(matmul_kernel(type, bits, transposed, sizes), dialect);
        }
      }
    }
  }
}

}  // namespace tinsmith::ops
