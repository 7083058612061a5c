#include "gpu/source.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string_view>

#include "gpu/embedded.h"
#include "gpu/entry.h"

namespace tinsmith::gpu {
namespace {

constexpr std::string_view kInclude = "#include \"";
constexpr std::string_view kHostSection = "#ifdef TS_HOST";

struct Replacements {
  std::mutex mutex;
  std::map<std::string, std::string> texts;
  std::atomic<u64> edition = 0;
};

Replacements& replacements() {
  static Replacements instance;
  return instance;
}

// A header named dialect.h stands for its neighbour in gpu/kernels/ that is named for the dialect; so does any other
// whose name ends in _dialect.h.
std::string in_dialect(std::string_view path, Dialect dialect) {
  if (!path.ends_with("dialect.h")) return std::string(path);
  const std::string_view stem = path.substr(path.rfind('/') + 1);
  return "gpu/kernels/" + std::string(stem.substr(0, stem.size() - 2)) +
         (dialect == Dialect::kMetal ? "_metal.h" : "_cuda.h");
}

std::string_view text_of(const std::string& path) {
  const auto files = embedded_files();
  const auto found = std::ranges::find(files, path, &EmbeddedFile::path);
  if (found == files.end()) throw std::logic_error("tinsmith: " + path + " is not among the embedded device sources");
  return found->text;
}

// Metal's compiler can include nothing of ours, so each header is pasted in where it is first included, without
// its section for the host.
void paste(std::string& source, std::string_view wanted, Dialect dialect, std::set<std::string>& pasted) {
  const std::string path = in_dialect(wanted, dialect);
  if (!pasted.insert(path).second) return;
  bool for_host = false;
  for (std::string_view rest = text_of(path); !rest.empty();) {
    const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
    rest.remove_prefix(line.size());
    if (for_host || line.starts_with(kHostSection)) {
      for_host = !line.starts_with("#endif");
    } else if (line.starts_with(kInclude)) {
      paste(source, line.substr(kInclude.size(), line.rfind('"') - kInclude.size()), dialect, pasted);
    } else if (!line.starts_with("#pragma once")) {
      source += line;
    }
  }
}

}  // namespace

std::string kernel_source(const Kernel& kernel, Dialect dialect) {
  {
    const std::scoped_lock lock(replacements().mutex);
    const auto found = replacements().texts.find(kernel.name);
    if (found != replacements().texts.end() && !found->second.empty()) return found->second;
  }
  std::string source;
  std::set<std::string> pasted;
  paste(source, "core/dialect.h", dialect, pasted);
  paste(source, kernel.file, dialect, pasted);
  return source + (dialect == Dialect::kMetal ? metal_entry(kernel) : cuda_entry(kernel));
}

void replace_source(const std::string& name, const std::string& text) {
  const std::scoped_lock lock(replacements().mutex);
  replacements().texts[name] = text;
  ++replacements().edition;
}

u64 source_edition() { return replacements().edition; }

}  // namespace tinsmith::gpu
