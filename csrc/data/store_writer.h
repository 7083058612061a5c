// Cuts tokens into rows as they arrive, and writes them to a token store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "data/file.h"
#include "data/sample.h"
#include "data/store_format.h"

namespace tinsmith::data {

class StoreWriter {
 public:
  // Both files must be empty; `scratch` holds the table of rows until the end.
  StoreWriter(int file, int scratch, RowLimits limits, std::optional<std::int32_t> bos);

  // The examples from here to the next call are one group.
  void open_record() { group_is_open_ = false; }
  // One row, cut at the limit. Returns the targets that are left in it; with none, it adds nothing.
  std::size_t add_example(Sample example, Origin origin);
  // One row of preference data, whose samples are each cut at the limit. One of the two may be empty. Returns the
  // targets that are left. If a sample is left with none, or both are left alike, it adds nothing.
  std::size_t add_judged(Sample good, Sample bad, Origin origin);

  // More of a running text. Its rows are opened by BOS or else by the token before, so each token is a target once.
  // A BOS of the text's own, at its start, is therefore dropped.
  // `origin` is that of the first token; `line_breaks` counts those in each token, or is empty.
  void add_text(Tokens tokens, std::span<const std::uint8_t> line_breaks, Origin origin);
  // Adds `closing`, which stands at `origin`, to a text that ends in another token.
  // Returns false if the text was too short to have a target.
  bool end_text(std::optional<std::int32_t> closing = {}, Origin origin = {});

  // What follows is for evaluation only.
  void begin_evaluation();

  void finish(std::string_view summary);

 private:
  [[nodiscard]] Sample within_limit(Sample example) const;
  void write_row(Origin origin);
  void write_text_row();

  Appender body_;
  Appender rows_;
  StoreHeader header_;
  std::optional<std::int32_t> bos_;
  std::vector<std::int32_t> row_;
  Origin text_origin_;
  std::optional<std::int32_t> last_of_text_;
  bool group_is_open_ = false;
  bool is_evaluation_ = false;
  bool text_is_open_ = false;
  bool text_has_rows_ = false;
};

// What the header's checksum must be, given the rest of the file.
Digest checksum_of(int file, const StoreHeader& header);

}  // namespace tinsmith::data
