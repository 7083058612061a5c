// A 128-bit digest that is the same on every machine. It notices change and damage; it is no defence against forgery.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace tinsmith::data {

static_assert(std::endian::native == std::endian::little, "digests and stores are defined as little-endian");

// SplitMix64's output function: a bijection in which every bit of the result depends on every bit of `value`.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15U;
  value = (value ^ value >> 30U) * 0xBF58476D1CE4E5B9U;
  value = (value ^ value >> 27U) * 0x94D049BB133111EBU;
  return value ^ value >> 31U;
}

struct Digest {
  std::array<std::uint64_t, 2> halves{0, 1};

  void add(std::uint64_t word) {
    halves[0] = scramble(halves[0] ^ word);
    halves[1] = scramble(halves[1] + std::rotl(word, 32));
  }

  // Takes eight bytes at a time, so a long run may be given in parts of any multiple of eight.
  void add(std::span<const std::byte> bytes) {
    std::uint64_t word = 0;
    for (; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
      std::memcpy(&word, bytes.data(), sizeof word);
      add(word);
    }
    if (bytes.empty()) return;
    word = 0;
    std::memcpy(&word, bytes.data(), bytes.size());
    add(word);
  }

  bool operator==(const Digest&) const = default;
};

}  // namespace tinsmith::data
