#include "data/text_reader.h"

#include <array>

namespace tinsmith::data {
namespace {

bool is_letter(char byte) { return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z'); }
bool is_visible(char byte) { return static_cast<unsigned char>(byte) > ' '; }

// Each looks at the two bytes before a cut and the two after it.
bool between_words(std::string_view around) { return is_letter(around[1]) && around[2] == ' ' && is_letter(around[3]); }
bool between_lines(std::string_view around) {
  return is_visible(around[0]) && around[1] == '\n' && is_visible(around[2]);
}
bool before_space(std::string_view around) { return is_visible(around[1]) && !is_visible(around[2]); }
bool between_characters(std::string_view around) { return !continues_character(around[2]); }

}  // namespace

std::size_t piece_end(std::string_view text) {
  if (text.size() <= kPieceBytes) return text.size();
  for (const auto suits : std::array{between_words, between_lines, before_space, between_characters}) {
    for (std::size_t cut = kPieceBytes - 1; cut > kPieceBytes / 2; --cut) {
      if (suits(text.substr(cut - 2, 4))) return cut;
    }
  }
  return kPieceBytes;
}

void TextReader::step(Cursor& cursor) {
  emit(cursor.start().line, Event::kRecord, json_string(cursor.take(piece_end(cursor.look(kPieceBytes + 1)))));
}

}  // namespace tinsmith::data
