#include "replay/tape.h"

#include <limits>
#include <optional>
#include <stdexcept>
#include <string>

#include "replay/memory.h"

namespace tinsmith::replay {
namespace {

constexpr std::size_t kMemoryFormats = 4;
constexpr std::size_t kAny = std::numeric_limits<Word>::max();

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("tinsmith: a tape is damaged: ") + rule);
}

class Reader {
 public:
  Reader(Words words, std::size_t texts, std::size_t constants) : left_(words), texts_(texts), constants_(constants) {}

  Tape tape() && {
    tape_.inputs = index(kAny);
    tape_.buffers = list([&] { return buffer(); });
    require(tape_.inputs + constants_ <= tape_.buffers.size(), "each input and constant needs a buffer");
    tape_.views = list([&] { return view(); });
    tape_.calls = list([&] { return call(); });
    tape_.outputs = views();
    require(left_.empty(), "it goes on after its end");
    return std::move(tape_);
  }

 private:
  Word word() {
    require(!left_.empty(), "it ends too soon");
    const Word first = left_.front();
    left_ = left_.subspan(1);
    return first;
  }

  static std::size_t checked(Word number, std::size_t count) {
    require(number >= 0 && static_cast<std::size_t>(number) < count, "a number is out of range");
    return static_cast<std::size_t>(number);
  }

  std::size_t index(std::size_t count) { return checked(word(), count); }

  template <class Kind>
  Kind kind() {
    return static_cast<Kind>(index(static_cast<std::size_t>(Kind::kCount)));
  }

  template <class Read>
  auto list(Read read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items(index(left_.size()));
    for (auto& item : items) item = read();
    return items;
  }

  std::vector<std::size_t> views() {
    return list([&] { return index(tape_.views.size()); });
  }

  Layout layout() {
    const auto length = [&] { return static_cast<Word>(index(kAny)); };
    Layout made{list(length), list(length)};
    require(made.sizes.size() == made.strides.size(), "each size needs a stride");
    return made;
  }

  Buffer buffer() { return {index(constants_), word(), word() != 0, layout(), std::nullopt}; }

  View view() {
    View made{index(tape_.buffers.size()), word(), layout()};
    const Word span = made.layout.span();
    require(span == 0 || (made.offset >= 0 && made.offset <= tape_.buffers[made.buffer].layout.span() - span),
            "a view leaves its buffer");
    return made;
  }

  Value value() {
    using enum Value::Kind;
    Value made{kind<Value::Kind>(), word(), {}};
    for (std::size_t count = index(left_.size()); count != 0; --count) made.items.push_back(value());
    if (made.kind == kView) checked(made.word, tape_.views.size());
    if (made.kind == kText) checked(made.word, texts_);
    if (made.kind == kDtypeOf || made.kind == kDeviceOf) checked(made.word, constants_);
    if (made.kind == kMemoryFormat) checked(made.word, kMemoryFormats);
    require(made.kind == kList || made.items.size() == (made.kind == kPresent ? 1U : 0U), "a value has stray items");
    return made;
  }

  Call call() {
    Call made{kind<Call::Kind>(), index(texts_), index(texts_), list([&] { return value(); }), views(), {}, {}};
    made.results = list([&] { return word(); });
    for (const Word result : made.results) {
      if (result != Call::kDropped || made.allocates()) checked(result, tape_.buffers.size());
    }
    return made;
  }

  Words left_;
  std::size_t texts_;
  std::size_t constants_;
  Tape tape_;
};

}  // namespace

Tape read_tape(Words words, std::size_t texts, std::size_t constants) {
  Tape tape = Reader(words, texts, constants).tape();
  plan_memory(tape, tape.inputs + constants);
  return tape;
}

}  // namespace tinsmith::replay
