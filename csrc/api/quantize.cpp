#include "tinsmith/quantize.h"

#include <array>
#include <bit>
#include <cstring>

#include "api/spans.h"
#include "core/quantized_matmul.h"
#include "cpu/run.h"

namespace tinsmith {
namespace {

constexpr std::array kMagic = {'T', 'S', 'Q', 'W'};
constexpr u16 kVersion = 1;
constexpr u64 kLongestAxis = (u64{1} << 31) - 1;

struct Header {
  std::array<char, 4> magic;
  u16 version;
  u16 bits;
  u32 rows;
  u32 columns;
};
static_assert(sizeof(Header) == kCodesOffset && std::endian::native == std::endian::little);

bool is_axis(u64 length) { return length > 0 && length <= kLongestAxis; }

QuantizedWeight read_weight(std::span<const std::byte> quantized, const char* function) {
  Header header{};
  if (quantized.size() >= sizeof header) std::memcpy(&header, quantized.data(), sizeof header);
  require(header.magic == kMagic, function, "these bytes are not a quantized weight");
  require(header.version <= kVersion, function, "the weight was quantized in a newer format; upgrade Tinsmith");
  QuantizedWeight weight = quantized_weight(header.bits, header.rows, header.columns);
  require(header.version > 0 && (header.bits == kNf4Bits || header.bits == kInt8Bits) && is_axis(header.rows) &&
              is_axis(header.columns) && quantized.size() == weight.bytes(),
          function, "the quantized weight is damaged: its header and its size disagree");
  weight.handle = const_cast<std::byte*>(quantized.data());  // which is only read
  return weight;
}

}  // namespace

std::vector<std::byte> quantize(Input weight, const QuantizedShape& shape, const ParallelFor& parallel_for) {
  require(is_axis(shape.rows) && is_axis(shape.columns), "quantize", "an axis must be from 1 to 2^31 - 1 long");
  const int bits = shape.scheme == Scheme::kInt8 ? kInt8Bits : kNf4Bits;
  QuantizeCall call{.values = operand_of(weight), .weight = quantized_weight(bits, shape.rows, shape.columns)};
  require(call.values.count == call.weight.count(), "quantize", "the weight needs rows x columns elements");

  std::vector<std::byte> quantized(call.weight.bytes());
  const Header header{kMagic, kVersion, static_cast<u16>(bits), static_cast<u32>(shape.rows),
                      static_cast<u32>(shape.columns)};
  std::memcpy(quantized.data(), &header, sizeof header);
  call.weight.handle = quantized.data();
  cpu::run(call, parallel_for);
  for (u64 offset = call.weight.shape.grids_offset; offset < call.weight.shape.scales_offset; offset += sizeof(u32)) {
    u32 grid = 0;
    std::memcpy(&grid, &quantized[offset], sizeof grid);
    require(grid < kUnquantizableBits, "quantize", "a weight is NaN, infinite, or beyond 1e36");
  }
  return quantized;
}

QuantizedShape quantized_shape(std::span<const std::byte> quantized) {
  const QuantizedWeight weight = read_weight(quantized, "quantized_shape");
  return {weight.bits == kInt8Bits ? Scheme::kInt8 : Scheme::kNf4, weight.shape.rows, weight.shape.columns};
}

void dequantize(std::span<const std::byte> quantized, Output rows, std::size_t first_row,
                const ParallelFor& parallel_for) {
  const QuantizedWeight weight = read_weight(quantized, "dequantize");
  const Operand output = operand_of(rows);
  const QuantizedLayout& shape = weight.shape;
  require(output.count % shape.columns == 0 && first_row <= shape.rows &&
              output.count / shape.columns <= shape.rows - first_row,
          "dequantize", "the output must hold whole rows that the weight has");
  cpu::run(dequantize_call(weight, output, first_row, 0, shape.columns), parallel_for);
}

void quantized_linear(Input x, std::span<const std::byte> quantized, Output y, const ParallelFor& parallel_for) {
  QuantizedMatmulCall call{
      .input = operand_of(x), .weight = read_weight(quantized, "quantized_linear"), .output = operand_of(y)};
  const QuantizedLayout& shape = call.weight.shape;
  call.tokens = call.input.count / shape.columns;
  require(call.input.count % shape.columns == 0, "quantized_linear", "the rows of x must be as long as the weight's");
  require(call.output.type == call.input.type && call.output.count == call.tokens * shape.rows, "quantized_linear",
          "y needs the type of x, and a row for each of its rows");
  cpu::run(call, parallel_for);
}

}  // namespace tinsmith
