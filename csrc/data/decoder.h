// Bytes to valid UTF-8 with "\n" for every line ending, in the encodings that editors really write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tinsmith::data {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

constexpr bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }
constexpr bool is_high_surrogate(char32_t unit) { return unit >= 0xD800 && unit < 0xDC00; }
constexpr bool is_low_surrogate(char32_t unit) { return unit >= 0xDC00 && unit < 0xE000; }

class Decoder {
 public:
  struct Encoding {
    std::string_view name;
    std::size_t unit_bytes;
    bool big_endian;
  };

  // Appends to `text`. The bytes may end anywhere, in mid-character too. Throws InputError.
  void feed(std::string_view bytes, bool last, std::string& text);

 private:
  // Each takes one character or more from the front of `bytes` and returns how many bytes that was; 0 if too few.
  std::size_t take_narrow(std::string_view bytes, std::string& text);
  std::size_t take_wide(std::string_view bytes, Encoding encoding, std::string& text);
  void put(char32_t character, std::string& text);
  [[noreturn]] void refuse(char byte, std::string_view encoding) const;

  std::string pending_;
  std::optional<Encoding> encoding_;
  std::int64_t line_ = 1;
  std::optional<char32_t> previous_;
};

}  // namespace tinsmith::data
