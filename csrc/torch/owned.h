// Tensors through torch's C interface. A replay makes thousands in a step, and its C++ one allocates twice for each.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <type_traits>

#include "replay/layout.h"
#include "torch/tensor.h"

namespace tinsmith::binding {

// Before torch 2.13, the C interface says no more than that.
struct TorchError : std::runtime_error {
  TorchError() : std::runtime_error("tinsmith: a call of torch failed in a replay") {}
};

inline void succeed(AOTITorchError status) {
  if (status != AOTI_TORCH_SUCCESS) throw TorchError();
}

struct DeleteTensor {
  void operator()(AtenTensorHandle tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using Owned = std::unique_ptr<std::remove_pointer_t<AtenTensorHandle>, DeleteTensor>;

// Calls a function whose last parameter takes a new tensor.
template <class Function, class... Arguments>
Owned made_by(Function function, Arguments... arguments) {
  AtenTensorHandle tensor = nullptr;
  succeed(function(arguments..., &tensor));
  return Owned(tensor);
}

template <class Value>
Value asked(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle tensor) {
  Value value{};
  succeed(getter(tensor, &value));
  return value;
}

// Where a tensor is made.
struct Kind {
  std::int32_t dtype = 0;
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;

  bool operator==(const Kind&) const = default;

  [[nodiscard]] bool shares_device(const Kind& other) const {
    return device_type == other.device_type && device_index == other.device_index;
  }
};

inline Kind kind_of(AtenTensorHandle tensor) {
  return {asked(aoti_torch_get_dtype, tensor), asked(aoti_torch_get_device_type, tensor),
          asked(aoti_torch_get_device_index, tensor)};
}

inline replay::Words sizes_of(AtenTensorHandle tensor) {
  return {asked(aoti_torch_get_sizes, tensor), static_cast<std::size_t>(asked(aoti_torch_get_dim, tensor))};
}

inline replay::Words strides_of(AtenTensorHandle tensor) {
  return {asked(aoti_torch_get_strides, tensor), static_cast<std::size_t>(asked(aoti_torch_get_dim, tensor))};
}

inline Owned allocate(const replay::Layout& layout, const Kind& kind) {
  return made_by(aoti_torch_empty_strided, std::ssize(layout.sizes), layout.sizes.data(), layout.strides.data(),
                 kind.dtype, kind.device_type, kind.device_index);
}

// Autograd does not know that the result is a view.
inline Owned view_of(AtenTensorHandle tensor, const replay::Layout& layout, replay::Word offset = 0) {
  return made_by(aoti_torch__reinterpret_tensor, tensor, std::ssize(layout.sizes), layout.sizes.data(),
                 layout.strides.data(), offset);
}

}  // namespace tinsmith::binding
