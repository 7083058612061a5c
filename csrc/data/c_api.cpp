// What Python calls, through ctypes: data is read before torch is loaded, so this library links no part of it.
// Each function fills its Outcome rather than throw. src/tinsmith/data/library.py mirrors the structs.
#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "data/answers.h"
#include "data/errors.h"
#include "data/json_reader.h"
#include "data/line_breaks.h"
#include "data/pack_rows.h"
#include "data/split.h"
#include "data/store_writer.h"
#include "data/table_reader.h"
#include "data/text_reader.h"

#define TINSMITH_EXPORT extern "C" __attribute__((visibility("default")))

namespace tinsmith::data {

enum class Failure : std::int64_t { kNone, kInput, kTooLarge, kSystem, kStore, kMemory, kIndex, kArgument };
enum class Format : std::int64_t { kText, kJson, kWrappedJson, kTable };

struct Outcome {
  Failure failure;
  std::int64_t detail;  // a line, or errno
  std::array<char, 1024> message;
};

// Into memory that belongs to a handle, valid until the handle's next call.
struct View {
  template <typename Range>
  explicit View(const Range& range) : data(std::data(range)), bytes(std::span(range).size_bytes()) {}

  const void* data;
  std::size_t bytes;
};

struct StoreFacts {
  std::array<std::uint64_t, 2> sizes, longest, fingerprint;
  std::uint64_t targets;
  std::int64_t largest_token;
  View summary;
};

struct BatchFacts {
  std::size_t rows, width, inputs, targets;
  View values;          // [3, rows, width]: the inputs, the targets and the positions
  View places, labels;  // of the chosen targets
};

struct OpenWriter {
  StoreWriter store;
  LineBreaks line_breaks;
  std::vector<std::int32_t> unknown;
};

struct OpenStore {
  OpenStore(int file, std::uint64_t held_out_tokens) : store(file), split(store, held_out_tokens) {}

  Store store;
  Split split;
  std::vector<std::int64_t> batch;
  ChosenTargets chosen;
};

namespace {

template <typename Call>
auto guarded(Outcome* outcome, Call call) -> decltype(call()) {
  const auto report = [&](Failure failure, const std::exception& error, std::int64_t detail = 0) {
    *outcome = {failure, detail, {}};
    std::string_view(error.what()).copy(outcome->message.data(), outcome->message.size() - 1);
  };
  try {
    return call();
  } catch (const RecordTooLarge& error) {
    report(Failure::kTooLarge, error, error.line());
  } catch (const InputError& error) {
    report(Failure::kInput, error, error.line());
  } catch (const std::system_error& error) {
    report(Failure::kSystem, error, error.code().value());
  } catch (const UnusableStore& error) {
    report(Failure::kStore, error);
  } catch (const std::bad_alloc& error) {
    report(Failure::kMemory, error);
  } catch (const std::out_of_range& error) {
    report(Failure::kIndex, error);
  } catch (const std::exception& error) {
    report(Failure::kArgument, error);
  }
  return decltype(call())();
}

std::vector<std::string> lines_of(const char* text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(plain_name(line));
  return lines;
}

std::optional<std::int32_t> unless_negative(std::int64_t token) {
  return token < 0 ? std::nullopt : std::optional(static_cast<std::int32_t>(token));
}

}  // namespace

// `known` has a name on each line. It and `delimiter` are for tables.
TINSMITH_EXPORT Reader* tinsmith_reader_open(Outcome* outcome, Format format, const char* known,
                                             std::int64_t delimiter) {
  return guarded(outcome, [&]() -> Reader* {
    if (format == Format::kText) return new TextReader;
    if (format == Format::kTable) return new TableReader(lines_of(known), static_cast<char>(delimiter));
    return new JsonReader(format == Format::kWrappedJson);
  });
}

// No bytes mean the end of the file.
TINSMITH_EXPORT void tinsmith_reader_feed(Outcome* outcome, Reader* reader, const char* bytes, std::size_t size,
                                          View* events) {
  guarded(outcome, [&] { *events = View(reader->feed({bytes, size}, size == 0)); });
}

TINSMITH_EXPORT void tinsmith_reader_close(Outcome* /*outcome*/, Reader* reader) { delete reader; }

// Where the piece that begins at `start` ends.
TINSMITH_EXPORT std::size_t tinsmith_piece_end(Outcome* outcome, const char* text, std::size_t size,
                                               std::size_t start) {
  return guarded(outcome, [&] { return start + piece_end(std::string_view(text, size).substr(start)); });
}

TINSMITH_EXPORT std::size_t tinsmith_shared_length(Outcome* /*outcome*/, const std::int32_t* first,
                                                   std::size_t first_count, const std::int32_t* second,
                                                   std::size_t second_count) {
  return shared_length({first, first_count}, {second, second_count});
}

// A negative `closing` means none. `marked` has room for one token more than `whole`; returns how many it got.
TINSMITH_EXPORT std::size_t tinsmith_mark(Outcome* outcome, const std::int32_t* prompt, std::size_t prompt_count,
                                          const std::int32_t* whole, std::size_t whole_count, std::int64_t closing,
                                          const std::int64_t* stops, std::size_t stop_count, std::int64_t is_turn,
                                          std::int32_t* marked) {
  return guarded(outcome, [&] {
    const auto mark = is_turn != 0 ? mark_turn : mark_completion;
    const auto tokens =
        mark({prompt, prompt_count}, {whole, whole_count}, {unless_negative(closing), {stops, stop_count}});
    std::ranges::copy(tokens, marked);
    return tokens.size();
  });
}

TINSMITH_EXPORT std::int64_t tinsmith_absorb(Outcome* /*outcome*/, std::int32_t* later, std::size_t later_count,
                                             const std::int32_t* earlier, std::size_t earlier_count) {
  return absorb({later, later_count}, {{earlier, earlier_count}});
}

// A negative `bos` means none.
TINSMITH_EXPORT OpenWriter* tinsmith_writer_open(Outcome* outcome, std::int64_t file, std::int64_t scratch,
                                                 std::size_t max_length, std::int64_t bos) {
  return guarded(outcome, [&] {
    return new OpenWriter{
        {static_cast<int>(file), static_cast<int>(scratch), max_length, unless_negative(bos)}, {}, {}};
  });
}

TINSMITH_EXPORT std::int64_t tinsmith_writer_add_example(Outcome* outcome, OpenWriter* open, const std::int32_t* marked,
                                                         std::size_t count, std::int64_t file, std::int64_t line,
                                                         std::int64_t opens_group, std::int64_t trains_all) {
  return guarded(outcome, [&] {
    return open->store.add_example({{marked, count}}, {file, line}, opens_group != 0, trains_all != 0);
  });
}

// The tokens whose line breaks the writer has yet to learn.
TINSMITH_EXPORT void tinsmith_writer_unknown(Outcome* outcome, OpenWriter* open, const std::int32_t* tokens,
                                             std::size_t count, View* unknown) {
  guarded(outcome, [&] {
    open->unknown = open->line_breaks.unknown({tokens, count});
    *unknown = View(open->unknown);
  });
}

TINSMITH_EXPORT void tinsmith_writer_learn(Outcome* outcome, OpenWriter* open, const std::int32_t* tokens,
                                           std::size_t count, const std::uint8_t* line_breaks) {
  guarded(outcome, [&] {
    for (std::size_t index = 0; index < count; ++index) open->line_breaks.learn(tokens[index], line_breaks[index]);
  });
}

TINSMITH_EXPORT void tinsmith_writer_add_text(Outcome* outcome, OpenWriter* open, const std::int32_t* first,
                                              std::size_t count, std::int64_t file, std::int64_t line,
                                              std::int64_t counts_lines) {
  guarded(outcome, [&] {
    const Tokens tokens(first, count);
    open->store.add_text(tokens, open->line_breaks.in_each(counts_lines != 0 ? tokens : Tokens()), {file, line});
  });
}

// A negative `closing` means none.
TINSMITH_EXPORT std::int64_t tinsmith_writer_end_text(Outcome* outcome, OpenWriter* open, std::int64_t closing,
                                                      std::int64_t file, std::int64_t line) {
  return guarded(outcome, [&] { return open->store.end_text(unless_negative(closing), {file, line}); });
}

TINSMITH_EXPORT void tinsmith_writer_finish(Outcome* outcome, OpenWriter* open, const char* summary) {
  guarded(outcome, [&] { open->store.finish(summary); });
}

TINSMITH_EXPORT void tinsmith_writer_close(Outcome* /*outcome*/, OpenWriter* open) { delete open; }

TINSMITH_EXPORT OpenStore* tinsmith_store_open(Outcome* outcome, std::int64_t file, std::uint64_t held_out_tokens,
                                               StoreFacts* facts) {
  return guarded(outcome, [&] {
    auto open = std::make_unique<OpenStore>(static_cast<int>(file), held_out_tokens);
    const Split& split = open->split;
    const Store& store = open->store;
    *facts = {{split.size(Part::kTrain), split.size(Part::kHeldOut)},
              {split.longest(Part::kTrain), split.longest(Part::kHeldOut)},
              split.fingerprint().halves,
              store.header().targets,
              store.header().largest_token,
              View(store.summary())};
    return open.release();
  });
}

TINSMITH_EXPORT void tinsmith_store_row(Outcome* outcome, const OpenStore* open, std::int64_t part, std::size_t index,
                                        Origin* origin, View* marked_tokens) {
  guarded(outcome, [&] {
    const std::size_t row = open->split.row(static_cast<Part>(part), index);
    const Sample sample = open->store.sample(row);
    *origin = open->store.rows()[row].origin;
    *marked_tokens = View(sample.tokens);
  });
}

TINSMITH_EXPORT void tinsmith_store_batch(Outcome* outcome, OpenStore* open, std::int64_t part,
                                          const std::size_t* indices, std::size_t count, std::int64_t packed,
                                          std::int64_t fine, BatchFacts* facts) {
  guarded(outcome, [&] {
    std::vector<Sample> samples;
    std::size_t inputs = 0;
    for (const std::size_t index : std::span(indices, count)) {
      inputs += samples.emplace_back(open->store.sample(open->split.row(static_cast<Part>(part), index))).length();
    }
    const Grain grain = fine != 0 ? kFineGrain : kCoarseGrain;
    const auto widths = row_widths(static_cast<std::int64_t>(open->store.header().max_length), grain);
    const RowPlan plan = packed != 0 ? plan_rows(samples, widths) : plan_padded_rows(samples, widths);
    const std::size_t places = plan.places();
    open->batch.resize(3 * places);
    const std::span values(open->batch);
    fill_rows(samples, plan, {values.first(places), values.subspan(places, places), values.last(places)});
    open->store.release_pages();
    const ChosenTargets& chosen = open->chosen = choose_targets(values.subspan(places, places), grain);
    *facts = {plan.rows, plan.width, inputs, chosen.count, View(values), View(chosen.places), View(chosen.labels)};
  });
}

TINSMITH_EXPORT void tinsmith_store_close(Outcome* /*outcome*/, OpenStore* open) { delete open; }

TINSMITH_EXPORT std::int64_t tinsmith_padded_size(Outcome* /*outcome*/, std::int64_t size) { return padded_size(size); }

}  // namespace tinsmith::data
