// What the ops that take a quantized weight have in common.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "core/quantize.h"
#include "dispatch/target.h"

namespace tinsmith::ops {

// Begins the description of `op<type, bits>` in gpu/kernels/`op`.h.
inline Kernel reading_kernel(const std::string& op, int type, int bits) {
  Kernel kernel;
  kernel.op = op;
  kernel.name = op + (bits == kInt8Bits ? "_int8_" : "_nf4_") + type_name(type);
  kernel.file = "gpu/kernels/" + op + ".h";
  kernel.body = op + "<" + std::to_string(type) + ", " + std::to_string(bits) + ">";
  kernel.scratch = "LevelTable";
  kernel.threads = kRowThreads;
  kernel.resident_groups = 4;
  return kernel;
}

// The shape is passed, since reading the header would make the host wait for a GPU.
inline QuantizedWeight locate_weight(const Target& target, const Tensor& quantized, std::int64_t bits,
                                     std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kLongest = std::numeric_limits<std::int32_t>::max();
  target.require(bits == kNf4Bits || bits == kInt8Bits, "a code", "has 4 or 8 bits");
  target.require(rows > 0 && rows <= kLongest && columns > 0 && columns <= kLongest, "an axis of the weight",
                 "must be from 1 to 2^31 - 1 long");
  target.require(quantized.dtype == Dtype::kUint8, "the quantized weight", "must be uint8");
  QuantizedWeight weight = quantized_weight(static_cast<int>(bits), static_cast<u64>(rows), static_cast<u64>(columns));
  weight.handle = target.buffer(quantized, weight.bytes(), "the quantized weight");
  return weight;
}

}  // namespace tinsmith::ops
