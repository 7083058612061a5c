#include "disk/row_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tinsmith::disk {
namespace {

constexpr std::size_t kMostAtOnce = std::size_t{1} << 30U;  // macOS refuses a read of 2 GiB

// Rows that follow each other both in the file and in the result, and so take one read.
struct Stretch {
  std::uint64_t row = 0;
  std::size_t place = 0;
  std::size_t count = 0;
};

std::vector<Stretch> stretches_of(std::span<const std::int64_t> indices) {
  std::vector<Stretch> stretches;
  for (std::size_t place = 0; place < indices.size(); ++place) {
    if (place == 0 || indices[place] != indices[place - 1] + 1)
      stretches.push_back({static_cast<std::uint64_t>(indices[place]), place, 0});
    ++stretches.back().count;
  }
  return stretches;
}

}  // namespace

RowFile::RowFile(Descriptor descriptor, std::filesystem::path path)
    : descriptor_(std::move(descriptor)), path_(std::move(path)), opened_(version_of(descriptor_.number(), path_)) {}

void RowFile::gather(const StoredRows& rows, std::span<const std::int64_t> indices, std::span<std::byte> into,
                     const ParallelFor& parallel_for) const {
  if (into.size() != indices.size() * rows.bytes) throw std::invalid_argument("the rows do not fill their buffer");
  for (const std::int64_t index : indices) {
    if (index < 0 || std::cmp_greater_equal(index, rows.count)) {
      throw std::out_of_range("index " + std::to_string(index) + " is out of range for a table of " +
                              std::to_string(rows.count) + " rows");
    }
  }
  const auto part = [&](std::size_t place, std::size_t count) {
    return into.subspan(place * rows.bytes, count * rows.bytes);
  };
  const std::vector<Stretch> stretches = stretches_of(indices);
  // On several threads, since a GPU has nothing to do until the rows are there.
  parallel_for(stretches.size(), [&](std::size_t begin, std::size_t end) {
    const auto share = std::span(stretches).subspan(begin, end - begin);
    for (const Stretch& each : share.subspan(1)) announce(rows.offset + each.row * rows.bytes, each.count * rows.bytes);
    for (const Stretch& each : share) read(rows.offset + each.row * rows.bytes, part(each.place, each.count));
  });
  check_unchanged(descriptor_.number(), path_, opened_);
}

// The disk then fetches all the rows that are not cached at once, and not one after another. It is only advice.
void RowFile::announce(std::uint64_t offset, std::uint64_t bytes) const {
#ifdef __APPLE__
  radvisory advice{static_cast<off_t>(offset), static_cast<int>(std::min<std::uint64_t>(bytes, kMostAtOnce))};
  fcntl(descriptor_.number(), F_RDADVISE, &advice);
#else
  posix_fadvise(descriptor_.number(), static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
#endif
}

void RowFile::read(std::uint64_t offset, std::span<std::byte> into) const {
  for (std::size_t done = 0; done < into.size();) {
    const std::size_t wanted = std::min(into.size() - done, kMostAtOnce);
    const ssize_t moved = pread(descriptor_.number(), &into[done], wanted, static_cast<off_t>(offset + done));
    if (moved > 0) {
      done += moved;
    } else if (moved == 0) {
      check_unchanged(descriptor_.number(), path_, opened_);
      throw std::runtime_error(path_.string() + " ends before its last row");
    } else if (errno != EINTR) {
      fail("read", path_, errno);
    }
  }
}

}  // namespace tinsmith::disk
