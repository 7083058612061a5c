// Records from CSV and TSV: each row as an object, under the names in the header. Every cell is text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/reader.h"
#include "data/table_header.h"

namespace tinsmith::data {

class TableReader final : public Reader {
 public:
  // The arguments are those of find_header.
  TableReader(std::vector<std::string> known, char delimiter) : known_(std::move(known)), delimiter_(delimiter) {}

 protected:
  void step(Cursor& cursor) override;
  [[nodiscard]] std::string_view advice_on_size() const override {
    return "close the quote if one is left open, or else split the row into several";
  }

 private:
  void take_header(Cursor& cursor);
  [[nodiscard]] bool repeats_header(const Cells& cells, std::int64_t line) const;
  void check_width(const Cells& cells, std::int64_t line) const;
  [[nodiscard]] std::string as_object(const Cells& cells) const;

  std::vector<std::string> known_;
  char delimiter_;
  Cells header_;           // as plain names
  Cells keys_;             // as JSON, and all different
  std::size_t named_ = 0;  // the columns up to the last that has a name
};

}  // namespace tinsmith::data
