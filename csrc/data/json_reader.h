// Records from JSON: one a line, one after another, or in an array.
#pragma once

#include <cstdint>
#include <string_view>

#include "data/reader.h"

namespace tinsmith::data {

class JsonReader final : public Reader {
 public:
  // If `wrapped`, an outermost object is no record. The records are in those of its members that list objects.
  explicit JsonReader(bool wrapped) : wrapped_(wrapped) {}

 protected:
  void step(Cursor& cursor) override;
  void finish(Place end) override;

 private:
  bool skip_between_records(Cursor& cursor);
  void open_array(Cursor& cursor);
  void take_member(Cursor& cursor);

  bool wrapped_;
  bool had_array_ = false;
  // The lines on which they were opened, or 0.
  std::int64_t open_array_ = 0;
  std::int64_t open_wrapper_ = 0;
};

}  // namespace tinsmith::data
