// The gated delta rule: its GPU kernels' variants, the order of its stages and spans, and the checks of a call.
#include "core/gated_delta.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <tuple>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

struct ScanSizes {
  u32 width;
  u32 threads;
  u32 tile;  // tokens; two tiles fit Metal's 32 KiB of group memory

  [[nodiscard]] u32 groups_of_head() const { return width * width / (threads * kLaneElements); }
  static constexpr u32 kLaneElements = 32;
};

constexpr std::array<ScanSizes, 3> kScanSizes = {{{32, 32, 8}, {128, 128, 8}, {kDeltaWidest, 128, 4}}};
constexpr u64 kSliceUpdates = u64{1} << 30;  // of a state's elements in a dispatch: about 10 ms on an M1
constexpr u64 kWalksOfHead = kDeltaChunkWidth / (kDeltaWalkThreads / 32 * kDeltaChunk);

Kernel described(const char* file, const std::string& name, const std::string& arguments, std::vector<Slot> slots) {
  Kernel kernel = typed_kernel(file, name, {}, kRowThreads);
  kernel.op = "gated_delta";
  kernel.body = name + arguments;
  kernel.slots = std::move(slots);
  kernel.shared = TS_STRUCT(GatedDeltaShared);
  kernel.item = TS_STRUCT(RowSlice);
  return kernel;
}

Kernel tokens_kernel(int type) {
  Kernel kernel =
      described("gated_delta_tokens", "gated_delta_tokens", std::string("<").append(std::to_string(type)).append(">"),
                {reads(type),
                 reads(type),
                 reads(type),
                 reads(kFloat32),
                 reads(kFloat32),
                 {"int", false},
                 reads(type),
                 writes(kFloat32),
                 writes(type),
                 writes(type),
                 writes(type),
                 writes(kFloat32)});
  kernel.name.append("_").append(type_name(type));
  kernel.resident_groups = 4;
  return kernel;
}

Kernel decays_kernel() {
  Kernel kernel = described("gated_delta_tokens", "gated_delta_decays", "",
                            {reads(kFloat32), reads(kFloat32), reads(kFloat32), writes(kFloat32)});
  kernel.scratch = "DecayScratch";
  return kernel;
}

Kernel scan_kernel(const ScanSizes& sizes) {
  const std::string shape = "ScanShape<" + std::to_string(sizes.width) + ", " + std::to_string(sizes.threads) + ", " +
                            std::to_string(sizes.tile) + ">";
  Kernel kernel = described("gated_delta_scan", "gated_delta_scan", "<tinsmith::lanes::" + shape + ">",
                            {writes(kFloat32), reads(kFloat32), writes(kFloat32)});
  kernel.name.append("_").append(std::to_string(sizes.width));
  kernel.item = TS_STRUCT(DeltaScanItem);
  kernel.scratch = "ScanScratch<" + shape + ">";
  kernel.threads = sizes.threads;
  kernel.resident_groups = 3;
  return kernel;
}

Kernel prepare_kernel() {
  Kernel kernel = described(
      "gated_delta_prepare", "gated_delta_prepare", "",
      {reads(kBFloat16), reads(kBFloat16), reads(kFloat32), reads(kFloat32), {"int", false}, writes(kFloat32)});
  kernel.scratch = "PrepareScratch";
  kernel.threads = 32;
  kernel.resident_groups = 16;
  return kernel;
}

Kernel walk_kernel(bool by_keys, Dialect dialect) {
  constexpr u32 kValueStageBytes = 13824;
  constexpr u32 kKeyStageBytes = 26624;
  const u32 stages = dialect == Dialect::kMetal ? 1 : 3;
  const std::string stage = by_keys ? "KeyStage, " : "ValueStage, ";
  Kernel kernel =
      described("gated_delta_walk", "gated_delta_walk", "<tinsmith::lanes::" + stage + std::to_string(stages) + ">",
                {reads(kBFloat16), reads(kBFloat16), reads(kBFloat16), reads(kBFloat16), reads(kFloat32),
                 writes(kFloat32), writes(kFloat32), writes(kBFloat16)});
  kernel.name.append(by_keys ? "_keys" : "_values");
  kernel.item = TS_STRUCT(DeltaScanItem);
  kernel.scratch = "WalkScratch<" + stage + std::to_string(stages) + ">";
  kernel.scratch_bytes = stages * (by_keys ? kKeyStageBytes : kValueStageBytes);
  kernel.threads = kDeltaWalkThreads;
  kernel.resident_groups = 2;
  return kernel;
}

Kernel finish_kernel() {
  Kernel kernel = described("gated_delta_finish", "gated_delta_finish", "",
                            {reads(kBFloat16), reads(kBFloat16), reads(kBFloat16), writes(kFloat32), writes(kBFloat16),
                             writes(kBFloat16), writes(kFloat32)});
  kernel.scratch = "FinishScratch";
  kernel.threads = kDeltaWalkThreads;
  kernel.resident_groups = 3;
  return kernel;
}

const ScanSizes* scan_sizes(u32 width) {
  const auto* const found = std::ranges::find(kScanSizes, width, &ScanSizes::width);
  return found == kScanSizes.end() ? nullptr : found;
}

// Both directions are one batch, so that on CUDA each fills the other's waits.
void launch_scans(Device& device, const GatedDeltaCall& call) {
  const GatedDeltaShared& shared = call.shared;
  const ScanSizes& sizes = *scan_sizes(shared.width);
  const u64 heads = u64{shared.rows} * shared.heads;
  const u64 step = kSliceUpdates / (u64{shared.tokens} * shared.width * shared.width);
  Batch batch(shared);
  for (u64 reverse = 0; reverse < call.directions(); ++reverse) {
    for (u64 first = 0; first < heads; first += step) {
      const DeltaScanItem item{first, reverse};
      const u64 count = std::min(step, heads - first);
      if (call.in_chunks) {
        batch.add({call.query, call.key, call.value, call.grad_output, call.sources[reverse], call.targets[reverse],
                   call.workspace, call.output},
                  item, count * kWalksOfHead);
      } else {
        batch.add({call.workspace, call.sources[reverse], call.targets[reverse]}, item, count * sizes.groups_of_head());
      }
    }
  }
  Kernel kernel = call.in_chunks ? walk_kernel(shared.stage == kScanKeys, device.dialect()) : scan_kernel(sizes);
  kernel.op = call.work().op;
  device.launch(kernel, batch);
}

void launch_decays(Device& device, const GatedDeltaCall& call) {
  const Work work = call.work();
  Batch batch(call.shared);
  slice_rows(work.items, std::max<u64>(work.item_size, kDeltaSpan), false, [&](const RowSlice& heads) {
    batch.add({call.workspace, call.targets[0], call.sources[1], call.grad_g}, heads, heads.count);
  });
  Kernel kernel = decays_kernel();
  kernel.op = work.op;
  device.launch(kernel, batch);
}

// A group does a chunk of one of each row's `heads`.
void launch_chunks(Device& device, Kernel kernel, const GatedDeltaCall& call, u64 heads,
                   std::initializer_list<void*> buffers) {
  const GatedDeltaShared& shared = call.shared;
  const u64 chunks = divide_up(shared.tokens, kDeltaChunk);
  Batch batch(shared);
  slice_rows(shared.rows * heads, chunks * kDeltaChunk * shared.record * (shared.heads / heads), false,
             [&](const RowSlice& slice) { batch.add(buffers, slice, slice.count * chunks); });
  kernel.op = call.work().op;
  device.launch(kernel, batch);
}

void launch_stage(Device& device, const GatedDeltaCall& call) {
  if (call.shared.stage == kSumDecays) return launch_decays(device, call);
  if (call.shared.stage == kScanValues || call.shared.stage == kScanKeys) return launch_scans(device, call);
  if (call.in_chunks && call.shared.stage == kGatherTokens) {
    return launch_chunks(device, prepare_kernel(), call, call.shared.heads,
                         {call.query, call.key, call.g, call.beta, call.segments, call.workspace});
  }
  if (call.in_chunks && call.shared.backward == 0) return;  // the scan has written the output
  if (call.in_chunks) {
    return launch_chunks(
        device, finish_kernel(), call, call.shared.key_heads,
        {call.query, call.key, call.grad_output, call.workspace, call.grad_query, call.grad_key, call.grad_beta});
  }
  launch_stretches(device, tokens_kernel(call.type), call.shared, call.work(),
                   {call.query, call.key, call.value, call.g, call.beta, call.segments, call.grad_output,
                    call.workspace, call.output, call.grad_query, call.grad_key, call.grad_beta});
}

// Tensors of fp32 states, each [rows, heads, key width, value width].
class States {
 public:
  States(const Target& target, const GatedDeltaCall& call, const std::optional<Tensor>& tensor, u64 count,
         const char* name)
      : size_(u64{call.shared.rows} * call.shared.heads * call.shared.key_width * call.shared.value_width),
        present_(tensor && count != 0),
        handle_(present_ ? target.elements(*tensor, Dtype::kFloat32, count * size_, name) : call.workspace) {}

  [[nodiscard]] std::tuple<void*, StatePlace> operator[](u64 index) const {
    return {handle_, {index * size_, present_ ? 1U : 0U}};
  }

 private:
  u64 size_;
  bool present_;
  void* handle_;
};

TokenStrides strides_of(const Tensor& heads) { return {heads.step(0), heads.step(1), heads.step(2)}; }

// Whether the kernels that take chunks can move these heads.
bool suit_chunks(const Target& target, std::initializer_list<const Tensor*> tensors) {
  return std::ranges::all_of(tensors, [&](const Tensor* heads) {
    const Operand operand = target.operand(*heads, "the heads");
    return operand.type == kBFloat16 && heads->dim() == 4 && heads->row_width() == kDeltaChunkWidth &&
           aligned(operand, {heads->step(0), heads->step(1), heads->step(2)});
  });
}

// Checks what both passes take. `output` is like v.
GatedDeltaCall describe(const Target& target, const std::vector<Tensor>& inputs, const std::optional<Tensor>& segments,
                        const Tensor& workspace, const Tensor& output, u32 vectors, double scale,
                        std::optional<double> eps, bool in_chunks) {
  target.require(inputs.size() == 5, "the inputs", "must be q, k, v, g and beta");
  const Tensor& query = inputs[0];
  const Tensor& key = inputs[1];
  const Tensor& value = inputs[2];
  target.require(query.dim() == 4 && value.dim() == 4 && std::ranges::equal(query.sizes, key.sizes) &&
                     std::ranges::equal(query.sizes.first(2), value.sizes.first(2)) && query.dtype == value.dtype,
                 "q, k and v", "must be [rows, length, heads, width], of one dtype");
  target.require(query.numel > 0 && value.numel > 0 && value.size(2) % query.size(2) == 0, "each key head",
                 "must serve the same number of value heads, and nothing may be empty");
  GatedDeltaCall call{.type = target.operand(value, "v").type,
                      .query = target.rows_like(query, query, "q").handle,
                      .key = target.rows_like(key, query, "k").handle,
                      .value = target.rows_like(value, value, "v").handle,
                      .g = target.elements(inputs[3], Dtype::kFloat32, value.row_count(), "g"),
                      .beta = target.elements(inputs[4], Dtype::kFloat32, value.row_count(), "beta")};
  GatedDeltaShared& shared = call.shared;
  shared.query = strides_of(query);
  shared.key = strides_of(key);
  shared.value = strides_of(value);
  shared.rows = target.axis_size(value, 0);
  shared.length = target.axis_size(value, 1);
  shared.heads = target.axis_size(value, 2);
  shared.key_heads = target.axis_size(key, 2);
  shared.key_width = target.axis_size(key, 3);
  shared.value_width = target.axis_size(value, 3);
  shared.span = target.axis_size(workspace, 2);
  shared.record = target.axis_size(workspace, 3);
  shared.width = (shared.record - kDeltaTerms) / vectors;
  shared.has_segments = segments ? 1 : 0;
  shared.normalizes = eps ? 1 : 0;
  shared.eps = static_cast<float>(eps.value_or(0));
  shared.scale = static_cast<float>(scale);
  target.require(shared.span >= 1 && shared.span <= kDeltaSpan && scan_sizes(shared.width) != nullptr &&
                     shared.record == kDeltaTerms + vectors * shared.width &&
                     std::max(shared.key_width, shared.value_width) <= shared.width,
                 "the workspace", "must be [rows, heads, span, record], and hold the heads");

  call.workspace = target.array(workspace, Dtype::kFloat32,
                                u64{shared.rows} * shared.heads * shared.span * shared.record, "the workspace");
  call.segments = segments ? target.elements(*segments, Dtype::kInt32, u64{shared.rows} * shared.length, "the segments")
                           : call.workspace;
  call.output = target.contiguous_like(output, value, "the output").handle;
  call.grad_output = call.grad_query = call.grad_key = call.grad_g = call.grad_beta = call.workspace;
  call.in_chunks =
      in_chunks && shared.width == kDeltaChunkWidth && suit_chunks(target, {&query, &key, &value, &output});
  return call;
}

void run_span(const Target& target, GatedDeltaCall& call, u64 span, std::initializer_list<DeltaStage> stages) {
  call.shared.first_token = static_cast<u32>(span) * call.shared.span;
  call.shared.tokens = std::min(call.shared.span, call.shared.length - call.shared.first_token);
  for (const DeltaStage stage : stages) {
    call.shared.stage = stage;
    target.run(call, launch_stage);
  }
}

// `boundaries` gets the state between each two spans. `in_chunks` asks a GPU to use its matrix units, if the heads
// suit.
void gated_delta(const Target& target, const Tensor& workspace, const std::vector<Tensor>& inputs,
                 const std::optional<Tensor>& segments, const std::optional<Tensor>& initial, const Tensor& boundaries,
                 const Tensor& output, const Tensor& final_state, double scale, std::optional<double> eps,
                 bool in_chunks) {
  GatedDeltaCall call = describe(target, inputs, segments, workspace, output, kGradOutput, scale, eps, in_chunks);
  const u64 last = (call.shared.length - 1) / call.shared.span;
  const States first(target, call, initial, 1, "the initial state");
  const States between(target, call, boundaries, last, "the boundaries");
  const States after(target, call, final_state, 1, "the final state");
  for (u64 span = 0; span <= last; ++span) {
    std::tie(call.sources[0], call.shared.sources[0]) = span == 0 ? first[0] : between[span - 1];
    std::tie(call.targets[0], call.shared.targets[0]) = span == last ? after[0] : between[span];
    run_span(target, call, span, {kGatherTokens, kScanValues, kScatterTokens});
  }
}

// `grads` are those of the inputs. `states` has room for three; the first ends as the initial state's gradient.
void gated_delta_backward(const Target& target, const Tensor& workspace, const std::vector<Tensor>& inputs,
                          const std::optional<Tensor>& segments, const std::optional<Tensor>& initial,
                          const Tensor& boundaries, const Tensor& grad_output, const std::optional<Tensor>& grad_final,
                          const std::vector<Tensor>& grads, const Tensor& states, double scale,
                          std::optional<double> eps, bool in_chunks) {
  target.require(grads.size() == 5, "the gradients", "must be those of q, k, v, g and beta");
  GatedDeltaCall call = describe(target, inputs, segments, workspace, grads[2], kDeltaVectors, scale, eps, in_chunks);
  call.shared.backward = 1;
  call.grad_output = target.contiguous_like(grad_output, inputs[2], "the gradient").handle;
  call.grad_query = target.contiguous_like(grads[0], inputs[0], "the gradient of q").handle;
  call.grad_key = target.contiguous_like(grads[1], inputs[1], "the gradient of k").handle;
  call.grad_g = target.contiguous_like(grads[3], inputs[3], "the gradient of g").handle;
  call.grad_beta = target.contiguous_like(grads[4], inputs[4], "the gradient of beta").handle;
  call.in_chunks = call.in_chunks && suit_chunks(target, {&grad_output, grads.data(), &grads[1]});
  const u64 last = (call.shared.length - 1) / call.shared.span;
  const States first(target, call, initial, 1, "the initial state");
  const States between(target, call, boundaries, last, "the boundaries");
  const States after(target, call, grad_final, 1, "the final state's gradient");
  const States spare(target, call, states, 3, "the states");
  std::tie(call.targets[0], call.shared.targets[0]) = spare[2];
  for (u64 span = last + 1; span-- > 0;) {
    std::tie(call.sources[0], call.shared.sources[0]) = span == 0 ? first[0] : between[span - 1];
    std::tie(call.sources[1], call.shared.sources[1]) = span == last ? after[0] : spare[(span + 1) % 2];
    std::tie(call.targets[1], call.shared.targets[1]) = spare[span % 2];
    run_span(target, call, span, {kGatherTokens, kScanValues, kScanKeys, kScatterTokens, kSumDecays});
  }
}

}  // namespace

void register_gated_delta(Registry& registry) {
  registry.add_op<gated_delta>(
      "gated_delta_kernel(Tensor(a!) workspace, Tensor[] inputs, Tensor? segments, Tensor? initial, "
      "Tensor(b!) boundaries, Tensor(c!) output, Tensor(d!) final_state, float scale, float? eps, bool in_chunks, "
      "bool emulate) -> ()");
  registry.add_op<gated_delta_backward>(
      "gated_delta_backward_kernel(Tensor(a!) workspace, Tensor[] inputs, Tensor? segments, Tensor? initial, "
      "Tensor boundaries, Tensor grad_output, Tensor? grad_final, Tensor(b!)[] grads, Tensor(c!) states, float scale, "
      "float? eps, bool in_chunks, bool emulate) -> ()");
  for (const int type : kTypes) registry.add_kernel(tokens_kernel(type));
  for (const ScanSizes& sizes : kScanSizes) registry.add_kernel(scan_kernel(sizes));
  registry.add_kernel(decays_kernel());
  registry.add_kernel(prepare_kernel());
  registry.add_kernel(finish_kernel());
  for (const Dialect dialect : {Dialect::kMetal, Dialect::kCuda}) {
    for (const bool by_keys : {false, true}) registry.add_kernel(walk_kernel(by_keys, dialect), dialect);
  }
}

}  // namespace tinsmith::ops
