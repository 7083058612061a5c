// Running text, in pieces: a tokenizer holds hundreds of bytes for each token while it works.
#pragma once

#include <cstddef>
#include <string_view>

#include "data/reader.h"

namespace tinsmith::data {

inline constexpr std::size_t kPieceBytes = std::size_t{1} << 16U;

// Where the first piece of `text` ends: if possible, at a place that tokenizers never merge across.
std::size_t piece_end(std::string_view text);

class TextReader final : public Reader {
 protected:
  void step(Cursor& cursor) override;
};

}  // namespace tinsmith::data
