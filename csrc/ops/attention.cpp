// The checks of a call of attention, which runs one slice. attention/launch.h explains `progress`; a CPU needs one.
#include <algorithm>
#include <array>
#include <cstdint>
#include <numbers>
#include <optional>
#include <vector>

#include "cpu/attention.h"
#include "dispatch/registry.h"
#include "ops/attention/launch.h"

namespace tinsmith::ops {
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
  Checker(const Target& target, const Tensor& query, const Tensor& key, const Tensor& value)
      : target_(target), type_(query.dtype) {
    target_.require(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "q, k and v", "must have four axes");
    const int64_t batch = query.size(0);
    query_ = {batch, query.size(1), query.size(2), query.size(3)};
    key_ = {batch, key.size(1), key.size(2), query.size(3)};
    value_ = {batch, key.size(1), key.size(2), value.size(3)};
    output_ = {batch, query.size(1), query.size(2), value.size(3)};
    target_.require(query.numel > 0 && value.numel > 0, "q, k and v", "must not be empty");
    target_.require(query_[1] % key_[1] == 0, "the heads of q", "must be a multiple of those of k");
    target_.require(all_queries() < kMostRows && key_[2] < kMostRows, "the queries and keys", "must be under 2^28");
    for (const int64_t width : {query_[3], value_[3]}) {
      target_.require(width % kWidthMultiple == 0 && width <= kWidestHead, "a head's width",
                      "must be a multiple of 8 up to 512");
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
    target_.require(tensor.dtype == type_ && std::ranges::equal(tensor.sizes, sizes), name,
                    "has the wrong shape or dtype");
    strides = strides_of(tensor);
    const u64 bytes = (strides.batch | strides.head | strides.row) * tensor.element_size;
    const bool aligned = target_.gpu() == nullptr || (operand.address | bytes) % kWideBytes == 0;
    target_.require(tensor.stride(3) == 1 && aligned && strides.row < kMostRowStride, name,
                    "must have contiguous rows, aligned to 16 bytes and under 2^27 elements apart");
    return operand.handle;
  }

  void* floats(const Tensor& tensor, int64_t per_query, const char* name) const {
    return target_.array(tensor, Dtype::kFloat32, static_cast<u64>(all_queries() * per_query), name);
  }

  void* per_key(const Tensor& tensor, Dtype type, const char* name) const {
    target_.require(tensor.dtype == type && tensor.contiguous && tensor.numel == key_[0] * key_[2], name,
                    "must be contiguous and [batch, keys], of its own dtype");
    return target_.locate(tensor, name).handle;
  }

  void* bias(const Tensor& tensor, AttentionShared& shared) const {
    const Dtype type = tensor.dtype;
    target_.require(type == type_ || type == Dtype::kFloat32 || type == Dtype::kBool, "the bias",
                    "must be boolean, float32 or of the dtype of q");
    target_.require(tensor.dim() == 4, "the bias", "must have four axes");
    const Sizes scores = {query_[0], query_[1], query_[2], key_[2]};
    target_.require(
        std::ranges::equal(tensor.sizes, scores, [](int64_t own, int64_t all) { return own == 1 || own == all; }),
        "the bias", "must broadcast to the scores");
    shared.bias = strides_of(tensor);
    shared.bias_column = tensor.step(3);
    shared.bias_type = type == Dtype::kBool ? kBooleanBias : target_.operand(tensor, "the bias").type;
    return target_.locate(tensor, "the bias").handle;
  }

 private:
  static HeadStrides strides_of(const Tensor& tensor) { return {tensor.step(0), tensor.step(1), tensor.step(2)}; }

  const Target& target_;
  Dtype type_;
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
  return target.gpu() == nullptr ? 0 : attention_splits(shared);
}

// How many splits of the keys need scratch; zero unless the call decodes on a GPU.
int64_t count_splits(const Target& target, const Tensor& query, const Tensor& key, const Tensor& value,
                     optional<int64_t> diagonal, optional<int64_t> window) {
  const Checker checker(target, query, key, value);
  return splits_on(target, geometry(checker, diagonal, window));
}

// The forward pass writes `output` and `statistics`; its `others` are none, or the splits' outputs and statistics.
// With `grad_output` it is the backward pass, which reads those two; its `others` are the terms and the three
// gradients. On a GPU those of k and v may hold several batches, each the sum over a split of the query heads.
// `metal_slice` asks for Metal's tiles on any GPU, in slices of that many operations.
int64_t attention_slice(const Target& target, const Tensor& query, const Tensor& key, const Tensor& value,
                        const optional<Tensor>& bias, const optional<Tensor>& sinks, const optional<Tensor>& key_mask,
                        const optional<Tensor>& segments, double scale, optional<double> softcap,
                        optional<int64_t> diagonal, optional<int64_t> window, const optional<Tensor>& grad_output,
                        const Tensor& output, const Tensor& statistics, const std::vector<Tensor>& others,
                        optional<int64_t> metal_slice, int64_t progress) {
  const Checker checker(target, query, key, value);
  AttentionCall call{{.shared = geometry(checker, diagonal, window), .type = target.operand(query, "q").type}};
  AttentionShared& shared = call.shared;
  call.tuning = metal_slice || target.gpu() == nullptr ? Dialect::kMetal : target.gpu()->dialect();
  call.slice_operations = static_cast<u64>(metal_slice.value_or(0));
  call.query = checker.heads(query, checker.query(), shared.query, "q");
  call.key = checker.heads(key, checker.key(), shared.key, "k");
  call.value = checker.heads(value, checker.value(), shared.value, "v");
  call.output = checker.heads(output, checker.output(), shared.output, "the output");
  call.statistics = checker.floats(statistics, 2, "the statistics");
  call.bias = bias ? checker.bias(*bias, shared) : call.query;
  call.sinks = sinks ? target.array(*sinks, Dtype::kFloat32, static_cast<u64>(query.size(1)), "the sinks") : call.query;
  call.key_mask = key_mask ? checker.per_key(*key_mask, Dtype::kBool, "the key mask") : call.query;
  call.segments = segments ? checker.per_key(*segments, Dtype::kInt32, "the segments") : call.query;
  target.require(!segments || shared.queries <= shared.keys, "segments", "need as many keys as queries");
  shared.has_sinks = sinks ? 1 : 0;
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
    shared.splits =
        static_cast<int>(target.gpu() != nullptr && others[2].dim() == 4 ? others[2].size(0) / shared.batch : 1);
    target.require(shared.splits > 0 && shared.group_heads % shared.splits == 0, "the splits of the gradient of k",
                   "must divide a key head's query heads");
    const auto split = [&](Sizes sizes) {
      sizes[0] *= shared.splits;
      return sizes;
    };
    const AttentionGradients gradients{
        .grad_output = checker.heads(*grad_output, checker.output(), shared.grad_output, "the output's gradient"),
        .terms = checker.floats(others[0], kTermsPerQuery, "the terms"),
        .grad_query = checker.heads(others[1], checker.query(), shared.grad_query, "the gradient of q"),
        .grad_key = checker.heads(others[2], split(checker.key()), shared.grad_key, "the gradient of k"),
        .grad_value = checker.heads(others[3], split(checker.value()), shared.grad_value, "the gradient of v"),
    };
    if (target.gpu() == nullptr) {
      cpu::attention_backward(call, gradients, target.threads());
      return 0;
    }
    return static_cast<int64_t>(attention_backward(*target.gpu(), call, gradients, static_cast<u64>(progress)));
  }
  if (target.gpu() == nullptr) {
    cpu::attention_forward(call, target.threads());
    return 0;
  }
  AttentionSplits scratch;
  if (splits > 0) {
    scratch.outputs = checker.floats(others[0], splits * shared.value_width, "the outputs of the splits");
    scratch.statistics = checker.floats(others[1], splits * 2, "the statistics of the splits");
  }
  return static_cast<int64_t>(attention_forward(*target.gpu(), call, scratch, static_cast<u64>(progress)));
}

}  // namespace

void register_attention(Registry& registry) {
  registry.add_op<count_splits>(
      "_attention_splits(Tensor query, Tensor key, Tensor value, int? diagonal, int? window, bool emulate) -> int");
  registry.add_op<attention_slice>(
      "_attention_slice(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? key_mask, "
      "Tensor? segments, float scale, float? softcap, int? diagonal, int? window, Tensor? grad_output, Tensor(a!) "
      "output, "
      "Tensor(b!) statistics, Tensor(c!)[] others, int? metal_slice, bool emulate, int progress) -> int");
  for (const Dialect dialect : {Dialect::kMetal, Dialect::kCuda}) {
    for (const Kernel& kernel : attention_kernels(dialect)) registry.add_kernel(kernel, dialect);
  }
}

}  // namespace tinsmith::ops
