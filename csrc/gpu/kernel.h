// One variant of a GPU kernel: enough to write its entry point in either dialect.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "core/operand.h"

namespace tinsmith::gpu {

enum class Dialect { kMetal, kCuda };

struct Slot {
  std::string element;  // a type, as device code names it inside namespace tinsmith::lanes
  bool written = false;
};

struct Struct {
  std::string name;
  std::size_t bytes = 0;  // a multiple of 8; the entry point asserts that the device agrees
};

#define TS_STRUCT(type) (::tinsmith::gpu::Struct{#type, sizeof(type)})

// The entry point calls body(slot..., shared, item, [scratch,] group, thread_index) on a one-dimensional grid.
struct Kernel {
  std::string op;    // what launches are counted under
  std::string name;  // unique to the variant, and an identifier
  std::string file;  // the header that defines the body, from csrc/
  std::string body;  // with its template arguments
  std::vector<Slot> slots;
  Struct shared;            // scalars that a batch has in common
  Struct item;              // scalars of one dispatch
  std::string scratch;      // the type of the group's shared memory, if it has any
  u32 threads = 0;          // of a group
  u32 resident_groups = 1;  // how many groups CUDA's compiler must leave registers for on one multiprocessor
  u32 scratch_bytes = 0;    // must be given past 48 KiB, which CUDA grants only at the launch
};

// Device code's name for an element type of core/types.h, as it is stored.
inline std::string stored_type(int type) { return "Stored<" + std::to_string(type) + ">"; }

// Slots for tensors of such a type.
inline Slot reads(int type) { return {stored_type(type), false}; }
inline Slot writes(int type) { return {stored_type(type), true}; }

// Begins the description of `op<types...>` in gpu/kernels/`stem`.h. The variant is named like rope_bf16_fp32.
inline Kernel typed_kernel(const std::string& stem, const std::string& op, std::initializer_list<int> types,
                           u32 threads) {
  Kernel kernel;
  kernel.op = kernel.name = kernel.body = op;
  kernel.file = "gpu/kernels/" + stem + ".h";
  const char* separator = "<";
  for (const int type : types) {
    kernel.name.append("_").append(type_name(type));
    kernel.body.append(std::exchange(separator, ", ")).append(std::to_string(type));
  }
  kernel.body += ">";
  kernel.threads = threads;
  return kernel;
}

}  // namespace tinsmith::gpu
