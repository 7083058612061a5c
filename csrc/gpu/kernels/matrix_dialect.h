// Stands for matrix_dialect_metal.h or matrix_dialect_cuda.h, which give a SIMD group's matmul these words:
//
//   lane_row, lane_column   Of each 8 x 8 fragment a lane holds two neighbours, at this row and from this column.
//   kRowPartner             The lanes of a row differ in bit 0 and in this bit.
//   Left, set_left          An operand of 16 x side, from pairs in that layout. The side is 32 bytes of elements.
//   load_left               The same from group memory, as it lies there or transposed.
//   Right, load_right       An operand of side x side, from group memory, as it lies there or transposed.
//   multiply_add            Adds their product to side / 8 columns of fragments.
//   start_copy, await_copies  16 bytes from device to group memory, in the background where the hardware can.
//   end_copies, await_copies_but  Closes a set of copies; waits for all sets but so many of the latest.
#pragma once
