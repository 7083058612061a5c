"""A run's options, each declared once: its type, default, help, limits, and whether a resumed run may change it.

This module is light, so that a mistake is found before torch is even imported.
"""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tinsmith import objectives
from tinsmith.data.options import DataOptions
from tinsmith.data.rows.lengths import DEFAULT_SEQ_LEN
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.generation.options import SEED_LIMIT
from tinsmith.processes import HAS_COLLECTIVES
from tinsmith.sizes import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMA = "small-llama"  # the model of a run from scratch, where none is given
DEFAULT_MAX_GRAD_NORM = 1.0
MOST_SAMPLE_STEPS = 500
NO_FP16 = (
    "fp16 weights cannot be trained: in so narrow a range small gradients vanish and activations overflow; "
    "give bf16, which takes the same memory"
)
_ADAMW_RATES = {"full": 2e-5, "lora": 2e-4, "lokr": 1e-3}
_FROM_SCRATCH_RATE = 5e-4
# Lion moves every weight by the whole rate, and SGD by the rate times a gradient that is far below 1.
_RATE_FACTORS = {"adamw": 1.0, "adafactor": 1.0, "lion": 0.2, "sgd": 100.0}
_USUAL_RATE = float("nan")  # told by identity from a NaN that the user gave


class Limit(NamedTuple):
    holds: Callable[[Any], object]
    wording: str  # ends the sentence "it must be ..."


class Option(NamedTuple):
    group: str  # its heading in the command's help
    help: str | Phrase
    metavar: str | None = None
    limit: Limit | None = None
    choices: tuple[str | int, ...] = ()
    methods: tuple[str, ...] = ()  # the only ones that it has a meaning with, if not all
    # "fixed": the saved tensors would mean something else, or rows would be repeated or skipped.
    # "tunable": that is another run, but a sound one, so it takes `allow_changes`.
    resume: Literal["free", "tunable", "fixed"] = "free"


def _declare(group: str, default: object, *args: Any, **kwargs: Any) -> Any:
    return field(default=default, metadata={"option": Option(group, *args, **kwargs)})


_ADAPTERS = ("lora", "lokr")
_run = partial(_declare, "the run")
_trained = partial(_declare, "what is trained", resume="fixed")
_adapter = partial(_trained, methods=_ADAPTERS)
_optimizer = partial(_declare, "the optimizer", resume="tunable")
_steps = partial(_declare, "steps and batches")
_rates = partial(_steps, resume="tunable")
_memory = partial(_declare, "devices and memory")
_reports = partial(_declare, "checkpoints and reports")
_diffusion = partial(_declare, "diffusion models")
_image = partial(_diffusion, resume="fixed")
_SWITCH = ("auto", "on", "off")
_FLOATS = ("auto", "bf16", "fp16", "fp32")
_FROM_0 = Limit(lambda value: value >= 0, "at least 0")
_FROM_1 = Limit(lambda value: value >= 1, "at least 1")
_POSITIVE = Limit(lambda value: 0 < value < math.inf, "a finite number above 0")
_NON_NEGATIVE = Limit(lambda value: 0 <= value < math.inf, "a finite number above 0, or 0 for none")
_MODEL = Limit(str.strip, "a folder or the name of a model on the Hugging Face Hub")
_LAYERS = Limit(lambda names: names and all(names), "names of layers, such as q_proj,v_proj")
_SHARE = Limit(lambda value: 0 <= value < 1, "at least 0 and below 1")
_RATE = Limit(lambda value: 0 < value <= 1, "above 0 and at most 1, such as 2e-5")
_SEED = Limit(lambda value: 0 <= value < SEED_LIMIT, f"from 0 to {SEED_LIMIT - 1}")
_KEPT = Limit(_FROM_0.holds, "at least 1, or 0 to write none")
_SAMPLE_STEPS = Limit(lambda value: 1 <= value <= MOST_SAMPLE_STEPS, f"from 1 to {MOST_SAMPLE_STEPS}")


@dataclass(frozen=True)
class Settings:
    """The options of `tinsmith finetune`, under the same names. None leaves the choice to Tinsmith."""

    model: str = _run(
        MISSING, f"a language or diffusion model: a Hub name or a folder (default: {DEFAULT_MODEL})", "ID|DIR", _MODEL
    )
    data: Path = _run(MISSING, "a file, a folder of text or images, or a Hub data set (default: a sample)", "PATH")
    data_options: DataOptions = field(default_factory=DataOptions)
    eval_data: Path | None = _run(
        None, "records to score and not to train on (default: a folder's validation file, or a share)", "PATH"
    )
    held_out: int | None = _run(None, "records to hold out; 0 for none (default: a tenth, from 30 records on)", "N")
    out: Path | None = _run(None, "a new or empty folder for the run (default: runs/DATA-N)", "DIR")
    from_scratch: bool = _run(
        False, "start from random weights: of the model's config, or else of a small Llama", resume="fixed"
    )
    resume: bool = _run(False, Phrase("continue the run in {out} from its last whole checkpoint"))
    allow_changes: bool = _run(
        False, Phrase("let {resume} take another rate, schedule, decay, clipping, {state_bits}, data or model")
    )

    objective: str = _trained(
        "auto",
        "a language model's loss; auto is dpo for pairs, kto for labelled answers, and else sft",
        choices=("auto", *objectives.NAMES),
    )
    beta: float | None = _trained(
        None, "how closely dpo and kto keep to the start, or orpo's weight of the odds (default: 0.1)", "X", _POSITIVE
    )
    method: str = _trained("full", "every weight, or an adapter", choices=("full", *_ADAPTERS))
    quantize: str | None = _trained(
        None,
        "an adapter's frozen base, or to int8 the weights that train (default: as the adapter or the base has it)",
        choices=("none", "int8", "nf4"),
    )
    rank: int | None = _adapter(None, "the adapter's rank (default: 16)", "N", _FROM_1)
    alpha: float | None = _adapter(
        None, "the adapter's output is scaled by alpha / rank (default: twice the rank)", "X", _POSITIVE
    )
    factor: int | None = _trained(
        None, "of LoKr's small Kronecker factor (default: 8)", "N", _FROM_1, methods=("lokr",)
    )
    target_layers: tuple[str, ...] | None = _adapter(
        None, "the layers to adapt, with commas between (default: every linear one but the head)", "NAMES", _LAYERS
    )
    lora_dropout: float | None = _trained(None, "on LoRA's input", "X", _SHARE, methods=("lora",))
    dora: bool = _trained(False, "also learn a magnitude for each row, as DoRA does", methods=("lora",))

    optimizer: str = _optimizer("adamw", "the update rule", choices=tuple(_RATE_FACTORS), resume="fixed")
    state_bits: int = _optimizer(8, "bits for each value of optimizer state", choices=(4, 8, 16, 32))
    momentum: float | None = _optimizer(None, "of SGD (default: 0.9) or Adafactor (default: none)", "X", _SHARE)
    lr: float = _optimizer(
        _USUAL_RATE,
        "the peak learning rate (default: 2e-5 for a full run with AdamW; else by objective, method and rule)",
        "X",
        _RATE,
    )
    weight_decay: float = _optimizer(0.0, "of matrices; norms and biases never decay", "X", _NON_NEGATIVE)
    max_grad_norm: float | None = _optimizer(
        None, "clip gradients to this norm; 0 for no clipping (default: 1, and 0 for Adafactor)", "X", _NON_NEGATIVE
    )

    steps: int | None = _steps(None, Phrase("optimizer steps to take, in place of {epochs}"), "N", _FROM_1)
    epochs: int | None = _steps(None, "passes over the data (default: 1)", "N", _FROM_1)
    schedule: str = _rates("cosine", "how the rate falls after the warm-up", choices=("cosine", "linear", "constant"))
    warmup_steps: int | None = _rates(
        None, "over which the rate rises (default: a twentieth of the run)", "N", _NON_NEGATIVE
    )
    min_lr: float | None = _rates(None, "the last step's rate (default: a tenth of the peak)", "X")
    batch_size: int = _steps(4, "rows in each batch, which takes several passes if they are long", "N", _FROM_1)
    grad_accum: int = _steps(1, "batches in each step", "N", _FROM_1)
    seq_len: int | None = _steps(
        None,
        f"most tokens in a row (default: what each example needs, and {DEFAULT_SEQ_LEN} of text)",
        "N",
        _FROM_1,
        resume="fixed",
    )
    seed: int = _steps(0, "for the order of rows, new weights, dropout and rounding", "N", _SEED, resume="fixed")

    device: str | None = _memory(None, "mps, cuda, cuda:N or cpu (default: the first of these that there is)", "D")
    dtype: str = _memory(
        "auto", "of the weights; auto is bf16 where that is fast", choices=("auto", "bf16", "fp32"), resume="fixed"
    )
    activation_checkpointing: str = _memory(
        "auto", "recompute layers to save memory; auto recomputes as many as it must", choices=_SWITCH
    )
    step_in_backward: str = _memory(
        "auto", "free each gradient as soon as it is used; auto does if that changes no result", choices=_SWITCH
    )
    replay: str = _memory(
        "auto", "replay a language model's layers from C++, where rows are short", choices=("auto", "off")
    )
    stream_weights: str = _memory(
        "auto", "read an adapter's frozen layers from disk as needed; auto does if they do not fit", choices=_SWITCH
    )
    offload_dir: Path | None = _memory(None, "keep the optimizer's state in files here", "DIR")
    memory_limit: str | None = _memory(None, "the memory to plan for, such as 24GB (default: the device's)", "SIZE")
    parallel: str = _memory("ddp", "under torchrun: a whole model in each process, or a shard", choices=("ddp", "fsdp"))

    save_every: int = _reports(0, "steps between checkpoints; 0 goes by time alone", "N", _NON_NEGATIVE)
    save_minutes: float = _reports(30.0, "between checkpoints; 0 goes by steps alone", "X", _NON_NEGATIVE)
    keep_checkpoints: int = _reports(2, "how many of the newest are kept; 0 writes none", "N", _KEPT)
    eval_every: int | None = _reports(
        None, "steps between held-out losses; 0 for none (default: a tenth of the run, at most 200)", "N", _NON_NEGATIVE
    )
    patience: int = _reports(0, "stop after so many held-out losses without a new best; 0 never", "N", _FROM_0)
    tensorboard: bool = _reports(False, "also log for TensorBoard, in the run's folder")

    resolution: int | None = _image(
        None,
        "images are scaled to about N x N pixels (default: the model's own; 1024 in chats)",
        "N",
        _FROM_1,
    )
    caption: str | None = _image(None, "for images that have none", "TEXT")
    trigger: str | None = _image(None, "a word for the subject, put in front of each caption that lacks it", "WORD")
    caption_dropout: float = _diffusion(0.0, "how often a row is shown with no caption", "X", _SHARE, resume="tunable")
    class_data: Path | None = _diffusion(None, "a folder of other images of the subject's kind", "PATH")
    plain_images: bool = _diffusion(False, "take every image once, whatever its name and size, and cut long captions")
    held_out_images: int | None = _image(
        None, "scored and not trained on (default: a twentieth, from 5 images on)", "N", _FROM_0
    )
    prediction: str | None = _image(
        None, "what a UNet predicts (default: as its scheduler or its single file says)", choices=("noise", "v")
    )
    train_text_encoder: bool = _image(False, "also train the CLIP text encoders")
    text_encoder_lr: float | None = _diffusion(
        None, Phrase("train them at this peak rate (default: as {lr})"), "X", _RATE, resume="tunable"
    )
    vae_dtype: str = _image("auto", Phrase("of the VAE; auto is as {dtype}"), choices=_FLOATS)
    text_encoder_dtype: str = _image("auto", "likewise, of the text encoders", choices=_FLOATS)
    cache_dir: Path | None = _diffusion(None, "for what frozen encoders make (default: in the user's cache)", "DIR")
    sample_prompt: tuple[str, ...] | None = _diffusion(
        None, "of the sample grids; repeat it for several (default: the first captions)", "TEXT"
    )
    sample_count: int = _diffusion(4, "images in each grid; 0 for no grids", "N", _FROM_0)
    sample_every: int = _diffusion(250, "steps between grids; 0 for only the first and the last", "N", _FROM_0)
    sample_steps: int = _diffusion(20, "denoising steps for each of a grid's images", "N", _SAMPLE_STEPS)

    def __post_init__(self) -> None:
        for name in ("dtype", "text_encoder_dtype") if self.train_text_encoder else ("dtype",):
            if getattr(self, name) == "fp16":
                raise UsageError(Phrase("{}: {}", Setting(name), NO_FP16))
        for name, choices in CHOICES.items():
            self._require(name, Limit(choices.__contains__, f"one of {', '.join(map(str, choices))}"))
        if self.beta is None and self.objective in objectives.PREFERENCE_RATES:
            object.__setattr__(self, "beta", objectives.DEFAULT_BETA)
        if self.lr is _USUAL_RATE:
            rates = objectives.PREFERENCE_RATES.get(self.objective, _ADAMW_RATES)
            rate = _FROM_SCRATCH_RATE if self.from_scratch else rates[self.method]
            object.__setattr__(self, "lr", float(f"{rate * _RATE_FACTORS[self.optimizer]:g}"))
        for name, option in OPTIONS.items():
            self._require(name, option.limit)
            if option.methods and self.method not in option.methods and self.is_given(name):
                cause = Phrase("{} has no meaning with {method} {}", Setting(name), self.method)
                raise UsageError(cause, Phrase("give {method} {}, or leave it out", " or ".join(option.methods)))
        self._require("min_lr", Limit(lambda lr: 0 <= lr <= self.lr, f"from 0 to the {Setting('lr')} of {self.lr:g}"))
        self.memory_bytes()  # which refuses what is no size
        self._check_combinations()

    def is_given(self, name: str) -> bool:
        """Whether the option differs from its default."""
        return bool(getattr(self, name) != getattr(Settings, name))

    def memory_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit, Setting("memory_limit"))

    @property
    def clipping_norm(self) -> float | None:
        """The norm that gradients are clipped to, if they are."""
        if self.max_grad_norm is None and self.optimizer != "adafactor":  # which bounds its own steps
            return DEFAULT_MAX_GRAD_NORM
        return self.max_grad_norm or None

    @property
    def trains_int8(self) -> bool:
        return self.method == "full" and self.quantize == "int8"

    @property
    def obstacle_to_streaming(self) -> Phrase | None:
        if self.method == "full":
            return Phrase("{method:full} trains them all")
        if self.from_scratch:
            return Phrase("with {from_scratch} no file has them")
        return Phrase("{parallel:fsdp} shards them instead") if self.parallel == "fsdp" else None

    def check_distributed(self, device_type: str) -> None:
        """Refuse what cannot be done by several processes."""
        if self.step_in_backward == "on":
            cause = Phrase("{step_in_backward:on} would step before the processes have shared gradients")
            raise UsageError(cause, "leave it out")
        if self.parallel == "fsdp" and device_type not in HAS_COLLECTIVES:
            raise UsageError(f"torch's FSDP2 cannot run on {device_type}", Phrase("give {parallel:ddp}"))
        if self.parallel == "fsdp" and self.quantize not in (None, "none"):
            raise UsageError("FSDP2 cannot shard quantized weights", Phrase("give {parallel:ddp}, or no {quantize}"))

    def _check_combinations(self) -> None:
        check_held_out(self.held_out, self.eval_data)
        if self.beta is not None and self.objective not in ("auto", *objectives.PREFERENCE_RATES):
            raise UsageError(
                Phrase("{beta} is for preference data, and the objective is {}", self.objective), "leave it out"
            )
        if self.steps is not None and self.epochs is not None:
            raise UsageError(Phrase("{steps} and {epochs} both set the length of the run"), "give only one")
        if self.quantize == "nf4" and self.method == "full":
            cause = Phrase("{quantize:nf4} freezes the weights that {method:full} would train")
            raise UsageError(cause, Phrase("give {method} lora or lokr, or {quantize:int8}"))
        if self.momentum is not None and self.optimizer not in ("sgd", "adafactor"):
            raise UsageError(Phrase("{momentum} has no meaning with {optimizer} {}", self.optimizer), "leave it out")
        if self.stream_weights == "on" and (obstacle := self.obstacle_to_streaming):
            cause = Phrase("{stream_weights:on} reads frozen weights from disk, and {}", obstacle)
            raise UsageError(cause, "leave out one of them")
        if self.min_lr is not None and self.schedule == "constant":
            raise UsageError(Phrase("{min_lr} has no meaning with {schedule:constant}"), "leave out one of them")
        if self.save_every and not self.keep_checkpoints:
            raise UsageError(Phrase("{save_every} has no meaning with {keep_checkpoints:0}"), "leave one out")
        if self.step_in_backward == "on" and self.grad_accum > 1:
            cause = Phrase("{step_in_backward:on} frees each gradient at once, so {grad_accum} has none to add up")
            raise UsageError(cause, Phrase("raise {batch_size} instead, or leave out {step_in_backward}"))

    def _require(self, name: str, limit: Limit | None) -> None:
        if limit and (value := getattr(self, name)) is not None and not limit.holds(value):
            raise UsageError(Phrase("{} must be {}, not {!r}", Setting(name), limit.wording, value))


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings) if each.metadata}
CHOICES = {name: option.choices for name, option in OPTIONS.items() if option.choices}
IMAGE_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.group == "diffusion models")


def check_held_out(count: int | None, eval_data: Path | None) -> None:
    if count is not None and count < 0:
        raise UsageError(Phrase("{held_out} must be at least 0, not {}", count))
    if count == 0 and eval_data:
        raise UsageError(Phrase("{eval_data} gives records to hold out, and {held_out:0} asks for none"), "keep one")
