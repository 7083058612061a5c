#include "data/json_value.h"

#include <charconv>
#include <cstdint>
#include <set>
#include <utility>

#include "data/errors.h"

namespace tinsmith::data {
namespace {

constexpr std::size_t kMostDigits = 4000;  // Python converts no more than 4,300

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

// A record that opens with more than a bracket is meant to be one line. If it runs on, that line is at fault.
bool runs_past_its_line(const Cursor& cursor) {
  const std::string_view taken = cursor.taken();
  const std::size_t line_end = taken.find('\n');
  return line_end != std::string_view::npos && taken.find_first_not_of("{[ \t") < line_end &&
         taken.find_first_not_of(" \t\n", line_end) == std::string_view::npos;
}

[[noreturn]] void refuse(const Cursor& cursor, const std::string& cause) {
  const Place place = cursor.place();
  const std::int64_t opening = cursor.start().line;
  const std::string record = opening == place.line ? "" : " (the record opens on line " + std::to_string(opening) + ")";
  throw InputError(place.line, "not valid JSON (column " + std::to_string(place.column) + "): " + cause + record);
}

[[noreturn]] void expected(const Cursor& cursor, const std::string& what) {
  if (cursor.peek() == Cursor::kEnd || runs_past_its_line(cursor)) {
    const Place end = cursor.start().after(cursor.taken().substr(0, cursor.taken().find('\n')));
    throw InputError(end.line, "not valid JSON (column " + std::to_string(end.column) +
                                   "): the record is not closed; add the missing bracket, or remove the record");
  }
  for (const std::string_view quote : {"'", "\u2018", "\u2019", "\u201C", "\u201D"}) {
    if (cursor.sees(quote)) refuse(cursor, "its quotes are not straight double ones (\"); replace them");
  }
  for (const std::string_view word : {"True", "False", "None"}) {
    if (cursor.sees(word)) refuse(cursor, std::string(word) + " is Python; JSON has true, false and null");
  }
  refuse(cursor, what + " should stand here; correct the line");
}

char32_t take_code_unit(Cursor& cursor) {
  const std::string_view digits = cursor.look(4);
  std::uint32_t unit = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr - digits.data() != 4) {
    refuse(cursor, R"(\u needs four hexadecimal digits; write a backslash itself as \\)");
  }
  cursor.take(4);
  return unit;
}

void take_escape(Cursor& cursor) {
  if (!cursor.accept("u")) {
    if (std::string_view(R"("\/bfnrt)").find(cursor.peek()) == std::string_view::npos) {
      refuse(cursor, R"(a backslash starts no known escape; write a backslash itself as \\)");
    }
    cursor.take();
    return;
  }
  const std::string digits(cursor.look(4));
  const char32_t unit = take_code_unit(cursor);
  const bool whole = is_high_surrogate(unit) ? cursor.accept("\\u") && is_low_surrogate(take_code_unit(cursor))
                                             : !is_low_surrogate(unit);
  if (!whole) refuse(cursor, "\\u" + digits + " is half of a character; remove it or restore its other half");
}

std::string_view take_string(Cursor& cursor) {
  const std::size_t start = cursor.taken().size();
  cursor.take();
  while (true) {
    cursor.take_while([](char next) { return next != '"' && next != '\\' && next != '\n'; });
    if (cursor.accept("\"")) return cursor.taken().substr(start);
    if (!cursor.accept("\\")) refuse(cursor, R"(a string is not closed; add its quote, and write line breaks as \n)");
    take_escape(cursor);
  }
}

void take_digits(Cursor& cursor) {
  const std::size_t count = cursor.take_while(is_digit).size();
  if (count == 0) expected(cursor, "a digit");
  if (count > kMostDigits) refuse(cursor, "too long a number; put it in quotes");
}

std::string_view take_scalar(Cursor& cursor) {
  if (cursor.peek() == '"') return take_string(cursor);
  for (const std::string_view word : {"true", "false", "null", "NaN", "Infinity", "-Infinity"}) {
    if (cursor.accept(word)) return word;
  }
  const std::size_t start = cursor.taken().size();
  if (!cursor.accept("-") && !is_digit(cursor.peek())) expected(cursor, "a value");
  if (cursor.peek() == '0' && is_digit(cursor.peek(1))) refuse(cursor, "a number starts with 0; put it in quotes");
  take_digits(cursor);
  if (cursor.accept(".")) take_digits(cursor);
  if (cursor.accept("e") || cursor.accept("E")) {
    if (!cursor.accept("+")) cursor.accept("-");
    take_digits(cursor);
  }
  return cursor.taken().substr(start);
}

class ValueCopier {
 public:
  explicit ValueCopier(Cursor& cursor) : cursor_(cursor) {}

  JsonValue run() && {
    copy_value(0);
    return {std::move(json_), repeats_name_};
  }

 private:
  void copy_value(int depth) {
    if (++values_ > kMostValues) {
      throw RecordTooLarge(cursor_.start().line, "the record holds more than the limit of " +
                                                     std::to_string(kMostValues) + " values; split it into several");
    }
    const char next = cursor_.peek();
    if (next != '{' && next != '[') {
      json_ += take_scalar(cursor_);
      return;
    }
    if (depth == kMostNesting) {
      throw InputError(cursor_.place().line, "the record is nested too deeply: the limit is " +
                                                 std::to_string(kMostNesting) + " levels; simplify it");
    }
    copy_items(next == '{' ? '}' : ']', depth + 1);
  }

  void copy_items(char closing, int depth) {
    json_ += cursor_.take();
    skip_json_blanks(cursor_);
    std::set<std::string> names;
    for (bool first = true; cursor_.peek() != closing; first = false) {
      if (!first) json_ += ',';
      if (closing == '}') {
        const auto [name, is_new] = names.insert(take_json_name(cursor_));
        repeats_name_ |= !is_new;
        json_.append(*name) += ':';
      }
      copy_value(depth);
      skip_json_blanks(cursor_);
      if (!cursor_.accept(",") && cursor_.peek() != closing) {
        expected(cursor_, std::string(R"(a comma or )") + closing + R"( (a quote inside a string is written \"))");
      }
      skip_json_blanks(cursor_);
    }
    json_ += cursor_.take();
  }

  Cursor& cursor_;
  std::string json_;
  std::size_t values_ = 0;
  bool repeats_name_ = false;
};

}  // namespace

bool skip_json_comment(Cursor& cursor) {
  if (cursor.sees("//") || cursor.sees("#")) {
    cursor.take_line();
    return true;
  }
  if (!cursor.sees("/*")) return false;
  const Cursor opening = cursor;
  for (cursor.take(2); !cursor.accept("*/"); cursor.take()) {
    if (cursor.peek() == Cursor::kEnd) refuse(opening, "a comment is not closed; end it with */");
  }
  return true;
}

void skip_json_blanks(Cursor& cursor) {
  do {
    cursor.skip_any_of(" \t\n");
  } while (cursor.accept("\u00A0") || skip_json_comment(cursor));
}

JsonValue take_json_value(Cursor& cursor) { return ValueCopier(cursor).run(); }

std::string take_json_name(Cursor& cursor) {
  if (cursor.peek() != '"') expected(cursor, "a name in double quotes");
  std::string name(take_string(cursor));
  skip_json_blanks(cursor);
  if (!cursor.accept(":")) expected(cursor, "a colon");
  skip_json_blanks(cursor);
  return name;
}

}  // namespace tinsmith::data
