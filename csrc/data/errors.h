// What reading a user's file can end in.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tinsmith::data {

// A mistake in the file. The message names the cause and the remedy; whoever catches it knows the file.
class InputError : public std::runtime_error {
 public:
  InputError(std::int64_t line, const std::string& message) : std::runtime_error(message), line_(line) {}

  [[nodiscard]] std::int64_t line() const { return line_; }

 private:
  std::int64_t line_;
};

class RecordTooLarge : public InputError {
 public:
  using InputError::InputError;
};

// A token store that is cut short, altered, or of another version.
class UnusableStore : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tinsmith::data
