// Splits a file into records as its bytes arrive, holding no more than one record.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "data/cursor.h"
#include "data/decoder.h"

namespace tinsmith::data {

inline constexpr std::size_t kMostRecordBytes = std::size_t{16} << 20U;

enum class Event : char {
  kRecord = '0',
  kSkipped = '1',  // something on this line is passed over; the value says what
  kList = '2',     // the records that follow are those of the member with this name
  kMember = '3',   // a member that stands beside the lists of records; the value is its name
  kRemark = '4',   // the record before may not be what was meant; the value is a sentence, with # for a count
};

// `text` as a JSON string.
std::string json_string(std::string_view text);

class Reader {
 public:
  virtual ~Reader() = default;

  // What these bytes complete, as a JSON array of [line, event, value], valid until the next call.
  // Where the bytes are divided changes nothing. Throws InputError.
  std::string_view feed(std::string_view bytes, bool last);

 protected:
  // Takes one record, or something between records. If the cursor throws NeedMore, the step is taken again later,
  // so it must emit and change state only after its last look at the text.
  virtual void step(Cursor& cursor) = 0;
  virtual void finish(Place /*end*/) {}
  // The likely reason for a record past the limit, and its remedy.
  [[nodiscard]] virtual std::string_view advice_on_size() const { return "split it into several"; }

  void emit(std::int64_t line, Event event, std::string_view json);

 private:
  void take_steps(bool last);

  Decoder decoder_;
  std::string text_;
  Place place_;
  std::size_t awaited_bytes_ = 0;
  std::string events_;
};

}  // namespace tinsmith::data
