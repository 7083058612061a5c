"""What a run is asked to do. This module is light, so that a mistake is found before torch is even imported."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith import objectives
from tinsmith.data.options import DataOptions, flag
from tinsmith.errors import UsageError
from tinsmith.generation.options import SEED_LIMIT
from tinsmith.processes import HAS_COLLECTIVES
from tinsmith.sizes import parse_size

CHOICES: dict[str, tuple[str | int, ...]] = {
    "objective": ("auto", *objectives.NAMES),
    "method": ("full", "lora", "lokr"),
    "quantize": ("none", "int8", "nf4"),
    "optimizer": ("adamw", "lion", "sgd"),
    "state_bits": (4, 8, 16, 32),
    "schedule": ("cosine", "linear", "constant"),
    "dtype": ("auto", "bf16", "fp32"),
    "vae_dtype": ("auto", "bf16", "fp16", "fp32"),
    "text_encoder_dtype": ("auto", "bf16", "fp16", "fp32"),
    "activation_checkpointing": ("auto", "on", "off"),
    "step_in_backward": ("auto", "on", "off"),
    "parallel": ("ddp", "fsdp"),
}
DEFAULT_MAX_GRAD_NORM = 1.0
MOST_SAMPLE_STEPS = 500
SMALL_LLAMA = "small-llama"  # the model of --from-scratch where none is given
IMAGE_OPTIONS = (
    *("resolution", "caption", "held_out_images", "train_text_encoder", "vae_dtype", "text_encoder_dtype"),
    *("cache_dir", "sample_prompt", "sample_count", "sample_every", "sample_steps"),
)
NO_FP16 = (
    "fp16 weights cannot be trained: in so narrow a range small gradients vanish and activations overflow; "
    "give bf16, which takes the same memory"
)

_METHODS_OF_OPTION = {
    "rank": ("lora", "lokr"),
    "alpha": ("lora", "lokr"),
    "target_layers": ("lora", "lokr"),
    "factor": ("lokr",),
    "lora_dropout": ("lora",),
    "dora": ("lora",),
}
_ADAMW_RATES = {"full": 2e-5, "lora": 2e-4, "lokr": 1e-3}
_FROM_SCRATCH_RATE = 5e-4
# Lion moves every weight by the whole rate, and SGD by the rate times a gradient that is far below 1.
_RATE_FACTORS = {"adamw": 1.0, "lion": 0.2, "sgd": 100.0}
_USUAL_RATE = float("nan")  # told by identity from a NaN that the user gave


@dataclass(frozen=True)
class Settings:
    """The options of `tinsmith finetune`, under the same names. None leaves the choice to Tinsmith."""

    model: str
    data: Path
    out: Path | None = None
    from_scratch: bool = False
    resume: bool = False
    allow_changes: bool = False
    data_options: DataOptions = field(default_factory=DataOptions)
    eval_data: Path | None = None
    held_out: int | None = None

    objective: str = "auto"
    method: str = "full"
    quantize: str | None = None
    rank: int | None = None
    alpha: float | None = None
    factor: int | None = None
    target_layers: tuple[str, ...] | None = None
    lora_dropout: float | None = None
    dora: bool = False

    optimizer: str = "adamw"
    state_bits: int = 8
    lr: float = _USUAL_RATE
    weight_decay: float = 0.0
    max_grad_norm: float | None = None

    steps: int | None = None
    epochs: int | None = None
    schedule: str = "cosine"
    warmup_steps: int | None = None
    min_lr: float | None = None
    batch_size: int = 4
    grad_accum: int = 1
    seq_len: int | None = None
    seed: int = 0

    device: str | None = None
    dtype: str = "auto"
    activation_checkpointing: str = "auto"
    step_in_backward: str = "auto"
    offload_dir: Path | None = None
    parallel: str = "ddp"
    memory_limit: str | None = None

    eval_every: int | None = None
    patience: int = 0
    save_every: int = 0
    save_minutes: float = 30.0
    keep_checkpoints: int = 2
    tensorboard: bool = False

    resolution: int | None = None
    caption: str | None = None
    held_out_images: int | None = None
    train_text_encoder: bool = False
    vae_dtype: str = "auto"
    text_encoder_dtype: str = "auto"
    cache_dir: Path | None = None
    sample_prompt: str | None = None
    sample_count: int = 4
    sample_every: int = 250
    sample_steps: int = 20

    def __post_init__(self) -> None:
        for name in ("dtype", "text_encoder_dtype") if self.train_text_encoder else ("dtype",):
            if getattr(self, name) == "fp16":
                raise UsageError(f"{flag(name)}: {NO_FP16}")
        for name, choices in CHOICES.items():
            allowed = (*choices, getattr(Settings, name))
            self._require(name, getattr(self, name) in allowed, f"one of {', '.join(map(str, choices))}")
        if self.lr is _USUAL_RATE:
            rate = _FROM_SCRATCH_RATE if self.from_scratch else _ADAMW_RATES[self.method]
            object.__setattr__(self, "lr", float(f"{rate * _RATE_FACTORS[self.optimizer]:g}"))
        self._check_ranges()
        self._check_combinations()

    @property
    def clipping_norm(self) -> float | None:
        """The norm that gradients are clipped to, if they are."""
        return DEFAULT_MAX_GRAD_NORM if self.max_grad_norm is None else self.max_grad_norm or None

    @property
    def is_small_llama(self) -> bool:
        return self.from_scratch and self.model == SMALL_LLAMA

    def check_distributed(self, device_type: str) -> None:
        """Refuse what cannot be done by several processes."""
        if self.step_in_backward == "on":
            raise UsageError(
                "--step-in-backward on would step before the processes have shared gradients; leave it out"
            )
        if self.parallel == "fsdp" and device_type not in HAS_COLLECTIVES:
            raise UsageError(f"torch's FSDP2 cannot run on {device_type}; give --parallel ddp")
        if self.parallel == "fsdp" and self.quantize not in (None, "none"):
            raise UsageError("FSDP2 cannot shard quantized weights; give --parallel ddp, or leave out --quantize")

    def _check_ranges(self) -> None:
        for name in ("steps", "epochs", "batch_size", "grad_accum", "seq_len", "rank", "factor", "resolution"):
            self._require(name, getattr(self, name) is None or getattr(self, name) >= 1, "at least 1")
        for name in ("max_grad_norm", "weight_decay", "warmup_steps", "eval_every", "save_every", "save_minutes"):
            self._require(name, 0 <= (getattr(self, name) or 0) < math.inf, "a finite number above 0, or 0 for none")
        for name in ("patience", "held_out_images", "sample_count", "sample_every"):
            self._require(name, (getattr(self, name) or 0) >= 0, "at least 0")
        self._require("sample_steps", 1 <= self.sample_steps <= MOST_SAMPLE_STEPS, f"from 1 to {MOST_SAMPLE_STEPS}")
        self._require("keep_checkpoints", self.keep_checkpoints >= 0, "at least 1, or 0 to write none")
        self._require("model", bool(self.model.strip()), "a folder or the name of a model on the Hugging Face Hub")
        self._require("lr", 0 < self.lr <= 1, "above 0 and at most 1, such as 2e-5")
        self._require("min_lr", 0 <= (self.min_lr or 0) <= self.lr, f"from 0 to the --lr of {self.lr:g}")
        self._require("alpha", self.alpha is None or 0 < self.alpha < math.inf, "a finite number above 0")
        self._require("lora_dropout", 0 <= (self.lora_dropout or 0) < 1, "at least 0 and below 1")
        self._require("seed", 0 <= self.seed < SEED_LIMIT, f"from 0 to {SEED_LIMIT - 1}")
        named = self.target_layers is None or (bool(self.target_layers) and all(self.target_layers))
        self._require("target_layers", named, "names of layers, such as q_proj,v_proj")
        if self.memory_limit is not None:
            parse_size(self.memory_limit, flag("memory_limit"))

    def _check_combinations(self) -> None:
        check_held_out(self.held_out, self.eval_data)
        if self.steps is not None and self.epochs is not None:
            raise UsageError("--steps and --epochs both set the length of the run; give only one")
        for name, methods in _METHODS_OF_OPTION.items():
            if getattr(self, name) is not getattr(Settings, name) and self.method not in methods:
                raise UsageError(
                    f"{flag(name)} has no meaning with --method {self.method}; "
                    f"give --method {' or '.join(methods)}, or leave it out"
                )
        if self.quantize not in (None, "none") and self.method == "full":
            raise UsageError(
                f"--quantize {self.quantize} freezes the weights that --method full would train; "
                "give --method lora or lokr, or leave it out"
            )
        if self.min_lr is not None and self.schedule == "constant":
            raise UsageError("--min-lr has no meaning with --schedule constant; leave out one of them")
        if self.save_every and not self.keep_checkpoints:
            raise UsageError("--save-every asks for checkpoints, and --keep-checkpoints 0 for none; leave one out")
        if self.step_in_backward == "on" and self.grad_accum > 1:
            raise UsageError(
                "--step-in-backward on frees each gradient at once, so --grad-accum has none to add up; "
                "raise --batch-size instead, or leave out --step-in-backward"
            )

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UsageError(f"{flag(name)} must be {rule}, not {getattr(self, name)!r}")


def check_held_out(count: int | None, eval_data: Path | None) -> None:
    if count is not None and count < 0:
        raise UsageError(f"--held-out must be at least 0, not {count}")
    if count == 0 and eval_data:
        raise UsageError("--eval-data gives records to hold out, and --held-out 0 asks for none; leave one out")
