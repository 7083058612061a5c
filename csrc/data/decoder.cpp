#include "data/decoder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "data/errors.h"

namespace tinsmith::data {
namespace {

using namespace std::string_view_literals;
using Encoding = Decoder::Encoding;

constexpr std::size_t kSniffedBytes = 4096;
constexpr char32_t kMark = 0xFEFF;
constexpr Encoding kUtf8{"UTF-8", 1, false};
constexpr Encoding kUtf16Little{"UTF-16LE", 2, false};
constexpr Encoding kUtf16Big{"UTF-16BE", 2, true};
// UTF-32's little-endian mark starts with UTF-16's, so it has to be tried first.
constexpr std::array kMarked{
    std::pair{"\xFF\xFE\0\0"sv, Encoding{"UTF-32LE", 4, false}},
    std::pair{"\0\0\xFE\xFF"sv, Encoding{"UTF-32BE", 4, true}},
    std::pair{"\xFF\xFE"sv, kUtf16Little},
    std::pair{"\xFE\xFF"sv, kUtf16Big},
};
// The least character that UTF-8 writes in 1, 2, 3 and 4 bytes.
constexpr std::array<char32_t, 4> kLeastOfLength{0, 0x80, 0x800, 0x10000};

Encoding encoding_of(std::string_view start) {
  for (const auto& [mark, encoding] : kMarked) {
    if (start.starts_with(mark)) return encoding;
  }
  // Unmarked UTF-16 shows itself by the zero half of its ASCII characters, which UTF-8 text never has.
  std::array<std::size_t, 2> zeros{};
  for (std::size_t index = 0; index < start.size(); ++index) zeros[index % 2] += start[index] == 0 ? 1 : 0;
  const std::size_t half = start.size() / 4;
  if (zeros[1] > half && half > zeros[0]) return kUtf16Little;
  if (zeros[0] > half && half > zeros[1]) return kUtf16Big;
  return kUtf8;
}

bool is_character(char32_t code) { return code <= 0x10FFFF && !is_high_surrogate(code) && !is_low_surrogate(code); }

char32_t unit_at(std::string_view bytes, Encoding encoding) {
  char32_t unit = 0;
  for (std::size_t index = 0; index < encoding.unit_bytes; ++index) {
    const std::size_t place = encoding.big_endian ? index : encoding.unit_bytes - 1 - index;
    unit = unit << 8U | static_cast<unsigned char>(bytes[place]);
  }
  return unit;
}

void append_utf8(char32_t character, std::string& text) {
  constexpr std::array<char32_t, 4> kLeads{0, 0xC0, 0xE0, 0xF0};
  auto following = std::ranges::upper_bound(kLeastOfLength, character) - kLeastOfLength.begin() - 1;
  text += static_cast<char>(kLeads[following] | character >> (6 * following));
  while (following-- > 0) text += static_cast<char>(0x80U | (character >> (6 * following) & 0x3FU));
}

}  // namespace

void Decoder::feed(std::string_view bytes, bool last, std::string& text) {
  pending_ += bytes;
  if (!encoding_ && pending_.size() < kSniffedBytes && !last) return;
  std::string_view rest = pending_;
  const Encoding encoding = encoding_ ? *encoding_ : encoding_.emplace(encoding_of(rest.substr(0, kSniffedBytes)));
  while (!rest.empty()) {
    const std::size_t taken = encoding.unit_bytes == 1 ? take_narrow(rest, text) : take_wide(rest, encoding, text);
    if (taken == 0) break;
    rest.remove_prefix(taken);
  }
  if (last && !rest.empty()) refuse(rest.front(), encoding.name);
  pending_.erase(0, pending_.size() - rest.size());
}

std::size_t Decoder::take_narrow(std::string_view bytes, std::string& text) {
  const auto printable = [](unsigned char byte) { return byte >= ' ' && byte < 0x80; };
  if (const auto run = static_cast<std::size_t>(std::ranges::find_if_not(bytes, printable) - bytes.begin()); run > 0) {
    text += bytes.substr(0, run);
    previous_ = static_cast<unsigned char>(text.back());
    return run;
  }
  const auto lead = static_cast<unsigned char>(bytes.front());
  const auto ones = static_cast<std::size_t>(std::countl_one(lead));
  if (ones == 1 || ones > kLeastOfLength.size()) refuse(bytes.front(), kUtf8.name);
  const std::size_t length = std::max<std::size_t>(ones, 1);
  if (bytes.size() < length) return 0;
  char32_t character = lead & (0x7FU >> ones);
  for (const char byte : bytes.substr(1, length - 1)) {
    if (!continues_character(byte)) refuse(bytes.front(), kUtf8.name);
    character = character << 6U | (static_cast<unsigned char>(byte) & 0x3FU);
  }
  if (character < kLeastOfLength[length - 1] || !is_character(character)) refuse(bytes.front(), kUtf8.name);
  put(character, text);
  return length;
}

std::size_t Decoder::take_wide(std::string_view bytes, Encoding encoding, std::string& text) {
  std::size_t length = encoding.unit_bytes;
  if (bytes.size() < length) return 0;
  char32_t character = unit_at(bytes, encoding);
  if (encoding.unit_bytes == 2 && is_high_surrogate(character)) {
    length = 4;
    if (bytes.size() < length) return 0;
    const char32_t low = unit_at(bytes.substr(2), encoding);
    if (is_low_surrogate(low)) character = 0x10000 + ((character & 0x3FFU) << 10U | (low & 0x3FFU));
  }
  if (!is_character(character)) refuse(bytes.front(), encoding.name);
  put(character, text);
  return length;
}

void Decoder::put(char32_t character, std::string& text) {
  if (character == 0) throw InputError(line_, "a zero byte, so this is not a text file; save it as UTF-8 text");
  const std::optional<char32_t> previous = std::exchange(previous_, character);
  if ((character == kMark && !previous) || (character == '\n' && previous == U'\r')) return;
  if (character == '\r') character = '\n';
  if (character == '\n') ++line_;
  append_utf8(character, text);
}

void Decoder::refuse(char byte, std::string_view encoding) const {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const auto value = static_cast<unsigned char>(byte);
  throw InputError(line_, std::string("byte 0x") + kDigits[value / 16] + kDigits[value % 16] + " is not valid " +
                              std::string(encoding) +
                              "; save the file as UTF-8 text, or name its encoding, as in --encoding cp1252");
}

}  // namespace tinsmith::data
