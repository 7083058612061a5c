// An open file whose transfers go past the page cache, which on a Mac would take the very memory that offloading frees.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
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

  void read(std::uint64_t offset, std::span<std::byte> into);
  void write(std::uint64_t offset, std::span<const std::byte> from);
  void write_zeros(std::uint64_t offset, std::uint64_t bytes);

  // Writes out and drops the cached pages of a range that nothing maps.
  void drop_cached(std::uint64_t offset, std::uint64_t bytes) const;

 private:
  template <typename Byte, typename Call>
  void transfer(const char* action, std::uint64_t offset, std::span<Byte> bytes, Call call);

  Descriptor descriptor_;
  std::filesystem::path path_;
  std::atomic<bool> direct_ = false;
};

}  // namespace tinsmith::disk
