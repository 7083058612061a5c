// Stands for warpgroup_dialect_metal.h or warpgroup_dialect_cuda.h, which have the words of warpgroup_matmul.h.
//
// A warpgroup is four SIMD groups of a Hopper GPU, whose matmuls read both operands from group memory and run in the
// background. Any other GPU gets the same results from its SIMD groups, slowly, which serves the checks.
//
//   start_warpgroup_product       With TS_HAS_WARPGROUPS: adds [64 x 16] [16 x 128], from swizzled lines of 64.
//   begin_products, end_products  Around a set of those.
//   await_products_but            Waits for all sets but so many of the latest. `settle` the sums after the last.
//   show_to_warpgroups            Comes between a thread's stores to an operand and the barrier before its use.
//   uniform                       A value that a SIMD group's lanes share, now known to the compiler as such.
//   start_word_copy               As start_copy, for 4 bytes.
//   choose_bytes                  Four of eight bytes, each named by a nibble.
#pragma once
