#include "data/reader.h"

#include <algorithm>

#include "data/errors.h"

namespace tinsmith::data {

// Control characters stay as they are: the events are parsed leniently.
std::string json_string(std::string_view text) {
  std::string json = "\"";
  json.reserve(text.size() + 2);
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') json += '\\';
    json += byte;
  }
  json += '"';
  return json;
}

std::string_view Reader::feed(std::string_view bytes, bool last) {
  events_.assign(1, '[');
  decoder_.feed(bytes, last, text_);
  if (last || text_.size() >= awaited_bytes_) take_steps(last);
  if (last) finish(place_);
  events_ += ']';
  return events_;
}

void Reader::take_steps(bool last) {
  std::string_view rest = text_;
  try {
    while (!rest.empty()) {
      Cursor cursor(rest.substr(0, kMostRecordBytes + 1), last && rest.size() <= kMostRecordBytes, place_);
      step(cursor);
      place_ = cursor.place();
      rest.remove_prefix(cursor.taken().size());
    }
  } catch (const NeedMore&) {
    if (rest.size() > kMostRecordBytes) {
      throw RecordTooLarge(place_.line, "the record is larger than the limit of " +
                                            std::to_string(kMostRecordBytes >> 20U) + " MiB; " +
                                            std::string(advice_on_size()));
    }
  }
  // Waiting for twice as much keeps the time spent on a long record linear.
  awaited_bytes_ = std::min(2 * rest.size(), kMostRecordBytes + 1);
  text_.erase(0, text_.size() - rest.size());
}

void Reader::emit(std::int64_t line, Event event, std::string_view json) {
  if (events_.size() > 1) events_ += ',';
  events_.append("[").append(std::to_string(line)).append({',', static_cast<char>(event), ','}).append(json) += ']';
}

}  // namespace tinsmith::data
