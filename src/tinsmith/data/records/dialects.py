"""Messages and tools as OpenAI (old and new), Anthropic and ShareGPT write them, checked and brought to one form."""

import json
from typing import Any

from tinsmith.data.errors import HasPicturesError, RecordError, show
from tinsmith.data.json_values import TypedNumber, parse_json
from tinsmith.data.records.types import BETWEEN_TEXTS, REASONING, Message, Tool, opened_by

_WRITE_SO = 'write {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
# "call" is a turn that holds nothing but the assistant's calls, as JSON.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_KEY_ALIASES = {
    **dict.fromkeys(("from", "speaker"), "role"),
    **dict.fromkeys(("value", "text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), REASONING),
    **dict.fromkeys(("loss", "loss_mask", "train", "label"), "weight"),
    **dict.fromkeys(("function_call", "toolcalls"), "tool_calls"),
    "toolcallid": "tool_call_id",
}
# The types of a content's parts. A part of the last three kinds may also stand in the place of a message.
_PART_KINDS = {
    **dict.fromkeys(("thinking", "reasoning", "redacted_thinking"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_call_output"), "result"),
}
_PICTURE_TYPES = ("image", "image_url", "input_image")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", "status", "function"}


def messages_of(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list):
        raise RecordError(f'"{name}" must be a list, not {show(value)}', _WRITE_SO)
    messages: list[Message] = []
    is_padded = False
    for number, each in enumerate(value, 1):
        if type(each) is dict and len(each) == 2:  # as nearly all are: a role and a text
            if "from" in each:
                role, content = each["from"], each.get("value")
            else:
                role, content = each.get("role"), each.get("content")
            if type(role) is type(content) is str and (role := ROLES.get(role, "call")) != "call":
                _append(messages, {"role": role, "content": content})
                continue
        # What went through a table has nulls for the keys of every other message and call, in a user's message too.
        is_padded |= isinstance(each, dict) and each.get("role") == "user" and each.get("tool_calls", 0) is None
        if is_padded:
            each = _without_nulls(each)
        for message in _read(each, f"message {number}"):
            _append(messages, message)
    while len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system":
        messages = opened_by(messages[0]["content"], messages[1:])
    return messages


def tools_of(value: Any) -> list[Tool] | None:
    """A list of tools in any dialect, as OpenAI writes it; None if it is empty."""
    if value and not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise RecordError(f'"tools" must be a list of objects, not {show(value)}')
    return [_tool(each) for each in value] if value else None


def text_of(content: Any, name: str) -> str:
    if isinstance(content, list):
        return "".join(_part_text(part, name) for part in content)
    if isinstance(content, dict):
        return _part_text(content, name)
    if isinstance(content, TypedNumber):
        return content.typed
    return content if isinstance(content, str) else json.dumps(content, default=str)


def is_picture(part: dict[str, Any]) -> bool:
    return part.get("type") in _PICTURE_TYPES or [key for key in part if part[key] is not None] == ["image"]


def listed_pictures(value: Any) -> list[Any]:
    """Of a field that holds one or several."""
    return [each for each in (value if isinstance(value, list) else [value]) if each]


def _append(messages: list[Message], message: Message) -> None:
    """Some dialects give the reasoning, the text and each call of one turn a message of its own."""
    last = messages[-1] if messages else None
    if last is None or last["role"] != "assistant" or message["role"] != "assistant":
        return messages.append(message)
    only_reasoning = not last["content"] and "tool_calls" not in last
    only_calls = not message["content"] and "tool_calls" in message
    if REASONING in message or not (only_calls or (only_reasoning and REASONING in last)):
        return messages.append(message)
    calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
    messages[-1] = last | message | {"content": last["content"] + message["content"]}
    return messages[-1].update({"tool_calls": calls} if calls else {})


def _read(value: Any, name: str) -> list[Message]:
    """Several, where a user's message carries the results of tools."""
    if not isinstance(value, dict):
        raise RecordError(f"{name} must be an object, not {show(value)}", _WRITE_SO)
    if "role" not in value and (kind := _kind_of(value)):
        value = {"role": "user" if kind == "result" else "assistant", "content": [value]}
    if "role" in value and listed_pictures(value.get("images")):
        raise HasPicturesError
    # Exports from tables write null for a field that is absent.
    fields = {key.strip().lower(): field for key, field in value.items() if field is not None}
    for alias in [key for key in _KEY_ALIASES if key in fields]:
        if fields.get(_KEY_ALIASES[alias], []) == [] and (_KEY_ALIASES[alias] != "weight" or fields[alias] in (0, 1)):
            fields[_KEY_ALIASES[alias]] = fields.pop(alias)
    if any(fields.get(key) is True for key in ("mask", "masked")):
        fields["weight"] = 0
    if "role" not in fields and str(fields.get("type")) in ROLES:
        fields["role"] = fields.pop("type")
    if fields.get("channel") in ("analysis", "final") and fields.pop("channel") == "analysis" and "content" in fields:
        fields[REASONING], fields["content"] = fields["content"], ""
    role = ROLES.get(str(fields.get("role")).strip().lower())
    if role is None:
        cause = f'{name} has the "role" {show(fields.get("role"))}'
        raise RecordError(cause, "use one of system, developer, user, assistant, tool")
    if fields.get("weight", 1) not in (0, 1):
        raise RecordError(f'{name} has the "weight" {show(fields["weight"])}', "use 1 to train on it or 0 not to")
    calls, own = _calls(fields.pop("tool_calls", None), name), fields.pop(REASONING, "")
    if "content" not in fields and not calls:
        raise RecordError(f'{name} has no "content"', "add its text or remove the message")
    content, blocks, results = fields.get("content", ""), [_reasoning_text(own, name)], []
    if role == "call":
        role, content, calls = "assistant", "", calls + _calls(content, name)
    elif role == "tool":
        content = _result_text(content, name)
    elif isinstance(content, list | dict):
        parts: dict[str | None, list[Any]] = {}
        for part in content if isinstance(content, list) else [content]:
            parts.setdefault(_kind_of(part), []).append(part)
        content = parts.get(None, [])
        blocks += [_reasoning_text(part, name) for part in parts.get("reasoning", ())]
        calls += [call for part in parts.get("call", ()) for call in _calls(part.get("value", part), name)]
        results = [_result(part, name) for part in parts.get("result", ())]
    message = {**fields, "role": role, "content": text_of(content, name)}
    if reasoning := BETWEEN_TEXTS.join(each for each in blocks if each.strip()):
        message[REASONING] = reasoning
    if calls:
        message["tool_calls"] = calls
    if (calls or reasoning) and role != "assistant":
        raise RecordError(f"{name} has {'calls' if calls else 'reasoning'}, which only the assistant's may have")
    if results and role == "assistant":
        raise RecordError(f"{name} holds a tool's result", "put that into a message of its own")
    return results if results and not message["content"] else [*results, message]


def _kind_of(part: Any) -> str | None:
    return _PART_KINDS.get(str(part.get("type"))) if isinstance(part, dict) else None


def _part_text(part: Any, name: str) -> str:
    text = part
    if isinstance(part, dict):
        if is_picture(part):
            raise HasPicturesError
        text = part.get("text", part.get("value") if part.get("type") == "text" else None)
    if not isinstance(text, str):
        raise RecordError(f"{name} holds {show(part)}, which is not text", 'use a string or parts with a "text" field')
    return text


def _reasoning_text(value: Any, name: str) -> str:
    if _kind_of(value) == "reasoning":
        keys = ("thinking", "reasoning", "text", "value", "content", "summary")
        value = next((value[key] for key in keys if value.get(key)), "")
    return "" if isinstance(value, bool) else text_of(value, name)  # a truth value says only that there was some


def _calls(value: Any, name: str) -> list[dict[str, Any]]:
    value = parse_json(value, f"in the calls of {name}") if isinstance(value, str) else value
    calls = []
    for call in value if isinstance(value, list) else [value] if value else []:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError(f"{name} has the call {show(call)}", 'write {"name": "...", "arguments": {...}}')
        if not function.keys() & _ARGUMENT_KEYS and (unknown := function.keys() - _CALL_KEYS):
            raise RecordError(f'{name} has a call with {show(sorted(unknown))}, and no "arguments"', "rename them")
        given = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), None)
        arguments = (parse_json(given, f"in the arguments of {name}") if isinstance(given, str) else given) or {}
        if not isinstance(arguments, dict):
            raise RecordError(f"the arguments of {name} must be an object, not {show(arguments)}")
        own_id = call.get("call_id") or call.get("id")
        known = {"id": str(own_id)} if own_id else {}
        calls.append(known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _result(part: dict[str, Any], name: str) -> Message:
    content = next((part[key] for key in ("content", "output", "value") if part.get(key) is not None), "")
    call_id = part.get("tool_use_id") or part.get("call_id")
    known = {"tool_call_id": str(call_id)} if call_id else {}
    return {"role": "tool", "content": _result_text(content, name), **known}


def _result_text(content: Any, name: str) -> str:
    """A tool may answer with any value, which the model then sees as JSON."""
    parts = content if isinstance(content, list) else [content]
    if not isinstance(content, list | dict) or (parts and all(map(_is_part, parts))):
        return text_of(content, name)
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("type")).removeprefix("input_") in ("text", "image", "image_url")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None or key == "default"}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _tool(tool: Tool) -> Tool:
    """A null in a schema stands for a key of some other tool's, which a table has added."""
    function = tool.get("function", tool)
    if not isinstance(function, dict) or "name" not in function:
        return tool
    renamed = {"parameters" if key in ("input_schema", "inputSchema") else key: each for key, each in function.items()}
    own = _without_nulls({key: each for key, each in renamed.items() if key != "type"})
    return (tool if "function" in tool else {"type": "function"}) | {"function": own}
