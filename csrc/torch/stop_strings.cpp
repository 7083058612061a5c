#include "cpu/stop_strings.h"

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace tinsmith::binding {
namespace {

// Returns how many characters may be shown, and whether a stop string follows them.
std::tuple<std::int64_t, bool> release_text(const std::string& text, const std::vector<std::string>& stops) {
  const cpu::Release release = cpu::release_text(text, stops);
  return {static_cast<std::int64_t>(release.characters), release.stopped};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) { library.def("release_text(str text, str[] stops) -> (int, bool)"); }

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("release_text", TORCH_BOX(&release_text));
}

}  // namespace tinsmith::binding
