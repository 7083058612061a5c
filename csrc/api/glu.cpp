#include "core/glu.h"
#include "api/spans.h"
#include "cpu/run.h"
#include "tinsmith/ops.h"

namespace tinsmith {
namespace {

GluCall describe(const Input& gate, const Input& up, const Output& output, Activation activation) {
  GluCall call{.gate = operand_of(gate), .up = operand_of(up), .output = operand_of(output), .rows = 1};
  require(alike(call.up, call.gate) && alike(call.output, call.gate), "glu", "all spans need one type and size");
  call.shared.width = call.gate.count;
  set_activation(call.shared, activation == Activation::kGeluTanh);
  return call;
}

}  // namespace

void glu(Input gate, Input up, Output y, Activation activation, const ParallelFor& parallel_for) {
  cpu::run(describe(gate, up, y, activation), parallel_for);
}

void glu_backward(Input y_gradient, Input gate, Input up, Output gate_gradient, Output up_gradient,
                  Activation activation, const ParallelFor& parallel_for) {
  GluCall call = describe(gate, up, gate_gradient, activation);
  call.gradient = operand_of(y_gradient);
  call.up_gradient = operand_of(up_gradient);
  require(alike(call.gradient, call.gate) && alike(call.up_gradient, call.gate), "glu",
          "all spans need one type and size");
  cpu::run(call, parallel_for);
}

}  // namespace tinsmith
