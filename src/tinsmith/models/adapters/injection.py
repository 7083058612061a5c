"""Adds, saves and loads peft's adapters, on any `nn.Module`. They go into the model in place, with no wrapper."""

import copy
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import first_line, some_of
from tinsmith.models import wrappers
from tinsmith.models.adapters.folder import CONFIG, WEIGHTS, WRAPPER_PREFIX, SavedAdapter, write_record
from tinsmith.models.adapters.targets import as_target_layers, choose_targets
from tinsmith.models.adapters.token_rows import row_layers
from tinsmith.models.files.provenance import lasting_name, provenance_of
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.models.layer_names import renamer, text_name

ADAPTER_NAME = "default"
DEFAULT_RANK = 16
DEFAULT_FACTOR = 8
_ALPHA_PER_RANK = 2
_TARGETS = ("target_modules", "target_parameters")
_BROUGHT = "_tinsmith_brought"  # the names of whole weights that came with the adapter, and must be saved with it again
_COPY = re.compile(r"\.(?:modules_to_save|original_module)(?=\.)")
_UNDER_ADAPTER = re.compile(r"\.base_layer(?=\.)")  # experts are wrapped once for each stack
_TOKENS, _UNDER_TOKENS = "token_adapter.trainable_tokens_delta", "token_adapter.base_layer.weight"


@dataclass(frozen=True)
class AdapterOptions:
    """None stands for the default. A target layer is the end of the name of a module, or of a stack of experts."""

    method: str
    rank: int | None = None
    alpha: float | None = None
    factor: int | None = None
    target_layers: tuple[str, ...] | None = None
    lora_dropout: float | None = None
    dora: bool = False


def add_adapter(
    model: nn.Module, options: AdapterOptions, seed: int, task_type: str | None = None, trained: Collection[str] = ()
) -> None:
    """Freezes the model and gives it an adapter that changes nothing yet, and that depends on `seed` alone.

    `trained` names the tensors of a run that is resumed, which may have begun under other default targets.
    """
    rank = options.rank or DEFAULT_RANK
    alpha: Any = options.alpha or _ALPHA_PER_RANK * rank
    alpha = int(alpha) if alpha == int(alpha) else alpha
    modules, stacks = choose_targets(model, options.target_layers, trained)
    _check_fit(model, options, modules, stacks)
    shared: dict[str, Any] = {"r": rank, "target_modules": modules, "task_type": task_type}
    if wrappers.has_left_out_towers(model):  # so that the adapter fits the whole model too
        shared["exclude_modules"] = wrappers.IN_A_TOWER
    config: Any
    if options.method == "lora":
        dropout = options.lora_dropout or 0.0
        config = peft.LoraConfig(lora_alpha=alpha, lora_dropout=dropout, use_dora=options.dora, **shared)
        config.fan_in_fan_out, config.target_parameters = any(map(_is_transposed, model.modules())), stacks or None
    else:
        # peft's own start sets lokr_w1 to zero, which leaves lokr_w2 with no gradient.
        factor = options.factor or DEFAULT_FACTOR
        config = peft.LoKrConfig(alpha=alpha, decompose_factor=factor, init_weights="lycoris", **shared)
    with _injecting(f"cannot add a {options.method} adapter", Phrase("name other layers with {target_layers}"), seed):
        peft.inject_adapter_in_model(config, model, ADAPTER_NAME)


def load_adapter(model: nn.Module, saved: SavedAdapter, *, trainable: bool = False) -> None:
    """Puts a saved adapter into the model. The file must hold a tensor for each of the adapter's, and no other."""
    config, tensors = read_adapter(saved)
    config.inference_mode = not trainable
    install_adapter(model, saved, config, tensors)


def read_adapter(saved: SavedAdapter) -> tuple[Any, dict[str, Tensor]]:
    """peft's configuration, and the tensors under the names that they have in a bare model."""
    with saved.reading():
        config = peft.PeftConfig.from_pretrained(str(saved.folder))
        stored = StoredWeights([saved.folder / WEIGHTS])
        tensors = {key.removeprefix(WRAPPER_PREFIX): stored.read(key) for key in stored.shapes}
    if getattr(config, "alora_invocation_tokens", None) or config.is_prompt_learning:
        raise UsageError(f"the adapter in {saved.folder} works only inside peft's wrapper", "load it with peft")
    return config, tensors


def read_options(saved: SavedAdapter) -> AdapterOptions:
    """What a saved adapter was made with."""
    with saved.reading():
        config = peft.PeftConfig.from_pretrained(str(saved.folder)).to_dict()
    return AdapterOptions(
        saved.method,
        config.get("r"),
        config.get("lora_alpha") or config.get("alpha"),
        config.get("decompose_factor"),
        as_target_layers(config),
        config.get("lora_dropout"),
        bool(config.get("use_dora")),
    )


def has_targets(saved: SavedAdapter, empty: nn.Module, target_layers: tuple[str, ...]) -> bool:
    """Whether these names give the saved adapter's layers, however it spells them. The meta model is used up."""
    with torch.device("meta"):
        add_adapter(empty, replace(read_options(saved), target_layers=target_layers), seed=0)
    with saved.reading():
        stored = StoredWeights([saved.folder / WEIGHTS]).shapes
    prefix = f".{saved.method}_"
    own = {text_name(key.removeprefix(WRAPPER_PREFIX)): shape for key, shape in stored.items() if prefix in key}
    return own == {text_name(name): each.shape for name, each in adapter_tensors(empty).items() if prefix in name}


def install_adapter(model: nn.Module, saved: SavedAdapter, config: Any, tensors: dict[str, Tensor]) -> None:
    """Puts what `read_adapter` gave into the model, which may be on the meta device."""
    problem, remedy = f"the adapter in {saved.folder} does not fit {saved.base}", f"check the model named in {CONFIG}"
    was_training = model.training
    config, tensors = fit_names(model, config, tensors)
    with _injecting(problem, remedy, seed=0):
        peft.inject_adapter_in_model(config, model, ADAPTER_NAME)
        # Under transformers 4, each expert and each router had layers of its own.
        if getattr(config, "target_parameters", None) and tensors.keys() - adapter_tensors(model).keys():
            stacked = convert_peft_adapter_state_dict_for_transformers(model, config, tensors, ADAPTER_NAME)
            tensors = {key.removeprefix(WRAPPER_PREFIX): each for key, each in stacked.items()}
    own = adapter_tensors(model)
    # An adapter may bring along whole weights of the model, as for a resized embedding.
    expected = {name: each for name, each in model.named_parameters(remove_duplicate=False) if name in tensors} | own
    shared = tensors.keys() & expected.keys()
    faults = {
        "it has no place for {} of its tensors": tensors.keys() - expected.keys(),
        "it lacks {} tensors": own.keys() - tensors.keys(),
        "{} of its tensors have other shapes": {name for name in shared if tensors[name].shape != expected[name].shape},
    }
    for fault, names in faults.items():
        if names:
            raise UsageError(f"{problem}: {fault.format(len(names))} ({some_of(names)})", remedy)
    if not any(each.is_meta for each in own.values()):
        peft.set_peft_model_state_dict(model, tensors, ADAPTER_NAME)
    vars(model)[_BROUGHT] = sorted(tensors.keys() - own.keys())
    model.train(was_training)


def save_adapter(model: Any, folder: Path, base: str, quantize: str, dtype: torch.dtype) -> None:
    """Writes what `peft.PeftModel.from_pretrained` reads. The rest describes the weights under the adapter."""
    config = copy.copy(model.peft_config[ADAPTER_NAME])
    config.base_model_name_or_path, config.inference_mode = lasting_name(base), True
    for field in _TARGETS:
        if isinstance(names := getattr(config, field, None), set):
            setattr(config, field, sorted(names))
    if hasattr(config, "fan_in_fan_out"):  # to peft, a quantized layer is never transposed
        config.fan_in_fan_out = any(map(_is_transposed, model.modules()))
    brought = {name: model.get_parameter(name) for name in vars(model).get(_BROUGHT, ())}
    tensors = brought | adapter_tensors(model)
    if not isinstance(config, peft.LoraConfig) and vars(config).pop("trainable_token_indices", None):
        # Beside any adapter but LoRA, peft loads trained rows of the embedding and the head only in their matrices.
        tensors = {name: each for name, each in tensors.items() if ".token_adapter." not in name}
        for name, layer in row_layers(model).items():
            tensors[f"{name}.weight"] = layer.get_merged_weights([ADAPTER_NAME]).detach()
    if known := provenance_of(model):
        config, tensors = for_either_class(known.config, config, tensors)
        config.revision = known.revision
    save_tensors({WRAPPER_PREFIX + name: each for name, each in tensors.items()}, folder / WEIGHTS)
    config.save_pretrained(str(folder))
    write_record(folder, base, quantize, dtype, model)


def frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that the model had before `add_adapter`."""
    state = model.state_dict(keep_vars=True)
    return {_UNDER_ADAPTER.sub("", name): each for name, each in state.items() if not each.requires_grad}


def adapter_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The adapter's own tensors, under peft's names."""
    # Left to decide about the embeddings, peft would ask the Hub.
    return dict(peft.get_peft_model_state_dict(model, adapter_name=ADAPTER_NAME, save_embedding_layers=False))


def fit_names(model: nn.Module, config: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """peft's configuration and tensors, named for this model, which may be multimodal or text-only."""
    rename, tensors = renamer(model), _without_copies(tensors)
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    if renamed.keys() == tensors.keys():
        return config, tensors

    def ending(name: str) -> str:
        """peft matches the ends of names, and this much is the same in both classes."""
        return text_name(name).removeprefix("model.")

    config = copy.copy(config)
    for field in (*_TARGETS, "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern"):
        match getattr(config, field, None):
            case dict() as named:
                setattr(config, field, {ending(name): value for name, value in named.items()})
            case set() | list() as names if all(isinstance(name, str) for name in names):
                setattr(config, field, sorted(map(ending, names)))
    return config, renamed


def _without_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """When peft saves resized embeddings, it adds all that is in their wrappers, and ignores that as it loads."""
    copies = {name for name in tensors if _COPY.search(name) and _COPY.sub("", name) in tensors}
    kept = {name: each for name, each in tensors.items() if name not in copies}
    if (head := kept.get(f"lm_head.{_TOKENS}")) is not None and f"lm_head.{_UNDER_TOKENS}" in kept:
        embedding = [each for name, each in kept.items() if name.endswith(_TOKENS) and each is not head]
        if any(torch.equal(each, head) for each in embedding):  # a tied head shares the embedding's
            del kept[f"lm_head.{_TOKENS}"]
    return kept


def for_either_class(base: Any, config: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """The adapter named for other programs. `base` is all of the base's configuration.

    peft loads the keys that its model has a place for and passes over the others in silence, so each tensor is there
    under its name in the class that config.json names, and in the one that `AutoModelForCausalLM` gives.
    """
    if type(base) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config, tensors
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(base)]
    published = getattr(transformers, next(iter(base.architectures or ()), ""), causal)
    if causal.config_class is type(base) or published.config_class is not type(base):
        return config, tensors
    both: dict[str, Tensor] = {}
    for model_class, its_config in ((causal, base.get_text_config()), (published, base)):
        with torch.device("meta"):
            config, named = fit_names(model_class._from_config(copy.deepcopy(its_config)), config, tensors)
        both |= {name: tensor.clone() for name, tensor in named.items()}
    return config, both


def _check_fit(model: nn.Module, options: AdapterOptions, modules: str | list[str], stacks: list[str]) -> None:
    if options.method == "lokr":
        ends = "" if isinstance(modules, str) else tuple(f".{target}" for target in modules)
        if any(_is_transposed(layer) and f".{name}".endswith(ends) for name, layer in model.named_modules()):
            raise UsageError("peft has no LoKr for transposed layers, as in GPT-2", Phrase("give {method:lora}"))
    if stacks and (options.method != "lora" or options.dora or options.lora_dropout):
        remedy = Phrase("give {method:lora} without {dora} and {lora_dropout}, or other {target_layers}")
        raise UsageError("peft has only plain LoRA for experts and routers", remedy)


def _is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D) or getattr(layer, "was_conv1d", False)


@contextmanager
def _injecting(problem: str, remedy: str | Phrase, seed: int) -> Iterator[None]:
    """peft samples an adapter's first values on the CPU, so they are the same for every device."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        torch.default_generator.manual_seed(seed)
        # The first two are seen to here, and the towers that are excluded may have stayed on disk.
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings|.*no modules were excluded")
        try:
            yield
        except (TypeError, ValueError) as error:
            raise UsageError(f"{problem}: {first_line(error)}", remedy) from error
