// Stands for block_dialect_metal.h or block_dialect_cuda.h, which multiply a block of 16 rows of a weight with 8
// tokens, both from registers. The four lanes of a row (matrix_dialect.h) each hold a quarter of it (quarters.h).
//
//   lane_quarter, of_quarter        Which quarter a lane holds, and a value of the lane of its row that holds another.
//   input_run                       Each of the two runs of inputs that a lane must bring.
//   kSpareRegisters                 Whether a lane has room for the inputs of several blocks.
//   BlockLevels, fill_block_levels  NF4's levels, in group memory. All threads fill them, and then meet at a barrier.
//   multiply_block                  Turns zeros into a lane's share of the levels' products, for each 8 tokens.
#pragma once
