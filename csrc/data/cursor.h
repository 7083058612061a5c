// A place in the text that has arrived so far.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "data/decoder.h"

namespace tinsmith::data {

struct Place {
  std::int64_t line = 1;
  std::int64_t column = 1;  // in characters

  [[nodiscard]] Place after(std::string_view text) const {
    const auto characters = [](std::string_view part) {
      return std::ssize(part) - std::ranges::count_if(part, continues_character);
    };
    const std::size_t last_break = text.rfind('\n');
    if (last_break == std::string_view::npos) return {line, column + characters(text)};
    return {line + std::ranges::count(text, '\n'), 1 + characters(text.substr(last_break + 1))};
  }
};

// Thrown on looking past the text while more is to come. A parser is thus written as if it had the whole file.
struct NeedMore {};

class Cursor {
 public:
  static constexpr char kEnd = '\0';  // decoded text has no zero byte

  Cursor(std::string_view text, bool ends_file, Place start = {}) : text_(text), ends_file_(ends_file), start_(start) {}

  [[nodiscard]] char peek(std::size_t ahead = 0) const {
    if (offset_ + ahead < text_.size()) return text_[offset_ + ahead];
    if (!ends_file_) throw NeedMore{};
    return kEnd;
  }

  [[nodiscard]] bool sees(std::string_view word) const {
    for (std::size_t index = 0; index < word.size(); ++index) {
      if (peek(index) != word[index]) return false;
    }
    return true;
  }

  // Up to `count` bytes: fewer only at the end of the file.
  [[nodiscard]] std::string_view look(std::size_t count) const {
    if (text_.size() - offset_ < count && !ends_file_) throw NeedMore{};
    return text_.substr(offset_, count);
  }

  std::string_view take(std::size_t count = 1) {
    const std::string_view taken = look(count);
    offset_ += taken.size();
    return taken;
  }

  bool accept(std::string_view word) { return sees(word) && !take(word.size()).empty(); }

  template <typename Predicate>
  std::string_view take_while(Predicate wanted) {
    std::size_t count = 0;
    for (char next = peek(); next != kEnd && wanted(next); next = peek(count)) ++count;
    return take(count);
  }

  // Unlike take_while, stops at the end of what has arrived, so that a run of any length needs no memory.
  bool skip_any_of(std::string_view bytes) {
    const std::size_t before = offset_;
    offset_ = std::min(text_.find_first_not_of(bytes, offset_), text_.size());
    return offset_ > before;
  }

  // Without its line break, which is passed too.
  std::string_view take_line() {
    const std::string_view line = take_while([](char next) { return next != '\n'; });
    accept("\n");
    return line;
  }

  [[nodiscard]] std::string_view taken() const { return text_.substr(0, offset_); }
  [[nodiscard]] Place start() const { return start_; }
  [[nodiscard]] Place place() const { return start_.after(taken()); }

 private:
  std::string_view text_;
  bool ends_file_;
  Place start_;
  std::size_t offset_ = 0;
};

}  // namespace tinsmith::data
