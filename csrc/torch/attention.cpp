// Attention's kernels as torch ops that run one slice each. gpu/attention.h explains `progress`; a CPU needs one.
#include "gpu/attention.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numbers>
#include <optional>
#include <vector>

#include "cpu/attention.h"
#include "torch/target.h"

namespace tinsmith::binding {
namespace {

using std::int64_t;
using std::optional;
using Sizes = std::array<int64_t, 4>;

// With these bounds, a kernel's positions fit an int and its offsets within a tile 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 28;
constexpr int64_t kMostRowStride = int64_t{1} << 27;
constexpr int64_t kWidthMultiple = 8;

class Checker {
 public:
  Checker(const Tensor& query, const Tensor& key, const Tensor& value, bool emulate)
      : target_("attention", query, emulate), type_(query.scalar_type()) {
    target_.require(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "q, k and v", "must have four axes");
    const int64_t batch = query.size(0);
    query_ = {batch, query.size(1), query.size(2), query.size(3)};
    key_ = {batch, key.size(1), key.size(2), query.size(3)};
    value_ = {batch, key.size(1), key.size(2), value.size(3)};
    output_ = {batch, query.size(1), query.size(2), value.size(3)};
    target_.require(query.numel() > 0 && value.numel() > 0, "q, k and v", "must not be empty");
    target_.require(query_[1] % key_[1] == 0, "the heads of q", "must be a multiple of those of k");
    target_.require(all_queries() < kMostRows && key_[2] < kMostRows, "the queries and keys", "must be under 2^28");
    for (const int64_t width : {query_[3], value_[3]}) {
      target_.require(width % kWidthMultiple == 0 && width <= gpu::kWidestHead, "a head's width",
                      "must be a multiple of 8 up to 256");
    }
  }

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const Sizes& query() const { return query_; }
  [[nodiscard]] const Sizes& key() const { return key_; }
  [[nodiscard]] const Sizes& value() const { return value_; }
  [[nodiscard]] const Sizes& output() const { return output_; }
  [[nodiscard]] int64_t all_queries() const { return query_[0] * query_[1] * query_[2]; }

  void* heads(const Tensor& tensor, const Sizes& sizes, HeadStrides& strides, const char* name) const {
    const Operand operand = target_.operand(tensor, name);
    target_.require(tensor.scalar_type() == type_ && std::ranges::equal(tensor.sizes(), sizes), name,
                    "has the wrong shape or dtype");
    strides = strides_of(tensor);
    const u64 bytes = (strides.batch | strides.head | strides.row) * tensor.element_size();
    const bool aligned = target_.gpu() == nullptr || (operand.address | bytes) % kWideBytes == 0;
    target_.require(tensor.stride(3) == 1 && aligned && strides.row < kMostRowStride, name,
                    "must have contiguous rows, aligned to 16 bytes and under 2^27 elements apart");
    return operand.handle;
  }

  void* floats(const Tensor& tensor, int64_t per_query, const char* name) const {
    target_.require(tensor.scalar_type() == ScalarType::Float, name, "must be float32");
    return target_.buffer(tensor, static_cast<u64>(all_queries() * per_query) * sizeof(float), name);
  }

  void* per_key(const Tensor& tensor, ScalarType type, const char* name) const {
    target_.require(tensor.scalar_type() == type && tensor.is_contiguous() && tensor.numel() == key_[0] * key_[2], name,
                    "must be contiguous and [batch, keys], of its own dtype");
    return target_.locate(tensor, name).handle;
  }

  void* bias(const Tensor& tensor, AttentionShared& shared) const {
    const ScalarType type = tensor.scalar_type();
    target_.require(type == type_ || type == ScalarType::Float || type == ScalarType::Bool, "the bias",
                    "must be boolean, float32 or of the dtype of q");
    target_.require(tensor.dim() == 4, "the bias", "must have four axes");
    const Sizes scores = {query_[0], query_[1], query_[2], key_[2]};
    target_.require(
        std::ranges::equal(tensor.sizes(), scores, [](int64_t own, int64_t all) { return own == 1 || own == all; }),
        "the bias", "must broadcast to the scores");
    shared.bias = strides_of(tensor);
    shared.bias_column = stride_of(tensor, 3);
    shared.bias_type = type == ScalarType::Bool ? kBooleanBias : target_.operand(tensor, "the bias").type;
    return target_.locate(tensor, "the bias").handle;
  }

 private:
  static u64 stride_of(const Tensor& tensor, int axis) {
    return tensor.size(axis) == 1 ? 0 : static_cast<u64>(tensor.stride(axis));
  }
  static HeadStrides strides_of(const Tensor& tensor) {
    return {stride_of(tensor, 0), stride_of(tensor, 1), stride_of(tensor, 2)};
  }

  Target target_;
  ScalarType type_;
  Sizes query_{};
  Sizes key_{};
  Sizes value_{};
  Sizes output_{};
};

// Without a diagonal or a window, values are given that hide nothing.
AttentionShared geometry(const Checker& checker, optional<int64_t> diagonal, optional<int64_t> window) {
  const auto [batch, heads, queries, width] = checker.query();
  const int64_t keys = checker.key()[2];
  checker.target().require(!window || (diagonal && *window > 0), "the window", "must be positive, with a diagonal");
  checker.target().require(!diagonal || (*diagonal >= -queries && *diagonal <= keys), "the diagonal",
                           "is out of range");
  AttentionShared shared{};
  shared.batch = static_cast<int>(batch);
  shared.key_heads = static_cast<int>(checker.key()[1]);
  shared.group_heads = static_cast<int>(heads) / shared.key_heads;
  shared.queries = static_cast<int>(queries);
  shared.keys = static_cast<int>(keys);
  shared.width = static_cast<int>(width);
  shared.value_width = static_cast<int>(checker.value()[3]);
  shared.diagonal = static_cast<int>(diagonal.value_or(keys));
  shared.window = static_cast<int>(std::min(window.value_or(queries + keys), queries + keys));
  shared.bias_type = kNoBias;
  return shared;
}

int64_t splits_on(const Target& target, const AttentionShared& shared) {
  return target.gpu() == nullptr ? 0 : gpu::attention_splits(shared);
}

// How many splits of the keys need scratch; zero unless the call decodes on a GPU.
int64_t attention_splits(const Tensor& query, const Tensor& key, const Tensor& value, optional<int64_t> diagonal,
                         optional<int64_t> window, bool emulate) {
  const Checker checker(query, key, value, emulate);
  return splits_on(checker.target(), geometry(checker, diagonal, window));
}

// The forward pass writes `output` and `statistics`; its `others` are none, or the splits' outputs and statistics.
// With `grad_output` it is the backward pass, which reads those two; its `others` are the terms and the three
// gradients. `metal_slice` asks for Metal's tiles on any GPU, in slices of that many operations, or Metal's own if
// zero.
int64_t attention_slice(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& bias,
                        const optional<Tensor>& key_mask, const optional<Tensor>& segments, double scale,
                        optional<double> softcap, optional<int64_t> diagonal, optional<int64_t> window,
                        const optional<Tensor>& grad_output, const Tensor& output, const Tensor& statistics,
                        const std::vector<Tensor>& others, optional<int64_t> metal_slice, bool emulate,
                        int64_t progress) {
  const Checker checker(query, key, value, emulate);
  const Target& target = checker.target();
  gpu::AttentionCall call{{.shared = geometry(checker, diagonal, window), .type = target.operand(query, "q").type}};
  AttentionShared& shared = call.shared;
  call.tuning = metal_slice || target.gpu() == nullptr ? gpu::Dialect::kMetal : target.gpu()->dialect();
  if (call.tuning == gpu::Dialect::kMetal) {
    call.slice_operations =
        metal_slice.value_or(0) > 0 ? static_cast<u64>(metal_slice.value_or(0)) : gpu::kSliceOperations;
  }
  call.query = checker.heads(query, checker.query(), shared.query, "q");
  call.key = checker.heads(key, checker.key(), shared.key, "k");
  call.value = checker.heads(value, checker.value(), shared.value, "v");
  call.output = checker.heads(output, checker.output(), shared.output, "the output");
  call.statistics = checker.floats(statistics, 2, "the statistics");
  call.bias = bias ? checker.bias(*bias, shared) : call.query;
  call.key_mask = key_mask ? checker.per_key(*key_mask, ScalarType::Bool, "the key mask") : call.query;
  call.segments = segments ? checker.per_key(*segments, ScalarType::Int, "the segments") : call.query;
  target.require(!segments || shared.queries <= shared.keys, "segments", "need as many keys as queries");
  shared.has_key_mask = key_mask ? 1 : 0;
  shared.has_segments = segments ? 1 : 0;
  shared.scale = static_cast<float>(scale);
  shared.score_factor = static_cast<float>(softcap ? scale / *softcap : scale * std::numbers::log2e);
  shared.cap_factor = static_cast<float>(softcap.value_or(0) * std::numbers::log2e);

  const int64_t splits = splits_on(target, shared);
  target.require(others.size() == (grad_output  ? 4
                                   : splits > 0 ? 2
                                                : 0),
                 "the other tensors", "are too few or too many");
  if (grad_output) {
    const AttentionGradients gradients{
        .grad_output = checker.heads(*grad_output, checker.output(), shared.grad_output, "the output's gradient"),
        .terms = checker.floats(others[0], 4, "the terms"),
        .grad_query = checker.heads(others[1], checker.query(), shared.grad_query, "the gradient of q"),
        .grad_key = checker.heads(others[2], checker.key(), shared.grad_key, "the gradient of k"),
        .grad_value = checker.heads(others[3], checker.value(), shared.grad_value, "the gradient of v"),
    };
    if (target.gpu() == nullptr) {
      cpu::attention_backward(call, gradients, torch_threads);
      return 0;
    }
    return static_cast<int64_t>(gpu::attention_backward(*target.gpu(), call, gradients, static_cast<u64>(progress)));
  }
  if (target.gpu() == nullptr) {
    cpu::attention_forward(call, torch_threads);
    return 0;
  }
  gpu::AttentionSplits scratch;
  if (splits > 0) {
    scratch.outputs = checker.floats(others[0], splits * shared.value_width, "the outputs of the splits");
    scratch.statistics = checker.floats(others[1], splits * 2, "the statistics of the splits");
  }
  return static_cast<int64_t>(gpu::attention_forward(*target.gpu(), call, scratch, static_cast<u64>(progress)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def(
      "_attention_splits(Tensor query, Tensor key, Tensor value, int? diagonal, int? window, bool emulate) -> int");
  library.def(
      "_attention_slice(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? key_mask, Tensor? segments, "
      "float scale, float? softcap, int? diagonal, int? window, Tensor? grad_output, Tensor(a!) output, "
      "Tensor(b!) statistics, Tensor(c!)[] others, int? metal_slice, bool emulate, int progress) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_attention_splits", TORCH_BOX(&attention_splits));
  library.impl("_attention_slice", TORCH_BOX(&attention_slice));
}

}  // namespace tinsmith::binding
