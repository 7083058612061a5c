"""A Modelfile for Ollama. It runs the GGUF file's own chat template only from 0.30 on, so it gets one in Go as well."""

import re
from typing import Any

from tinsmith.errors import Phrase, UsageError
from tinsmith.export import go_template
from tinsmith.models.families.spec import Gguf
from tinsmith.models.opening import ModelFiles

MODEL_FILE = "model.gguf"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ELSEWHERE = Phrase("export it with {format:gguf} for llama.cpp or LM Studio, which run the template itself")


def modelfile(files: ModelFiles, spec: Gguf) -> tuple[str, list[str]]:
    """Its text, and warnings of where Ollama's prompt is not that of the chat template."""
    tokenizer, generation = files.tokenizer, files.generation_config
    lines, warnings = _template(tokenizer, spec)
    stops = tokenizer.convert_ids_to_tokens(sorted({*files.stop_ids, tokenizer.eos_token_id} - {None}))
    # The rest of them stop by their ids, from the GGUF file; a Modelfile cannot quote these characters.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and not re.search(r'["\r\n]', stop)]
    values = {name: getattr(generation, name, None) for name in _SAMPLING}
    values["repeat_penalty"] = getattr(generation, "repetition_penalty", None) or 1.0  # Ollama's default is 1.1
    lines += [f"PARAMETER {name} {value}" for name, value in values.items() if value is not None]
    return "\n".join([f"FROM ./{MODEL_FILE}", *lines, ""]), [f"warning: {each}" for each in warnings]


def _template(tokenizer: Any, spec: Gguf) -> tuple[list[str], list[str]]:
    if not tokenizer.chat_template:
        return ['TEMPLATE """{{ .Prompt }}"""'], []
    probe = go_template.Probe(tokenizer)
    prompt, with_tools = probe.render("Q"), probe.render("Q", tools=True)
    built_in = spec.ollama(with_tools or "")
    lines, warnings = [f"{key} {name}" for key, name in built_in.items()], []
    # Ollama turns thinking on by default for any model that can think, which would change the prompt of this one.
    thinks = probe.render("Q", thinking=True) == prompt
    if not thinks:
        warnings.append("thinking is off by default in this chat template, so in Ollama it cannot be turned on")
    if "RENDERER" in built_in:
        return lines, [*warnings, "Ollama prompts this family with its own code, which may differ from the template"]
    if (layout := go_template.learn(probe, has_parser=bool(built_in))) is None:
        raise UsageError("Ollama's templates cannot render a conversation as this chat template does", _ELSEWHERE)
    if layout.tool_list:
        warnings.append("Ollama sorts a tool's parameters and a call's arguments by name, so train with them sorted")
    elif with_tools not in (None, prompt):
        warnings.append(f"the Modelfile has no tools, since Ollama's templates cannot follow this one's; {_ELSEWHERE}")
    return [f'TEMPLATE """{layout.in_go(think_tags=thinks and probe.has_think_tags)}"""', *lines], warnings
