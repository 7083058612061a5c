#include "gpu/cuda/device.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "gpu/compiled.h"
#include "gpu/cuda/driver.h"
#include "gpu/cuda/nvrtc.h"
#include "gpu/entry.h"

namespace tinsmith::gpu::cuda {
namespace {

struct Card {
  explicit Card(int ordinal) {
    const Driver& cuda = driver();
    int device = 0;
    int major = 0;
    int minor = 0;
    cuda.check(cuda.get_device(&device, ordinal), "finding the device");
    cuda.check(cuda.get_attribute(&major, kCapabilityMajor, device), "reading its capability");
    cuda.check(cuda.get_attribute(&minor, kCapabilityMinor, device), "reading its capability");
    cuda.check(cuda.retain_primary_context(&context, device), "opening its context");
    capability = 10 * major + minor;
  }

  void* context = nullptr;  // the one that torch uses
  int capability = 0;
  Compiled<void*> functions;
};

Card& card_at(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Card> cards;
  const std::scoped_lock lock(mutex);
  return cards.try_emplace(ordinal, ordinal).first->second;
}

// The calling thread may have another card current, or, like autograd's, none.
class CurrentContext {
 public:
  explicit CurrentContext(void* context) : cuda_(driver()) {
    cuda_.check(cuda_.push_context(context), "entering the device's context");
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    void* left = nullptr;
    cuda_.pop_context(&left);
  }

 private:
  const Driver& cuda_;
};

void* load_function(const Kernel& kernel, int capability) {
  const std::string image = compile(kernel_source(kernel, Dialect::kCuda), capability);
  void* module = nullptr;
  void* function = nullptr;
  driver().check(driver().load_module(&module, image.data()), "loading a kernel");
  driver().check(driver().get_function(&function, module, kernel.name.c_str()), "finding a kernel's entry point");
  if (kernel.scratch_bytes != 0) {
    driver().check(
        driver().set_function_attribute(function, kMostDynamicSharedBytes, static_cast<int>(kernel.scratch_bytes)),
        "asking for a kernel's shared memory");
  }
  return function;
}

}  // namespace

bool CudaDevice::has_warpgroups() const { return card_at(ordinal_).capability == kHopper; }

bool CudaDevice::multiplies_matrices() const {
  constexpr int kLeastCapability = 80;
  return card_at(ordinal_).capability >= kLeastCapability;
}

void CudaDevice::enqueue(const Kernel& kernel, const Batch& batch) {
  Card& card = card_at(ordinal_);
  const CurrentContext current(card.context);
  void* const function = card.functions.get(kernel, [&] { return load_function(kernel, card.capability); });

  const CudaTable table = cuda_table(kernel);
  alignas(8) std::array<std::byte, kCudaArgumentBytes> bytes{};
  std::ranges::copy(batch.shared(), bytes.begin());
  for (std::size_t first = 0; first < batch.size(); first += table.capacity) {
    u32 groups = 0;
    std::memset(&bytes[table.ends_offset], 0xff, table.capacity * sizeof groups);
    for (std::size_t row = 0; row < std::min(table.capacity, batch.size() - first); ++row) {
      std::byte* const dispatch = &bytes[kernel.shared.bytes + row * table.dispatch_bytes];
      std::ranges::copy(batch.item(first + row),
                        std::ranges::copy(std::as_bytes(batch.buffers(first + row)), dispatch).out);
      groups += batch.groups(first + row);
      std::memcpy(&bytes[table.ends_offset + row * sizeof groups], &groups, sizeof groups);
    }
    void* argument = bytes.data();
    driver().check(driver().launch(function, groups, 1, 1, kernel.threads, 1, 1, kernel.scratch_bytes, stream_,
                                   &argument, nullptr),
                   "launching a kernel");
  }
}

}  // namespace tinsmith::gpu::cuda
