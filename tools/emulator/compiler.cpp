#include "compiler.h"

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <initializer_list>
#include <sstream>
#include <system_error>

#include "fiber.h"
#include "process.h"
#include "rules.h"
#include "shader_headers.h"
#include "translate.h"

namespace tinsmith::emulator {
namespace {

namespace fs = std::filesystem;

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets a variable.
  return value == nullptr ? "" : value;
}

fs::path cache_directory() {
  if (const fs::path root = environment("TINSMITH_CACHE_DIR"); !root.empty()) return root / "emulator";
  if (const fs::path root = environment("XDG_CACHE_HOME"); !root.empty()) return root / "tinsmith/emulator";
  if (const fs::path root = environment("HOME"); !root.empty()) return root / ".cache/tinsmith/emulator";
  fail("HOME is not set; set TINSMITH_CACHE_DIR to a folder for compiled shaders");
}

// A private folder inside the cache, so that the result can be renamed into place.
class Workspace {
 public:
  explicit Workspace(const fs::path& parent) {
    std::error_code error;
    fs::create_directories(parent, error);
    std::string pattern = parent / "building-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      fail("cannot write to the shader cache ", parent, ": ", std::generic_category().message(errno),
           "; set TINSMITH_CACHE_DIR to a writable folder");
    }
    path_ = pattern;
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  void write(std::string_view name, std::string_view text) const {
    std::ofstream file(path_ / name, std::ios::binary);
    if (!(file << text).flush()) fail("cannot write ", path_ / name, "; is the disk full?");
  }

  [[nodiscard]] std::string read(std::string_view name) const {
    std::ostringstream text;
    text << std::ifstream(path_ / name, std::ios::binary).rdbuf();
    return text.str();
  }

 private:
  fs::path path_;
};

std::vector<std::string> code_flags() {
  std::vector<std::string> flags;
  const auto add = [&](std::initializer_list<std::string> more) { flags.insert(flags.end(), more); };
  add({"-O1", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-fno-stack-protector"});
  // Most shaders run once, on little data. These passes take a third of the compiler's time, and give none of it back.
  add({"-fno-tree-bit-ccp", "-fno-tree-dominator-opts", "-fno-tree-ch", "-fno-tree-loop-optimize",
       "-fno-move-loop-invariants", "-fno-dse", "-fno-forward-propagate", "-fno-cprop-registers", "-fno-if-conversion",
       "-fno-if-conversion2", "-fno-shrink-wrap", "-fira-region=one"});
  // Metal's dialect and arithmetic.
  add({"-std=c++14", "-fsigned-char", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off"});
  // The checks, whose hooks are in shader/runtime.h.
  add({"-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero,float-cast-overflow",
       "--param=tsan-instrument-func-entry-exit=0", "-ftrivial-auto-var-init=pattern", "-Werror=return-type",
       concatenate("-Werror=frame-larger-than=", Fiber::kStackBytes / 2)});
  // Each collective must keep one return address. Copied into both arms of a branch, it would look like divergence.
  add({"-fno-thread-jumps", "-fno-optimize-sibling-calls"});
#ifdef __x86_64__
  // Every processor with FMA also converts halves. Neither changes a result.
  if (__builtin_cpu_supports("fma")) add({"-mfma", "-mf16c"});
#endif
  return flags;
}

}  // namespace

Compiler::Compiler() : program_(environment("TINSMITH_EMULATOR_CXX")), flags_(code_flags()) {
  if (program_.empty()) program_ = TINSMITH_EMULATOR_DEFAULT_CXX;
  const ProcessResult result = run_process({program_, "--version"}, "/");
  // clang does not check the alignment of a copied struct, which is how kernels make their wide loads.
  if (!result.succeeded || result.output.find("clang") != std::string::npos) {
    fail("cannot compile shaders with '", program_, "' (", result.output.substr(0, result.output.find('\n')),
         "); set TINSMITH_EMULATOR_CXX to g++ 12 or later");
  }
  version_ = result.output;
}

fs::path Compiler::cache_entry(std::string_view source) const {
  std::string toolchain = concatenate(TINSMITH_EMULATOR_TRANSLATOR_DIGEST, version_);
  for (const std::string& flag : flags_) toolchain += flag;
  for (const ShaderHeader& header : shader_headers()) toolchain += header.text;
  const std::hash<std::string_view> hash;
  return fs::absolute(cache_directory()) /
         concatenate(std::hex, hash(toolchain), '-', hash(source), '-', source.size(), ".so");
}

void Compiler::compile(std::string_view source, const fs::path& entry) const {
  const Workspace workspace(entry.parent_path());
  for (const ShaderHeader& header : shader_headers()) workspace.write(header.name, header.text);
  workspace.write("shader.metal", source);
  run({"-E", "-x", "c++", "-nostdinc", "-I.", "-D__METAL__", "-D__METAL_VERSION__=310", "-include", "runtime.h",
       "shader.metal", "-o", "preprocessed.ii"},
      workspace.path());
  workspace.write("shader.ii", translate(workspace.read("preprocessed.ii")));
  // Without the standard libraries, the driver leaves out the sanitizers' too.
  run({"-pipe", "-shared", "-nostdlib", "-Wl,-Bsymbolic,-z,defs", "shader.ii", "-lm", "-lc", "-lgcc", "-o",
       "shader.so"},
      workspace.path());
  fs::rename(workspace.path() / "shader.so", entry);
}

void Compiler::run(const std::vector<std::string>& arguments, const fs::path& directory) const {
  std::vector<std::string> command = {program_};
  command.insert(command.end(), flags_.begin(), flags_.end());
  command.insert(command.end(), arguments.begin(), arguments.end());
  const ProcessResult result = run_process(command, directory);
  if (!result.succeeded) fail("the shader does not compile:\n", result.output);
}

}  // namespace tinsmith::emulator
