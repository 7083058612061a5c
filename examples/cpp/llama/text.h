// A text file as tokens: one for each kind of byte that it holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <iterator>
#include <random>
#include <span>
#include <stdexcept>
#include <string>

#include "model.h"

namespace llama {

struct Text {
  explicit Text(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::invalid_argument("cannot read " + path);
    for (const char letter : std::string(std::istreambuf_iterator<char>(file), {})) {
      if (alphabet.find(letter) == std::string::npos) alphabet += letter;
      tokens.push_back(static_cast<std::int64_t>(alphabet.find(letter)));
    }
  }

  std::string alphabet;
  Tokens tokens;
};

// From anywhere in `tokens`, which must be longer than a row.
inline Batch sample_batch(std::span<const std::int64_t> tokens, std::size_t rows, std::size_t length,
                          std::mt19937& random) {
  Batch batch{.inputs = {}, .targets = {}, .length = length};
  for (std::size_t row = 0; row < rows; ++row) {
    const std::span window = tokens.subspan(random() % (tokens.size() - length), length + 1);
    batch.inputs.insert(batch.inputs.end(), window.begin(), window.end() - 1);
    batch.targets.insert(batch.targets.end(), window.begin() + 1, window.end());
  }
  return batch;
}

}  // namespace llama
