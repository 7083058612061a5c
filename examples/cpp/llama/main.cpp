// Trains a small Llama on the letters of a text file, quantizes it, and has it write more of that text.
//
// The sample goes to stdout, and the losses to stderr.
#include <tinsmith/optim.h>
#include <tinsmith/quantize.h>
#include <tinsmith/sampling.h>

#include <algorithm>
#include <exception>
#include <iomanip>
#include <iostream>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "model.h"
#include "options.h"
#include "text.h"

namespace llama {
namespace {

using TokenSpan = std::span<const std::int64_t>;

// Up over the first tenth of the steps, and then down to nothing.
double rate_at(std::size_t step, const Options& options) {
  const double done = (static_cast<double>(step) - 0.5) / static_cast<double>(options.steps);
  return options.lr * std::min(done / 0.1, (1 - done) / 0.9);
}

void train(Model& model, TokenSpan tokens, const Options& options, std::mt19937& random) {
  const std::vector<Weight*> weights = model.weights();
  std::vector<tinsmith::AdamState> states;
  std::vector<tinsmith::Parameter> parameters;
  states.reserve(weights.size());  // so that the pointers to them stay valid
  for (Weight* weight : weights) {
    states.emplace_back(weight->values.size(), /*bits=*/8);
    parameters.push_back({weight->values, weight->gradient, &states.back()});
  }
  for (std::size_t step = 1; step <= options.steps; ++step) {
    const double loss = model.loss_and_gradients(sample_batch(tokens, options.rows, options.length, random));
    tinsmith::adam_step(parameters, {.lr = rate_at(step, options), .beta2 = 0.95, .max_grad_norm = 1.0});
    if (step == 1 || step % 100 == 0 || step == options.steps)
      std::cerr << "step " << step << ": loss " << loss << '\n';
  }
}

void quantize(Model& model) {
  for (Weight* weight : model.weights()) {
    if (weight->rows == 1) continue;  // a norm's gains
    weight->quantized = tinsmith::quantize(weight->values, {tinsmith::Scheme::kInt8, weight->rows, weight->columns});
  }
}

// Goes on from the text's first letters.
void write_sample(Model& model, const Text& text, const Options& options) {
  Tokens tokens(text.tokens.begin(), text.tokens.begin() + static_cast<std::ptrdiff_t>(options.length));
  for (std::size_t letter = 0; letter < options.letters; ++letter) {
    const Floats logits = model.logits(TokenSpan(tokens).last(options.length));
    tokens.push_back(tinsmith::sample(logits, letter, {.temperature = options.temperature, .top_p = 0.95}));
    if (tokens.back() == tinsmith::kNoToken) throw std::invalid_argument("training has diverged; lower --lr");
    std::cout << text.alphabet[tokens.back()];
  }
  std::cout << '\n';
}

void run(const Options& options) {
  const Text text(options.path);
  const std::size_t held_out = text.tokens.size() / 10;
  if (held_out <= options.length) throw std::invalid_argument("the text must be over ten times as long as --length");

  std::mt19937 random(0);
  Model model({text.alphabet.size(), options.width, options.width / kHeadWidth, options.layers}, random);
  const Batch unseen = sample_batch(TokenSpan(text.tokens).last(held_out), 4 * options.rows, options.length, random);
  std::cerr << std::fixed << std::setprecision(3) << "held-out loss before: " << model.loss(unseen) << '\n';
  train(model, TokenSpan(text.tokens).first(text.tokens.size() - held_out), options, random);
  std::cerr << "held-out loss after: " << model.loss(unseen) << '\n';
  quantize(model);
  std::cerr << "held-out loss with int8 weights: " << model.loss(unseen) << '\n';
  write_sample(model, text, options);
}

}  // namespace
}  // namespace llama

int main(int count, char** arguments) {
  try {
    llama::run(llama::Options(std::span(arguments, count).subspan(1)));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
