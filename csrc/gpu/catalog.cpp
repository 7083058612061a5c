#include "gpu/catalog.h"

#include <stdexcept>
#include <string>

#include "gpu/attention.h"
#include "gpu/column_sum.h"
#include "gpu/cross_entropy.h"
#include "gpu/glu.h"
#include "gpu/quantize.h"
#include "gpu/rms_norm.h"
#include "gpu/rope.h"
#include "gpu/square_sum.h"
#include "gpu/update.h"

namespace tinsmith::gpu {

std::vector<Kernel> all_kernels(Dialect dialect) {
  std::vector<Kernel> kernels;
  const auto add = [&](const std::vector<Kernel>& more) { kernels.insert(kernels.end(), more.begin(), more.end()); };
  add(update_kernels());
  add(attention_kernels(dialect));
  add(square_sum_kernels());
  add(rope_kernels());
  add(rms_norm_kernels());
  add(glu_kernels());
  add(cross_entropy_kernels());
  add(column_sum_kernels());
  add(quantize_kernels());
  return kernels;
}

Kernel find_kernel(std::string_view name, Dialect dialect) {
  for (Kernel& kernel : all_kernels(dialect)) {
    if (kernel.name == name) return kernel;
  }
  throw std::invalid_argument("tinsmith: there is no kernel named " + std::string(name));
}

}  // namespace tinsmith::gpu
