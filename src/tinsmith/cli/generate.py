"""`tinsmith generate`."""

import argparse
import secrets
from pathlib import Path
from typing import Any

from tinsmith.cli import images
from tinsmith.cli.model_options import add_model_options, locate, open_named, precision_for, running
from tinsmith.cli.options import add_template_option, at_least, path_argument
from tinsmith.cli.parsing import flag, require_utf8
from tinsmith.data.options import template_variables
from tinsmith.data.pictures.album import Album
from tinsmith.data.readers.small_files import read_text, read_values
from tinsmith.data.records.dialects import tools_of
from tinsmith.data.records.types import Tool
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import UsageError
from tinsmith.generation.options import SEED_LIMIT, Sampling
from tinsmith.messages import note
from tinsmith.runs.locating import resolution_of_run

_TEXT_DEFAULTS = {"max_new_tokens": 256, "top_k": 0, "top_p": 1.0, "batch_size": 8}
_OF_TEMPLATE = ("chat", "system", "tools", "template_option", "image")
_TEXT_OPTIONS = (*_OF_TEMPLATE, "raw", "stop", "temperature", "repetition_penalty", *_TEXT_DEFAULTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    prompts = parser.add_argument_group("prompts")
    option = prompts.add_argument
    several: dict[str, Any] = {"action": "append", "default": []}
    option("--prompt", metavar="TEXT", help="a question, or a text to continue; repeat it for several", **several)
    option("--prompt-file", type=path_argument, metavar="PATH", help="a file with a prompt on each line")
    showing = "a picture that each prompt asks about; repeat it for several"
    option("--image", action="append", metavar="PATH", help=showing)
    option("--chat", action="store_true", help="hold a conversation on the terminal")
    option("--system", metavar="TEXT", help="a system message")
    option("--tools", type=path_argument, metavar="FILE", help="a JSON list of the tools that the model may call")
    add_template_option(prompts)
    option("--raw", action="store_true", help="continue the prompt as it stands, without the model's chat template")
    option = parser.add_argument_group("answers").add_argument
    option("--max-new-tokens", type=at_least(1), metavar="N", help="in each answer (default: 256)")
    option("--stop", metavar="TEXT", help="end an answer before this text; repeat it for several", **several)
    option("--temperature", type=float, metavar="X", help="0 is greedy (default: 0, or 1 with --top-k or --top-p)")
    option("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens (default: all)")
    option("--top-p", type=float, metavar="X", help="sample among the likeliest that hold this share")
    option("--repetition-penalty", type=float, metavar="X", help="1 for none (default: the model's own)")
    option("--seed", type=int, metavar="N", help="makes sampling repeatable (default: a new one, which is shown)")
    option("--batch-size", type=at_least(1), metavar="N", help="prompts answered together (default: 8)")
    option("--json", action="store_true", help="print an object a line: prompt, text, tokens and ending")
    images.add_options(parser, "generate")


def run(given: argparse.Namespace) -> int:
    defaults = {name: value for name, value in _TEXT_DEFAULTS.items() if getattr(given, name) is None}
    arguments = argparse.Namespace(**vars(given) | defaults)
    sampling = _sampling(arguments)
    prompts = _prompts(arguments)
    if is_pipeline(arguments.model):
        images.refuse_text_options(given, _TEXT_OPTIONS)
        return images.generate(arguments, prompts, sampling.seed)
    location = Path(locate(arguments.model))
    images.refuse_image_options(arguments, images.GENERATE_OPTIONS, has_pictures=bool(arguments.image))
    album, side = Album(), images.side_of(arguments.resolution)
    shown = [album.add(each, Path(), "--image") for each in arguments.image or ()]
    tools, variables = arguments.tools and _tools(arguments.tools), template_variables(arguments.template_option)

    import torch

    from tinsmith.data.chat.encoder import PLAIN_TEMPLATE_NOTE
    from tinsmith.data.tokens.pictures import PictureTokens
    from tinsmith.generation import console
    from tinsmith.generation.generator import Generator
    from tinsmith.generation.pictures import features_of
    from tinsmith.generation.prompts import Chat, Prompter
    from tinsmith.generation.weights import prepare_for_decoding
    from tinsmith.planning.plan import explain_out_of_memory

    files = open_named(arguments.model)
    templated = _of_template(arguments) or (bool(files.tokenizer.chat_template) and not arguments.raw)
    pictures = PictureTokens(album, list(album.pictures), files, side or resolution_of_run(location)) if shown else None
    chat = Chat(arguments.system, tools, variables, pictures, shown) if templated else None
    prompter = Prompter(files, arguments.max_new_tokens, arguments.stop, chat)
    requests = [prompter.request(prompt) for prompt in prompts]
    if prompter.added_template:
        note(PLAIN_TEMPLATE_NOTE)
    if sampling.temperature > 0 and arguments.seed is None:
        note(f"sampling with --seed {sampling.seed}")
    precision, features = precision_for(arguments, files), []
    if pictures:
        for line in pictures.notes():
            note(line)
        with explain_out_of_memory(lambda: "lower --resolution"):
            features = features_of(pictures, files, precision)
    with running(files, precision, arguments.quantize, arguments.stream_weights) as model:
        prepare_for_decoding(model, quantizes_head=arguments.quantize not in (None, "none"))
        console.note_unapplied(model.generation_config)
        replay = arguments.replay != "off"
        generator = Generator(
            model, files.tokenizer, sampling, replay=replay, keeps_cache=arguments.chat, pictures=features
        )
        with torch.inference_mode():
            if arguments.chat:
                console.chat(generator, prompter, prompts)
            else:
                console.print_answers(generator, requests, arguments.batch_size, prompts if arguments.json else None)
    return 0


def _sampling(arguments: argparse.Namespace) -> Sampling:
    temperature = arguments.temperature
    if temperature is None:
        temperature = 1.0 if arguments.top_k != 0 or arguments.top_p != 1 else 0.0
    seed = secrets.randbelow(SEED_LIMIT) if arguments.seed is None else arguments.seed
    return Sampling(temperature, arguments.top_k, arguments.top_p, seed, arguments.repetition_penalty)


def _prompts(arguments: argparse.Namespace) -> list[str]:
    if arguments.raw and (needing := _of_template(arguments)):
        raise UsageError(f"--raw leaves out the chat template, which {needing} needs", "give one or the other")
    if arguments.chat and arguments.json:
        raise UsageError("--json is for given prompts", "leave it out with --chat")
    if "" in arguments.stop:
        raise UsageError("--stop is empty, which would end every answer at once", "give it some text")
    require_utf8("--prompt, --system or --stop", *arguments.prompt, *arguments.stop, arguments.system)
    prompts = list(arguments.prompt)
    if arguments.prompt_file:
        if not (lines := [line for line in read_text(arguments.prompt_file).split("\n") if line.strip()]):
            raise UsageError(f"{arguments.prompt_file} is empty", "write a prompt on each line")
        prompts += lines
    if not prompts and not arguments.chat:
        raise UsageError("there is nothing to answer", "give --prompt TEXT, --prompt-file PATH or --chat")
    return prompts


def _of_template(arguments: argparse.Namespace) -> str | None:
    """The first option given that needs the chat template."""
    return next((flag(name) for name in _OF_TEMPLATE if getattr(arguments, name) not in (None, False)), None)


def _tools(path: Path) -> list[Tool]:
    """In a list, one after another, or as a record of the data holds them."""
    values = [value for _, value in read_values(path)]
    if len(values) == 1 and isinstance(values[0], dict) and "name" not in values[0]:
        values = values[0].get("tools") or values[0].get("functions") or values
    tools = tools_of(values) if isinstance(values, list) and all(isinstance(each, dict) for each in values) else None
    if not tools or not all(isinstance(each.get("function"), dict) and "name" in each["function"] for each in tools):
        example = '[{"name": "...", "description": "...", "parameters": {...}}]'
        raise UsageError(f"{path} does not list tools, each with a name", f"write {example}")
    return tools
