#include "dispatch/registry.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace tinsmith::ops {
namespace {

// In the order of the variants.
constexpr std::array<std::string_view, std::variant_size_v<Argument>> kArgumentTypes = {
    "Tensor", "Tensor?", "Tensor[]", "int", "int?", "int[]", "float", "float?", "bool"};
constexpr std::array<std::string_view, std::variant_size_v<Result>> kResultTypes = {"()", "int", "int[]"};

// From "Tensor(a!)? sums" to "Tensor?".
std::string type_of(std::string_view parameter) {
  std::string type(parameter.substr(0, parameter.find(' ')));
  const std::size_t mark = type.find('(');
  if (mark != std::string::npos) type.erase(mark, type.find(')') - mark + 1);
  return type;
}

template <class Entry>
const Entry& named(std::span<const Entry> entries, std::string_view name, const char* kind) {
  const auto found = std::ranges::find_if(entries, [&](const Entry& entry) { return entry.name == name; });
  if (found != entries.end()) return *found;
  throw std::invalid_argument(std::string("tinsmith: there is no ").append(kind).append(" named ").append(name));
}

}  // namespace

// torch's stack holds bare words, so a function that took other types than its schema would read garbage.
void Registry::add(std::string_view schema, std::vector<Argument> parameters, const Result& result,
                   decltype(Op::call) function) {
  const auto require = [&](bool holds, const char* rule) {
    if (!holds) throw std::logic_error(std::string("tinsmith: ").append(schema).append(": ").append(rule));
  };
  constexpr std::string_view kArrow = ") -> ";
  const std::size_t open = schema.find('(');
  const std::size_t close = schema.rfind(kArrow);
  require(close != std::string_view::npos && schema.substr(close + kArrow.size()) == kResultTypes.at(result.index()),
          "the function returns another type");
  Op op{schema, schema.substr(0, open), std::move(parameters), std::nullopt, function};
  std::vector<std::string> types;
  for (std::size_t start = open + 1; start < close;) {
    const std::size_t end = std::min(schema.find(", ", start), close);
    const std::string_view parameter = schema.substr(start, end - start);
    if (parameter == "bool emulate") {
      op.emulate = types.size();
    } else {
      types.push_back(type_of(parameter));
    }
    start = end + 2;
  }
  const auto matches = [](const std::string& type, const Argument& own) {
    return type == kArgumentTypes.at(own.index());
  };
  require(std::ranges::equal(types, op.parameters, matches), "the function takes other arguments");
  require(std::ranges::find(types, "Tensor") != types.end(), "an op needs a plain Tensor, whose device it runs on");
  ops_.push_back(std::move(op));
}

void Registry::add_kernel(const Kernel& kernel) {
  for (const Dialect dialect : {Dialect::kMetal, Dialect::kCuda}) add_kernel(kernel, dialect);
}

void Registry::add_kernel(const Kernel& kernel, Dialect dialect) {
  (dialect == Dialect::kMetal ? metal_ : cuda_).push_back(kernel);
}

const Op& Registry::op(std::string_view name) const { return named(ops(), name, "op"); }

const Kernel& Registry::kernel(std::string_view name, Dialect dialect) const {
  return named(kernels(dialect), name, "kernel");
}

}  // namespace tinsmith::ops
