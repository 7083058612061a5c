// An open file whose transfers go past the page cache, which on a Mac would take the very memory that offloading frees.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace tinsmith::disk {

// What the offset, length and address of every transfer must be a multiple of: the size of a page.
std::size_t alignment();
std::size_t aligned(std::size_t bytes);

// Throws std::runtime_error: "cannot <action> <path>: <the system's reason>".
[[noreturn]] void fail(const std::string& action, const std::filesystem::path& path, int error);

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

struct Version {
  std::int64_t size = 0;
  std::int64_t seconds = 0;  // of the last write
  std::int64_t nanoseconds = 0;
  bool operator==(const Version&) const = default;
};

Version version_of(int descriptor, const std::filesystem::path& path);
// For after a read, since a write changes the file's time before its bytes. Throws std::runtime_error.
void check_unchanged(int descriptor, const std::filesystem::path& path, const Version& opened);

struct Traffic {
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
  std::uint64_t surprises = 0;  // how often something was asked for when something else was expected
};

// Reads and writes may run on many threads at once.
class File {
 public:
  File(Descriptor descriptor, std::filesystem::path path);

  [[nodiscard]] int descriptor() const { return descriptor_.number(); }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Where the file system refuses direct transfers, each one goes through the cache and then drops its pages.
  [[nodiscard]] bool is_direct() const { return direct_; }
  void set_direct(bool wanted);

  // As on tmpfs.
  [[nodiscard]] bool is_in_memory() const;

  // Appends zeros that have their place on the disk, and returns their offset. On an error the file stays as it was.
  std::uint64_t grow(std::uint64_t bytes);

  // The file may end after the first `needed` bytes.
  void read(std::uint64_t offset, std::span<std::byte> into,
            std::size_t needed = std::numeric_limits<std::size_t>::max());
  void write(std::uint64_t offset, std::span<const std::byte> from);
  void write_zeros(std::uint64_t offset, std::uint64_t bytes);

  // Writes out and drops the cached pages of a range that nothing maps.
  void drop_cached(std::uint64_t offset, std::uint64_t bytes) const;

 private:
  template <typename Byte, typename Call>
  void transfer(const char* action, std::uint64_t offset, std::span<Byte> bytes, std::size_t needed, Call call);

  Descriptor descriptor_;
  std::filesystem::path path_;
  std::atomic<bool> direct_ = false;
};

// For reading a file that the caller has open. A duplicate of its descriptor would bypass the cache for the caller too.
// Throws std::runtime_error if the path no longer leads to that file.
std::unique_ptr<File> reopen(int descriptor, const std::filesystem::path& path);

}  // namespace tinsmith::disk
