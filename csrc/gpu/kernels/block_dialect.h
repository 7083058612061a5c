// Stands for block_dialect_metal.h or block_dialect_cuda.h, which multiply a block of 16 rows of a weight with 8
// tokens, both from registers. The four lanes of a row (matrix_dialect.h) each hold a quarter of the block's columns.
//
//   lane_quarter, of_quarter      Which quarter a lane holds, and a value of the lane of its row that holds another.
//   input_token, input_column     Where each of the two runs of inputs lies that a lane must bring.
//   level_operand, int8_operand   A weight's level as one word, with all or nearly all of its bits.
//   multiply_block                Adds the products to a lane's share of 16 rows and 8 tokens.
#pragma once
