// The command line.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <variant>

namespace llama {

constexpr std::size_t kHeadWidth = 16;

struct Options {
  explicit Options(std::span<char* const> arguments) {
    const std::map<std::string, std::variant<std::size_t*, double*>> named{
        {"--steps", &steps},   {"--rows", &rows}, {"--length", &length},           {"--width", &width},
        {"--layers", &layers}, {"--lr", &lr},     {"--temperature", &temperature}, {"--letters", &letters}};
    std::string usage = "usage: llama TEXT_FILE";
    for (const auto& option : named) usage += " [" + option.first + " N]";
    if (arguments.size() % 2 == 0) throw std::invalid_argument(usage);

    path = arguments[0];
    for (std::size_t i = 1; i < arguments.size(); i += 2) {
      const auto found = named.find(arguments[i]);
      if (found == named.end()) throw std::invalid_argument(usage);
      std::istringstream value(arguments[i + 1]);
      std::visit([&](auto* field) { value >> *field; }, found->second);
      if (value.fail() || !value.eof() || value.str().starts_with('-')) {
        throw std::invalid_argument(found->first + " needs a number that is not negative");
      }
    }
    if (rows == 0 || length == 0 || width == 0 || width % kHeadWidth != 0) {
      throw std::invalid_argument("--rows and --length must be above 0, and --width a multiple of 16");
    }
  }

  std::string path;
  std::size_t steps = 1000;
  std::size_t rows = 16;
  std::size_t length = 64;
  std::size_t width = 64;
  std::size_t layers = 3;
  double lr = 1e-2;
  double temperature = 0.8;
  std::size_t letters = 400;  // of the sample
};

}  // namespace llama
