#include "replay/memory.h"

#include <algorithm>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace tinsmith::replay {
namespace {

// A step of decoding has small tensors only, and by this much it needs few allocations.
constexpr Word kSpareBytes = Word{1} << 20;

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("tinsmith: a tape is damaged: ") + rule);
}

void add_views(const std::vector<Value>& values, std::vector<std::size_t>& views) {
  for (const Value& value : values) {
    if (value.kind == Value::Kind::kView) views.push_back(static_cast<std::size_t>(value.word));
    add_views(value.items, views);
  }
}

// A result is freed after the last call that uses it, unless an output is a view of it.
void plan_lifetimes(Tape& tape, std::size_t given) {
  std::vector<std::optional<std::size_t>> last_use(tape.buffers.size());
  const auto use = [&](const std::vector<std::size_t>& views, std::size_t time) {
    for (const std::size_t view : views) {
      const std::size_t buffer = tape.views[view].buffer;
      require(buffer < given || last_use[buffer], "a buffer is used before it is made");
      last_use[buffer] = time;
    }
  };
  for (std::size_t time = 0; time < tape.calls.size(); ++time) {
    std::vector<std::size_t> views = tape.calls[time].views;
    add_views(tape.calls[time].arguments, views);
    use(views, time);
    for (const Word result : tape.calls[time].results) {
      if (result == Call::kDropped) continue;
      const auto buffer = static_cast<std::size_t>(result);
      require(buffer >= given && !last_use[buffer], "a buffer is made twice");
      last_use[buffer] = time;
    }
  }
  use(tape.outputs, tape.calls.size());
  for (std::size_t buffer = given; buffer < last_use.size(); ++buffer) {
    if (const std::size_t time = last_use[buffer].value_or(tape.calls.size()); time < tape.calls.size())
      tape.calls[time].spent.push_back(buffer);
  }
}

// What the results hold during each call.
std::vector<Word> held_bytes(const Tape& tape) {
  std::vector<Word> held;
  Word bytes = 0;
  for (const Call& call : tape.calls) {
    for (const Word result : call.results)
      bytes += result == Call::kDropped ? 0 : tape.buffers[static_cast<std::size_t>(result)].bytes();
    held.push_back(bytes);
    for (const std::size_t buffer : call.spent) bytes -= tape.buffers[buffer].bytes();
  }
  return held;
}

// An allocation takes over the last spent one of its size, if holding that meanwhile does not raise the peak.
void recycle(Tape& tape, std::vector<Word>& held, Word limit) {
  struct Spent {
    std::size_t buffer;
    std::size_t time;
  };
  std::vector<Spent> spent;
  std::vector<bool> may_donate(tape.buffers.size());
  for (std::size_t time = 0; time < tape.calls.size(); ++time) {
    if (const Call& call = tape.calls[time]; call.allocates()) {
      Buffer& made = tape.buffers[static_cast<std::size_t>(call.results[0])];
      may_donate[static_cast<std::size_t>(call.results[0])] = !made.is_shared;
      const auto donor = std::find_if(spent.rbegin(), spent.rend(), [&](const Spent& each) {
        return tape.buffers[each.buffer].like == made.like && tape.buffers[each.buffer].bytes() == made.bytes();
      });
      if (donor != spent.rend()) {
        const auto meanwhile = std::span(held).subspan(donor->time + 1, time - donor->time - 1);
        if (std::ranges::all_of(meanwhile, [&](Word bytes) { return bytes + made.bytes() <= limit; })) {
          for (Word& bytes : meanwhile) bytes += made.bytes();
          made.donor = donor->buffer;
          std::erase(tape.calls[donor->time].spent, donor->buffer);
          spent.erase(std::next(donor).base());
        }
      }
    }
    for (const std::size_t buffer : tape.calls[time].spent) {
      if (may_donate[buffer]) spent.push_back({buffer, time});
    }
  }
}

Word most(const std::vector<Word>& held) { return held.empty() ? 0 : *std::ranges::max_element(held); }

}  // namespace

void plan_memory(Tape& tape, std::size_t given) {
  plan_lifetimes(tape, given);
  std::vector<Word> held = held_bytes(tape);
  recycle(tape, held, most(held) + kSpareBytes);
  tape.peak_bytes = most(held);
}

}  // namespace tinsmith::replay
