#include "data/json_reader.h"

#include <string>

#include "data/errors.h"
#include "data/json_value.h"

namespace tinsmith::data {

void JsonReader::step(Cursor& cursor) {
  if (skip_between_records(cursor)) return;
  const std::int64_t line = cursor.start().line;
  if (open_array_ != 0) {
    if (cursor.accept("]")) {
      open_array_ = 0;
      return;
    }
  } else if (open_wrapper_ != 0) {
    take_member(cursor);
    return;
  } else if (cursor.sees("[")) {
    open_array(cursor);
    return;
  } else if (wrapped_ && cursor.accept("{")) {
    open_wrapper_ = line;
    return;
  }
  const JsonValue record = take_json_value(cursor);
  if (record.json.starts_with('"') && cursor.peek() == '"') {
    throw InputError(line,
                     "not valid JSON: its quotes are doubled, as a spreadsheet saves them; use the original file, or "
                     "add a header and name it .csv");
  }
  emit(line, Event::kRecord, record.json);
  if (record.repeats_name) emit(line, Event::kSkipped, json_string("all but the last value of a repeated name"));
}

// A comma too many or too few between records leaves no doubt. Files joined with `cat` keep their marks.
bool JsonReader::skip_between_records(Cursor& cursor) {
  if (cursor.skip_any_of(" \t\n\v\f,") || cursor.accept(kByteOrderMark)) return true;
  for (const std::string_view blank : {"\u0085", "\u00A0", "\u200B", "\u2028", "\u2029", "\u3000"}) {
    if (cursor.accept(blank)) return true;
  }
  if (skip_json_comment(cursor)) {
    emit(cursor.start().line, Event::kSkipped, json_string("a comment"));
    return true;
  }
  if (!cursor.accept("```")) return false;
  cursor.take_while([](char next) { return (next >= 'a' && next <= 'z') || (next >= 'A' && next <= 'Z'); });
  emit(cursor.start().line, Event::kSkipped, json_string("a code fence"));
  return true;
}

// With a list on each line, its strings are more likely a prompt and its answer than texts of their own.
void JsonReader::open_array(Cursor& cursor) {
  cursor.take();
  if (Cursor inside = cursor; had_array_) {
    inside.skip_any_of(" \t\n");
    if (inside.peek() == '"') {
      throw InputError(cursor.start().line, R"(here is a second list of strings, which have no names; write each list )"
                                            R"(as {"prompt": "...", "completion": "..."}, or join all texts in one)");
    }
  }
  open_array_ = cursor.start().line;
  had_array_ = true;
}

void JsonReader::take_member(Cursor& cursor) {
  if (cursor.accept("}")) {
    open_wrapper_ = 0;
    return;
  }
  const std::string name = take_json_name(cursor);
  if (Cursor inside = cursor; inside.accept("[")) {
    skip_json_blanks(inside);
    if (inside.peek() == '{') {
      open_array_ = cursor.place().line;
      cursor = inside;
      emit(open_array_, Event::kList, name);
      return;
    }
  }
  take_json_value(cursor);
  emit(cursor.start().line, Event::kMember, name);
}

void JsonReader::finish(Place /*end*/) {
  if (open_array_ == 0 && open_wrapper_ == 0) return;
  throw InputError(open_array_ != 0 ? open_array_ : open_wrapper_,
                   "not valid JSON: the bracket that opens here is never closed, so the file may be cut short; "
                   "fetch it again, or add the bracket");
}

}  // namespace tinsmith::data
