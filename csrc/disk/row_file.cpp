#include "disk/row_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <numeric>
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

struct Repeat {
  std::size_t from = 0;
  std::size_t to = 0;
};

struct ReadPlan {
  std::vector<Stretch> stretches;  // in the file's order
  std::vector<Repeat> repeats;
};

ReadPlan plan_reads(std::span<const std::int64_t> indices) {
  std::vector<std::size_t> places(indices.size());
  std::iota(places.begin(), places.end(), std::size_t{0});
  std::ranges::sort(places, {}, [&](std::size_t place) { return std::pair(indices[place], place); });
  ReadPlan plan;
  Stretch last;
  for (const std::size_t place : places) {
    const auto row = static_cast<std::uint64_t>(indices[place]);
    if (last.count > 0 && row + 1 == last.row + last.count) {
      plan.repeats.push_back({last.place + last.count - 1, place});
    } else if (last.count > 0 && row == last.row + last.count && place == last.place + last.count) {
      plan.stretches.back().count = ++last.count;
    } else {
      last = plan.stretches.emplace_back(Stretch{row, place, 1});
    }
  }
  return plan;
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
  const ReadPlan plan = plan_reads(indices);
  // On several threads, since a GPU has nothing to do until the rows are there.
  parallel_for(plan.stretches.size(), [&](std::size_t begin, std::size_t end) {
    const auto share = std::span(plan.stretches).subspan(begin, end - begin);
    for (const Stretch& each : share.subspan(1)) announce(rows.offset + each.row * rows.bytes, each.count * rows.bytes);
    for (const Stretch& each : share) read(rows.offset + each.row * rows.bytes, part(each.place, each.count));
  });
  for (const Repeat& each : plan.repeats) std::ranges::copy(part(each.from, 1), part(each.to, 1).begin());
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
