// Writing a token store, and reading its rows and batches. src/tinsmith/data/rows/store.py is the other half.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "data/judged_rows.h"
#include "data/pack_rows.h"
#include "data/split.h"
#include "data/store_writer.h"
#include "torch/handles.h"
#include "torch/tensor.h"

namespace tinsmith::binding {
namespace {

using Integers = std::vector<std::int64_t>;

struct Writer : data::StoreWriter {
  static constexpr const char* kClosed = "the token store's writer has been closed";
  using StoreWriter::StoreWriter;
};

struct Rows {
  static constexpr const char* kClosed = "the token store has been closed";
  explicit Rows(int file) : store(file), split(store, {}) {}

  static data::Part part(bool held_out) { return held_out ? data::Part::kHeldOut : data::Part::kTrain; }

  [[nodiscard]] std::size_t row(bool held_out, std::int64_t index) const {
    return split.row(part(held_out), static_cast<std::size_t>(index));
  }

  [[nodiscard]] data::Judged judged(bool held_out, std::int64_t index) const {
    return data::judged_of(store.sample(row(held_out, index)));
  }

  data::Store store;
  data::Split split;
};

template <typename Value>
std::span<const Value> values_of(const Tensor& tensor, ScalarType type) {
  if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.scalar_type() != type) {
    throw std::invalid_argument("tinsmith token store: a tensor is not contiguous, on the CPU and of the right type");
  }
  return {static_cast<const Value*>(tensor.data_ptr()), static_cast<std::size_t>(tensor.numel())};
}

Tensor tensor_of(Integers values) {
  const auto owned = std::make_shared<Integers>(std::move(values));
  owned->reserve(1);  // an empty tensor needs an address too
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(owned->data(), {std::ssize(*owned)}, {1}, cpu, ScalarType::Long, [owned](void*) {});
}

template <typename... Numbers>
Integers integers(Numbers... numbers) {
  return {static_cast<std::int64_t>(numbers)...};
}

std::optional<std::int32_t> as_token(std::optional<std::int64_t> token) {
  return token ? std::optional(static_cast<std::int32_t>(*token)) : std::nullopt;
}

Handle begin(std::int64_t file, std::int64_t scratch, std::int64_t example_length, std::int64_t text_length,
             std::optional<std::int64_t> bos) {
  const data::RowLimits limits{static_cast<std::uint64_t>(example_length), static_cast<std::uint64_t>(text_length)};
  return Handles<Writer>::add(
      std::make_shared<Writer>(static_cast<int>(file), static_cast<int>(scratch), limits, as_token(bos)));
}

// `examples` is [count, 4]: how many of `spans` each takes, whether it opens a record, its file and its line.
// Returns [count, 3]: the inputs that each needs, its targets, and those of them that were kept.
Tensor add_examples(Handle handle, const Tensor& tokens, const Tensor& spans, const Tensor& examples, bool trains_all) {
  const auto writer = Handles<Writer>::find(handle);
  auto tokens_left = values_of<std::int32_t>(tokens, ScalarType::Int);
  auto spans_left = values_of<std::int64_t>(spans, ScalarType::Long);
  Integers outcomes;
  for (auto rest = values_of<std::int64_t>(examples, ScalarType::Long); rest.size() >= 4; rest = rest.subspan(4)) {
    const auto marked = data::mark_answers(tokens_left, data::take_first(spans_left, rest[0]), trains_all);
    if (rest[1] != 0) writer->open_record();
    const data::Sample example{marked};
    const std::size_t kept = writer->add_example(example, {rest[2], rest[3]});
    const Integers outcome = integers(marked.empty() ? 0 : example.length(), example.targets(), kept);
    outcomes.insert(outcomes.end(), outcome.begin(), outcome.end());
  }
  return tensor_of(std::move(outcomes));
}

// Likewise for preference data. `examples` is [count, 5]: the spans of the good sample, and then those of the bad one.
Tensor add_judged(Handle handle, const Tensor& tokens, const Tensor& spans, const Tensor& examples) {
  const auto writer = Handles<Writer>::find(handle);
  auto tokens_left = values_of<std::int32_t>(tokens, ScalarType::Int);
  auto spans_left = values_of<std::int64_t>(spans, ScalarType::Long);
  Integers outcomes;
  for (auto rest = values_of<std::int64_t>(examples, ScalarType::Long); rest.size() >= 5; rest = rest.subspan(5)) {
    const auto good = data::mark_answers(tokens_left, data::take_first(spans_left, rest[0]), false);
    const auto bad = data::mark_answers(tokens_left, data::take_first(spans_left, rest[1]), false);
    if (rest[2] != 0) writer->open_record();
    const std::size_t kept = writer->add_judged({good}, {bad}, {rest[3], rest[4]});
    const std::size_t longest = std::max({good.size(), bad.size(), std::size_t{1}}) - 1;
    const Integers outcome = integers(longest, data::Sample{good}.targets() + data::Sample{bad}.targets(), kept);
    outcomes.insert(outcomes.end(), outcome.begin(), outcome.end());
  }
  return tensor_of(std::move(outcomes));
}

void add_text(Handle handle, const Tensor& tokens, const Tensor& line_breaks, std::int64_t file, std::int64_t line) {
  Handles<Writer>::find(handle)->add_text(values_of<std::int32_t>(tokens, ScalarType::Int),
                                          values_of<std::uint8_t>(line_breaks, ScalarType::Byte), {file, line});
}

bool end_text(Handle handle, std::optional<std::int64_t> closing, std::int64_t file, std::int64_t line) {
  return Handles<Writer>::find(handle)->end_text(as_token(closing), {file, line});
}

void begin_evaluation(Handle handle) { Handles<Writer>::find(handle)->begin_evaluation(); }

void finish(Handle handle, const std::string& summary) { Handles<Writer>::find(handle)->finish(summary); }

Handle open(std::int64_t file) { return Handles<Rows>::add(std::make_shared<Rows>(static_cast<int>(file))); }

std::string summary(Handle handle) { return std::string(Handles<Rows>::find(handle)->store.summary()); }

// The groups to train on, those given for evaluation, the targets, and the largest token.
Integers contents(Handle handle) {
  const data::StoreHeader header = Handles<Rows>::find(handle)->store.header();
  return integers(header.groups - header.evaluation_groups, header.evaluation_groups, header.targets,
                  header.largest_token);
}

// Returns the rows and the most inputs of each part, the groups held out and those left out, and the fingerprint.
Integers split(Handle handle, std::int64_t groups, std::int64_t tokens) {
  const auto rows = Handles<Rows>::find(handle);
  const data::HeldOutLimit limit{static_cast<std::uint64_t>(groups), static_cast<std::uint64_t>(tokens)};
  const data::Split& parts = rows->split = data::Split(rows->store, limit);
  using enum data::Part;
  return integers(parts.size(kTrain), parts.size(kHeldOut), parts.longest(kTrain), parts.longest(kHeldOut),
                  parts.held_out_groups(), parts.repeated_groups(), parts.fingerprint().halves[0],
                  parts.fingerprint().halves[1]);
}

// The row's file and line, and then its marked tokens.
Tensor row(Handle handle, bool held_out, std::int64_t index) {
  const auto rows = Handles<Rows>::find(handle);
  const std::size_t place = rows->row(held_out, index);
  const data::Origin origin = rows->store.rows()[place].origin;
  const data::Tokens tokens = rows->store.sample(place).tokens;
  Integers values{origin.file, origin.line};
  values.insert(values.end(), tokens.begin(), tokens.end());
  return tensor_of(std::move(values));
}

data::RowPlan plan_of(std::span<const data::Sample> samples, data::RowLimits limits, bool packed, data::Grain grain) {
  std::size_t longest = 0;
  for (const data::Sample& sample : samples) longest = std::max(longest, sample.length());
  // Short samples are packed no wider than a row of text, however long an example may be.
  const auto needed = static_cast<std::uint64_t>(data::padded_size(static_cast<std::int64_t>(longest), grain));
  const auto widest = static_cast<std::int64_t>(std::max(limits.text, std::min(needed, limits.example)));
  const auto widths = data::row_widths(widest, grain);
  return packed ? data::plan_rows(samples, widths) : data::plan_padded_rows(samples, widths);
}

// The inputs, targets and positions, as [3, rows, width]; the chosen places and their labels; and the rows, their
// width, the inputs and the targets.
std::tuple<Tensor, Tensor, Tensor, Integers> batch(Handle handle, bool held_out, const Integers& indices, bool packed,
                                                   bool fine) {
  const auto rows = Handles<Rows>::find(handle);
  std::vector<data::Sample> samples;
  std::size_t inputs = 0;
  for (const std::int64_t index : indices) {
    inputs += samples.emplace_back(rows->store.sample(rows->row(held_out, index))).length();
  }
  const data::Grain grain = fine ? data::kFineGrain : data::kCoarseGrain;
  const data::RowPlan plan = plan_of(samples, rows->store.header().limits, packed, grain);
  const std::size_t places = plan.places();
  Integers values(3 * places);
  const std::span all(values);
  data::fill_rows(samples, plan, {all.first(places), all.subspan(places, places), all.last(places)});
  rows->store.release_pages();
  data::ChosenTargets chosen = data::choose_targets(all.subspan(places, places), grain);
  return {tensor_of(std::move(values)), tensor_of(std::move(chosen.places)), tensor_of(std::move(chosen.labels)),
          integers(plan.rows, plan.width, inputs, chosen.count)};
}

// [rows, 3]: the inputs of each row's good sample and of its bad one, and how many of them the two share.
Tensor judged_sizes(Handle handle, bool held_out) {
  constexpr std::size_t kRowsBetweenReleases = 4096;
  const auto rows = Handles<Rows>::find(handle);
  const auto inputs = [](data::Sample sample) { return sample.tokens.empty() ? 0 : sample.length(); };
  Integers sizes;
  for (std::size_t index = 0; index < rows->split.size(Rows::part(held_out)); ++index) {
    const auto [good, bad] = rows->judged(held_out, static_cast<std::int64_t>(index));
    const Integers own = integers(inputs(good), inputs(bad), data::shared_inputs(good, bad));
    sizes.insert(sizes.end(), own.begin(), own.end());
    if (index % kRowsBetweenReleases == 0) rows->store.release_pages();
  }
  return tensor_of(std::move(sizes));
}

// With `answers`, each row has the answer of that other row. Returns the inputs and their positions; the targets'
// places, labels and owners; `spread` and `segments`; `gather`; and the rows, those of attention, the samples and the
// inputs. judged_rows.h explains them.
std::tuple<Tensor, Tensor, Tensor, Tensor, Integers> judged_batch(Handle handle, bool held_out, const Integers& indices,
                                                                  const Integers& answers, bool packed, bool shared,
                                                                  bool scores_prompts, bool fine) {
  const auto rows = Handles<Rows>::find(handle);
  const data::RowLimits limits = rows->store.header().limits;
  std::vector<std::vector<std::int32_t>> mismatched(indices.size());
  std::vector<data::Sample> samples;
  for (std::size_t at = 0; at < indices.size(); ++at) {
    const data::Judged row = rows->judged(held_out, indices[at]);
    if (!answers.empty()) {
      mismatched[at] = data::mismatched(row.only(), rows->judged(held_out, answers.at(at)).only(), limits.example);
      samples.push_back({mismatched[at]});
      continue;
    }
    if (!row.good.tokens.empty()) samples.push_back(row.good);
    if (!row.bad.tokens.empty()) samples.push_back(row.bad);
  }
  const data::Grain grain = fine ? data::kFineGrain : data::kCoarseGrain;
  const data::RowPlan plan = plan_of(samples, limits, packed, grain);
  const data::AnswerBatch made = data::batch_answers(samples, plan, {shared, scores_prompts, grain});
  rows->store.release_pages();
  const auto stacked = [](const auto&... parts) {
    Integers all;
    (all.insert(all.end(), parts.begin(), parts.end()), ...);
    return tensor_of(std::move(all));
  };
  return {stacked(made.inputs, made.positions), stacked(made.places, made.labels, made.owners),
          stacked(made.spread, made.segments), stacked(made.gather),
          integers(made.rows, plan.rows, samples.size(), made.tokens)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("_writer_open(int file, int scratch, int example_length, int text_length, int? bos) -> int");
  library.def("_writer_add_examples(int writer, Tensor tokens, Tensor spans, Tensor examples, bool all) -> Tensor");
  library.def("_writer_add_judged(int writer, Tensor tokens, Tensor spans, Tensor examples) -> Tensor");
  library.def("_writer_add_text(int writer, Tensor tokens, Tensor line_breaks, int file, int line) -> ()");
  library.def("_writer_end_text(int writer, int? closing, int file, int line) -> bool");
  library.def("_writer_begin_evaluation(int writer) -> ()");
  library.def("_writer_finish(int writer, str summary) -> ()");
  library.def("_writer_close(int writer) -> ()");
  library.def("_store_open(int file) -> int");
  library.def("_store_summary(int store) -> str");
  library.def("_store_contents(int store) -> int[]");
  library.def("_store_split(int store, int groups, int tokens) -> int[]");
  library.def("_store_row(int store, bool held_out, int index) -> Tensor");
  library.def(
      "_store_batch(int store, bool held_out, int[] rows, bool packed, bool fine) -> (Tensor, Tensor, Tensor, int[])");
  library.def("_store_judged_sizes(int store, bool held_out) -> Tensor");
  library.def(
      "_store_judged_batch(int store, bool held_out, int[] rows, int[] answers, bool packed, bool shared, "
      "bool scores_prompts, bool fine) -> (Tensor, Tensor, Tensor, Tensor, int[])");
  library.def("_store_close(int store) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_writer_open", TORCH_BOX(&begin));
  library.impl("_writer_add_examples", TORCH_BOX(&add_examples));
  library.impl("_writer_add_judged", TORCH_BOX(&add_judged));
  library.impl("_writer_add_text", TORCH_BOX(&add_text));
  library.impl("_writer_end_text", TORCH_BOX(&end_text));
  library.impl("_writer_begin_evaluation", TORCH_BOX(&begin_evaluation));
  library.impl("_writer_finish", TORCH_BOX(&finish));
  library.impl("_writer_close", TORCH_BOX(&Handles<Writer>::close));
  library.impl("_store_open", TORCH_BOX(&open));
  library.impl("_store_summary", TORCH_BOX(&summary));
  library.impl("_store_contents", TORCH_BOX(&contents));
  library.impl("_store_split", TORCH_BOX(&split));
  library.impl("_store_row", TORCH_BOX(&row));
  library.impl("_store_batch", TORCH_BOX(&batch));
  library.impl("_store_judged_sizes", TORCH_BOX(&judged_sizes));
  library.impl("_store_judged_batch", TORCH_BOX(&judged_batch));
  library.impl("_store_close", TORCH_BOX(&Handles<Rows>::close));
}

}  // namespace tinsmith::binding
