#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>

#include "data/errors.h"
#include "data/json_reader.h"
#include "data/json_value.h"
#include "data/table_reader.h"
#include "data/text_reader.h"

namespace tinsmith::data {
namespace {

using namespace std::string_literals;

// The events without their outer brackets, or else "LINE: MESSAGE".
template <typename Kind>
std::string events_of(Kind reader, std::string_view bytes, std::size_t chunk = 1U << 20U) {
  std::string events;
  try {
    for (bool last = false; !last; bytes.remove_prefix(std::min(chunk, bytes.size()))) {
      last = bytes.empty();
      const std::string_view part = reader.feed(bytes.substr(0, chunk), last);
      if (part.size() > 2) events.append(events.empty() ? "" : ",").append(part.substr(1, part.size() - 2));
    }
  } catch (const InputError& error) {
    return std::to_string(error.line()).append(": ").append(error.what());
  }
  return events;
}

std::string text(std::string_view bytes) { return events_of(TextReader(), bytes); }
std::string json(std::string_view bytes) { return events_of(JsonReader(false), bytes); }
TableReader table_reader() { return {{"prompt", "completion", "text"}, 0}; }
std::string table(std::string_view bytes) { return events_of(table_reader(), bytes); }

#define EXPECT_STARTS(found, start) EXPECT_EQ((found).substr(0, std::string_view(start).size()), start)

TEST(Decoder, GivesUtf8AndOneLineEnding) {
  const std::string expected = "[1,0,\"a\n\n\U0001F375\u00E9\n\"]";
  EXPECT_EQ(text("\uFEFFa\r\n\r\U0001F375\u00E9\n"), expected);
  EXPECT_EQ(text("\xFF\xFE\x61\0\r\0\n\0\n\0\x3C\xD8\x75\xDF\xE9\0\r\0"s), expected);
  EXPECT_EQ(text("\0\x61\0\n\0\n\xD8\x3C\xDF\x75\0\xE9\0\n"s), expected);
  EXPECT_EQ(text("\0\0\xFE\xFF\0\x01\xF3\x75"s), "[1,0,\"\U0001F375\"]");
}

TEST(Decoder, RefusesWhatIsNoCharacter) {
  // A stray continuation, an overlong form, a surrogate, a code past the last, and a character cut short.
  for (const char* bytes : {"\x80", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF8", "\xE2\x82", "\xE9 au"}) {
    EXPECT_STARTS(text("one\r\ntwo "s + bytes), "2: byte 0x");
  }
  EXPECT_STARTS(text("\xFF\xFE\x3C\xD8\x61\0"s), "1: byte 0x3c is not valid UTF-16LE");
  EXPECT_STARTS(text("one\ntwo\0"s), "2: a zero byte");
}

TEST(TextReader, CutsBetweenWordsOrElseLinesOrElseCharacters) {
  const auto repeated = [](std::string_view unit) {
    std::string whole;
    while (whole.size() <= kPieceBytes) whole += unit;
    return whole;
  };
  EXPECT_EQ(piece_end(repeated("tin  and lead.\n")) % 15, 8U);
  EXPECT_EQ(piece_end(repeated("\u932B\n\n\u925B\n")) % 9, 0U);
  EXPECT_EQ(piece_end(repeated("\U0001F375")), kPieceBytes - 4);
  EXPECT_EQ(piece_end("short text"), 10U);
}

TEST(JsonReader, GivesEachRecordWithItsLine) {
  EXPECT_EQ(json("{\"a\": [1, -2.5e+3,],}\n\n[\n \"b\", // why\n {}]"),
            R"([1,0,{"a":[1,-2.5e+3]}],[4,0,"b"],[4,1,"a comment"],[5,0,{}])");
}

TEST(JsonReader, StreamsTheListInsideAWrapper) {
  EXPECT_EQ(events_of(JsonReader(true), "{\"v\": [1],\n\"data\": [\n{\"a\": 1}], \"by\": {}}"),
            R"([1,3,"v"],[2,2,"data"],[3,0,{"a":1}],[3,3,"by"])");
}

TEST(JsonReader, BlamesTheLineAtFault) {
  EXPECT_STARTS(json("{}\n{\"a\": 1\n\n{}"), "2: not valid JSON (column 8): the record is not closed");
  EXPECT_STARTS(json("{\n\"a\": 1,\n\"\u00E9\": x}"), "3: not valid JSON (column 6): a value");
  EXPECT_STARTS(json(R"("\ud83c!")"), R"(1: not valid JSON (column 8): \ud83c is half)");
  for (const char* value :
       {"01", "1.", "-", "1e", R"("\u12")", R"("\x")", "{1: 2}", "{\"a\" 1}", "[[1 2]]", "/* a", "]"}) {
    EXPECT_STARTS(json("\n"s + value), "2: not valid JSON");
  }
}

TEST(JsonReader, TakesARecordAtItsLimitsAndNonePastThem) {
  const auto nested = [](int depth) { return std::string(depth + 1, '[') + std::string(depth + 1, ']'); };
  EXPECT_STARTS(json(nested(kMostNesting)), "[1,0,");
  EXPECT_STARTS(json(nested(kMostNesting + 1)), "1: the record is nested too deeply");
  const auto sized = [](std::size_t bytes) { return json_string(std::string(bytes - 2, 'x')) + "\n"; };
  EXPECT_STARTS(json(sized(kMostRecordBytes)), "[1,0,");
  EXPECT_STARTS(json(sized(kMostRecordBytes + 2)), "1: the record is larger");
}

TEST(TableReader, FindsTheHeaderAndItsDelimiter) {
  EXPECT_EQ(table("A, B and C\n\n Text ;;n\na,b; \"c;\"\"\n\" ;1\nd;;2"),
            "[1,1,\"what stands above the header\"],[4,0,{\"Text\":\"a,b\",\"column 2\":\"c;\\\"\n\",\"n\":\"1\"}],"
            R"([6,0,{"Text":"d","column 2":"","n":"2"}])");
}

TEST(TableReader, RefusesARowOfAnotherWidth) {
  EXPECT_STARTS(table("text,n\na,1,,\nb,2,3"), "3: the row has 3 cells");
  EXPECT_STARTS(table("text\tn\nb"), "2: the row has 1 cell");
}

TEST(TableReader, LooksForNoHeaderInsideACell) {
  EXPECT_EQ(table("text\n\"a\ntext|text\""), "[2,0,{\"text\":\"a\ntext|text\"}]");
}

TEST(TableReader, RefusesARepeatedHeaderInAnotherOrder) {
  EXPECT_STARTS(table("text,n\na,1\nN,Text"), "3: the header is repeated");
}

// Under the sanitizers, this also shows that no input makes a reader leave its text.
TEST(Readers, GiveTheSameWhereverTheBytesAreDivided) {
  constexpr std::array kWords{"{\"a\":", "{}", "[", "]", "}",      ",",  "\"",  "\"b\"", "\\",    "\\u00e9",
                              "\r\n",    "\r", " ", "1", "\u932B", "//", "```", "true",  "a,b\n", "{\"a\":[{}]}"};
  std::seed_seq seed{2};
  std::mt19937 random(seed);
  for (int trial = 0; trial < 160; ++trial) {
    std::string bytes;
    for (auto count = random() % 12; count > 0; --count) bytes += kWords[random() % kWords.size()];
    const std::size_t chunk = 1 + random() % 5;
    // Nothing is parsed until enough has arrived to tell the encoding, and a table's header.
    const std::string values = std::string(4096, '\n') + bytes;
    EXPECT_EQ(events_of(JsonReader(trial % 2 == 0), values, chunk), events_of(JsonReader(trial % 2 == 0), values));
    if (trial % 8 != 0) continue;
    const std::string rows = "text,n\n" + std::string(1U << 18U, '\n') + bytes;
    EXPECT_EQ(events_of(table_reader(), rows, (1U << 18U) + 7 + chunk), table(rows));
  }
}

}  // namespace
}  // namespace tinsmith::data
