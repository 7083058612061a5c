// The matmul of a few tokens with a range of a weight's rows, which are widened or dequantized in registers.
//
// The inputs are widened a chunk of columns at a time, which stays in the first cache for a tile of rows. Each block of
// weights is decoded once for all tokens, and each token's sum has the same order however many there are.
#include "cpu/kernels/dot.h"
#include "cpu/kernels/quantized_blocks.h"

#include "core/quantized_matmul.h"
#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr u64 kTileRows = 32;
constexpr u64 kChunkBlocks = 64;  // of all tokens together: 16 KiB

u64 lesser(u64 left, u64 right) { return left < right ? left : right; }

template <int Type, int Bits>
class Matmul {
 public:
  Matmul(const QuantizedMatmulCall& call, u64 first_token, u64 tokens)
      : call_(call),
        blocks_(call.weight),
        columns_(call.weight.shape.columns),
        first_token_(first_token),
        tokens_(tokens) {}

  void multiply_tile(u64 first_row, u64 rows) {
    std::memset(sums_, 0, rows * tokens_ * sizeof(F32));
    if (Bits == kPlainBits || columns_ % kWeightBlock == 0) {
      add_chunks(first_row, rows);
    } else {
      add_straddling(first_row, rows);
    }
    if (call_.rank != 0) {
      call_.lora_b.type == Type ? add_adapter<Type>(first_row, rows) : add_adapter<kFloat32>(first_row, rows);
    }
    for (u64 token = 0; token < tokens_; ++token) write_outputs(token, first_row, rows);
  }

 private:
  [[nodiscard]] const Stored<Type>* input(u64 token) const {
    return elements_of<Type>(call_.input) + (first_token_ + token) * columns_;
  }

  void add_chunks(u64 first_row, u64 rows) {
    const u64 step = kChunkBlocks / tokens_ * kWeightBlock;
    for (u64 column = 0; column < columns_; column += step) {
      const u64 width = lesser(step, columns_ - column);
      if (widened_from_ != column) widen_inputs(column, width);
      const u64 first = first_row * columns_ + column;
      const u64 apart = tokens_ == 1 ? rows / kStreams : 0;
      for (u64 row = 0; row < apart; ++row) {
        F32 sums[kStreams];  // in registers
        for (u64 stream = 0; stream < kStreams; ++stream) sums[stream] = sums_[row + stream * apart];
        add_rows<kStreams>(sums, 1, first + row * columns_, apart * columns_, width);
        for (u64 stream = 0; stream < kStreams; ++stream) sums_[row + stream * apart] = sums[stream];
      }
      for (u64 row = apart * kStreams; row < rows; ++row) {
        add_rows<1>(sums_ + row * tokens_, tokens_, first + row * columns_, 0, width);
      }
    }
  }

  // Block by block, and in each token by token. Zeros fill the last block.
  void widen_inputs(u64 column, u64 width) {
    F32* target = inputs_;
    for (u64 block = 0; block < width; block += kWeightBlock) {
      for (u64 token = 0; token < tokens_; ++token) {
        for (u64 at = block; at < block + kWeightBlock; at += kWidth) {
          *target++ = at < width ? read_values<Type>(input(token) + column + at, width - at) : F32{};
        }
      }
    }
    widened_from_ = column;
    ahead_ = (kPrefetchBytes * kWeightBlock / kBlockBytes / (width + 1) + 1) * columns_ * kBlockBytes / kWeightBlock;
  }

  // Adds the products of the chunk with the `width` weights from `first` on, in rows that are `step` weights apart.
  template <u64 Rows>
  TS_FUNCTION void add_rows(F32* sums, u64 tokens, u64 first, u64 step, u64 width) const {
    const u64 whole = width / kWeightBlock;
    const u8* stored[Rows];
    float factors[Rows][kChunkBlocks];
    for (u64 row = 0; row < Rows; ++row, first += step) {
      if constexpr (Bits == kPlainBits) {
        stored[row] = static_cast<const u8*>(call_.weight.handle) + first * sizeof(Stored<Type>);
      } else {
        stored[row] = blocks_.codes(first / kWeightBlock);
        const u64 all_blocks = call_.weight.shape.rows * (columns_ / kWeightBlock);
        for (u64 block = 0; block < whole; block += kWidth) {
          write(factors[row] + block, blocks_.factors(first / kWeightBlock + block, all_blocks));
        }
      }
    }
    for (u64 block = 0; block < whole; ++block) {
      TS_UNROLL
      for (u64 row = 0; row < Rows; ++row) {
        const u8* const source = stored[row] + block * kBlockBytes;
        for (u64 byte = 0; Rows == 1 && byte < kBlockBytes; byte += kCacheLine)
          __builtin_prefetch(source + byte + ahead_);
        add_block(sums + row * tokens, tokens, block, source, Bits == kPlainBits ? 1.0F : factors[row][block]);
      }
    }
    for (u64 row = 0; Bits == kPlainBits && width % kWeightBlock != 0 && row < Rows; ++row) {
      alignas(F32) u8 staged[kBlockBytes] = {};
      std::memcpy(staged, stored[row] + whole * kBlockBytes, width % kWeightBlock * sizeof(Stored<Type>));
      add_block(sums + row * tokens, tokens, whole, staged, 1.0F);
    }
  }

  TS_FUNCTION void add_block(F32* sums, u64 tokens, u64 block, const u8* stored, float factor) const {
    F32 levels[kBlockVectors];
    TS_UNROLL
    for (u64 vector = 0; vector < kBlockVectors; ++vector) {
      const u8* const source = stored + vector * (kBlockBytes / kBlockVectors);
      if constexpr (Bits == kPlainBits) {
        levels[vector] = value_of<Type>(load(reinterpret_cast<const Stored<Type>*>(source)));
      } else if constexpr (Bits == kInt8Bits) {
        levels[vector] = int8_level(load(source));
      } else if (vector % NibbleTable::kVectors == 0) {
        table_.look_up(source, levels + vector);
      }
    }
    for (u64 token = 0; token < tokens; ++token) {
      const F32* const values = inputs_ + (block * tokens + token) * kBlockVectors;
      F32 parts[2] = {levels[0] * values[0], levels[1] * values[1]};  // two chains, each half as long
      TS_UNROLL
      for (u64 vector = 2; vector < kBlockVectors; ++vector) {
        parts[vector % 2] = fused(levels[vector], values[vector], parts[vector % 2]);
      }
      sums[token] = fused(parts[0] + parts[1], splat(factor), sums[token]);
    }
  }

  // The slow way, for rows that begin inside a block.
  void add_straddling(u64 first_row, u64 rows) {
    if constexpr (Bits != kPlainBits) {
      for (u64 index = 0; index < rows * tokens_; ++index) {
        add_products<Type, Bits, 1>(sums_ + index, blocks_, (first_row + index / tokens_) * columns_,
                                    input(index % tokens_), columns_);
      }
    }
  }

  template <int LoraType>
  void add_adapter(u64 first_row, u64 rows) {
    const u64 rank = call_.rank;
    for (u64 row = 0; row < rows; ++row) {
      for (u64 token = 0; token < tokens_; ++token) {
        sums_[row * tokens_ + token] +=
            dot_lanes<kFloat32, LoraType>(elements_of<kFloat32>(call_.hidden) + (first_token_ + token) * rank,
                                          elements_of<LoraType>(call_.lora_b) + (first_row + row) * rank, rank);
      }
    }
  }

  void write_outputs(u64 token, u64 first_row, u64 rows) const {
    float totals[kTileRows] = {};
    for (u64 row = 0; row < rows; ++row) totals[row] = reduce_sum<kWidth>(sums_[row * tokens_ + token])[0];
    Stored<Type>* const outputs = elements_of<Type>(call_.output) + (first_token_ + token) * call_.weight.shape.rows;
    each_stretch(rows, [&](u64 row, u64 count) TS_INLINED {
      const F32 bias =
          call_.bias.count == 0 ? F32{} : read_values<Type>(elements_of<Type>(call_.bias) + first_row + row, count);
      write_values<Type>(outputs + first_row + row, count, read<F32>(totals + row) + bias);
    });
  }

  // The rows that a single token is multiplied with at once. Plain ones wait for memory, which serves several faster.
  static constexpr u64 kStreams = Bits == kPlainBits ? 4 : 1;
  static constexpr u64 kBlockBytes = Bits == kPlainBits ? kWeightBlock * sizeof(Stored<Type>) : kWeightBlock * Bits / 8;

  F32 inputs_[kChunkBlocks * kBlockVectors];
  F32 sums_[kTileRows * kMostMatmulTokens];  // the lanes of each add up to an output
  NibbleTable table_{kNf4Levels};
  const QuantizedMatmulCall& call_;
  QuantizedBlocks<Bits> blocks_;
  u64 columns_;
  u64 first_token_;
  u64 tokens_;
  u64 widened_from_ = ~u64{0};
  u64 ahead_ = 0;  // in bytes: to the same columns of a later row
};

}  // namespace

template <>
void cpu_kernel(const QuantizedMatmulCall& call, u64 begin, u64 end) {
  const auto multiply = [&]<int Type, int Bits>() {
    for (u64 token = 0; token < call.tokens; token += kMostMatmulTokens) {
      Matmul<Type, Bits> matmul(call, token, lesser(kMostMatmulTokens, call.tokens - token));
      for (u64 row = begin; row < end; row += kTileRows) matmul.multiply_tile(row, lesser(kTileRows, end - row));
    }
  };
  if (call.weight.bits == kPlainBits) {
    with_type(call.input.type, [&]<int Type>() { multiply.template operator()<Type, kPlainBits>(); });
  } else {
    with_type_and_bits(call.input.type, call.weight.bits, multiply);
  }
}

}  // namespace tinsmith::TS_LANES
