#include "collectives.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#include "rules.h"

namespace tinsmith::emulator {
namespace {

using tinsmith_abi::Collective;
using tinsmith_abi::column_of;
using tinsmith_abi::row_of;
using tinsmith_abi::Word;
using Pair = std::array<float, 2>;

constexpr Word kUndefined = ~Word{0};  // NaN as a float.
constexpr unsigned kMatrixSize = 8;

void shuffle(std::span<Exchange> lanes, bool by_xor) {
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
    const Word source = by_xor ? lane ^ lanes[lane].second : lanes[lane].second;
    lanes[lane].result = source < lanes.size() ? lanes[source].first : kUndefined;
  }
}

// Pairwise, as the hardware's butterfly is.
template <class Combine>
void reduce(std::span<Exchange> lanes, Combine combine) {
  for (Exchange& lane : lanes) lane.result = lane.first;
  for (std::size_t stride = 1; stride < lanes.size(); stride *= 2) {
    for (std::size_t lane = 0; lane + stride < lanes.size(); lane += 2 * stride) {
      lanes[lane].result = combine(lanes[lane].result, lanes[lane + stride].result);
    }
  }
  for (Exchange& lane : lanes) lane.result = lanes.front().result;
}

template <class Combine>
void reduce_floats(std::span<Exchange> lanes, Combine combine) {
  const auto unpack = [](Word word) { return std::bit_cast<float>(static_cast<std::uint32_t>(word)); };
  reduce(lanes,
         [&](Word left, Word right) { return std::bit_cast<std::uint32_t>(combine(unpack(left), unpack(right))); });
}

bool signed_less(Word left, Word right) { return static_cast<std::int64_t>(left) < static_cast<std::int64_t>(right); }

void multiply_accumulate(std::span<Exchange> lanes) {
  if (lanes.size() != kSimdWidth) fail("a matmul needs ", kSimdWidth, " lanes, and has ", lanes.size());
  using Matrix = std::array<std::array<float, kMatrixSize>, kMatrixSize>;
  const auto gather = [&](Word Exchange::* operand) {
    Matrix matrix;
    for (unsigned lane = 0; lane < kSimdWidth; ++lane) {
      std::ranges::copy(std::bit_cast<Pair>(lanes[lane].*operand), &matrix[row_of(lane)][column_of(lane)]);
    }
    return matrix;
  };
  const Matrix left = gather(&Exchange::first);
  const Matrix right = gather(&Exchange::second);
  Matrix sum = gather(&Exchange::third);
  for (unsigned row = 0; row < kMatrixSize; ++row) {
    for (unsigned inner = 0; inner < kMatrixSize; ++inner) {
      for (unsigned column = 0; column < kMatrixSize; ++column) {
        sum[row][column] += left[row][inner] * right[inner][column];
      }
    }
  }
  for (unsigned lane = 0; lane < kSimdWidth; ++lane) {
    const auto& row = sum[row_of(lane)];
    lanes[lane].result = std::bit_cast<Word>(Pair{row[column_of(lane)], row[column_of(lane) + 1]});
  }
}

}  // namespace

void resolve(Collective collective, std::span<Exchange> lanes) {
  switch (collective) {
    case Collective::kThreadgroupBarrier:
    case Collective::kSimdgroupBarrier:
    case Collective::kMatrixTransfer:
      break;
    case Collective::kShuffle:
    case Collective::kShuffleXor:
      shuffle(lanes, collective == Collective::kShuffleXor);
      break;
    case Collective::kAny:
      reduce(lanes, std::bit_or());
      break;
    case Collective::kAll:
      reduce(lanes, std::bit_and());
      break;
    case Collective::kSumFloat:
      reduce_floats(lanes, std::plus());
      break;
    case Collective::kSumInteger:
      reduce(lanes, std::plus());
      break;
    case Collective::kMaxFloat:
      reduce_floats(lanes, [](float left, float right) { return std::fmax(left, right); });
      break;
    case Collective::kMaxInteger:
      reduce(lanes, [](Word left, Word right) { return std::max(left, right, signed_less); });
      break;
    case Collective::kMinFloat:
      reduce_floats(lanes, [](float left, float right) { return std::fmin(left, right); });
      break;
    case Collective::kMinInteger:
      reduce(lanes, [](Word left, Word right) { return std::min(left, right, signed_less); });
      break;
    case Collective::kMultiplyAccumulate:
      multiply_accumulate(lanes);
      break;
  }
}

const char* name_of(Collective collective) {
  switch (collective) {
    case Collective::kThreadgroupBarrier:
      return "threadgroup_barrier";
    case Collective::kSimdgroupBarrier:
      return "simdgroup_barrier";
    case Collective::kShuffle:
      return "simd_shuffle";
    case Collective::kShuffleXor:
      return "simd_shuffle_xor";
    case Collective::kAny:
      return "simd_any";
    case Collective::kAll:
      return "simd_all";
    case Collective::kSumFloat:
    case Collective::kSumInteger:
      return "simd_sum";
    case Collective::kMaxFloat:
    case Collective::kMaxInteger:
      return "simd_max";
    case Collective::kMinFloat:
    case Collective::kMinInteger:
      return "simd_min";
    case Collective::kMatrixTransfer:
      return "simdgroup_load or simdgroup_store";
    case Collective::kMultiplyAccumulate:
      return "simdgroup_multiply_accumulate";
  }
  fail("unknown collective");
}

}  // namespace tinsmith::emulator
