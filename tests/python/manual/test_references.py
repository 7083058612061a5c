"""The reference pages leave nothing out, and name nothing that is gone."""

import ast
import inspect
import operator
import re
import tomllib

import pytest
import transformers

import tinsmith
from tinsmith.cli import COMMANDS, command_parser
from tinsmith.cli.parsing import as_flag
from tinsmith.errors import Setting

from support.manual import DOCS, ROOT, code_spans, each_page, links, sections, table_rows

FLAG = re.compile(r"--[a-z][a-z-]*")


def section_at(link):
    name, _, anchor = link.partition("#")
    return sections(DOCS / (name or "commands.md"))[anchor]


def listed_flags(link):
    """Each flag of a section of the command reference, with the text that is said to describe it."""
    flags = {}
    for row in table_rows(section_at(link)):
        if shared := links(row["Options"]):
            flags |= listed_flags(*shared)
        else:
            flags |= dict.fromkeys(code_spans(row["Options"]), section_at(*links(row["For"])))
    return flags


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_listed_and_described(command):
    flags = set(command_parser(command).flags) - {"-h", "--help"}
    switched_off = {flag for flag in flags if flag.replace("--no-", "--") in flags - {flag}}
    listed = listed_flags(f"#{command}")
    assert listed.keys() - switched_off == flags - switched_off
    assert [flag for flag, text in listed.items() if flag not in FLAG.findall(text)] == []


@each_page
def test_commands_in_the_prose_have_real_flags(page):
    wrong = []
    for span in code_spans(page.read_text("utf-8")):
        if named := re.match(r"tinsmith ([a-z]+)", span):
            wrong += [(span, flag) for flag in FLAG.findall(span) if flag not in command_parser(named[1]).flags]
    assert wrong == []


def python_entries():
    """From each name of the Python reference to its parameters, if they are given."""
    spans = code_spans((DOCS / "python.md").read_text("utf-8"))
    entries = (re.fullmatch(r"(tinsmith\.[\w.]+)(?:\((.*)\))?", span) for span in spans)
    return dict(sorted((entry.groups() for entry in entries if entry), key=lambda entry: entry[1] is not None))


def test_the_python_reference_has_every_public_name():
    errors = [
        name for name, each in vars(tinsmith.errors).items() if inspect.isclass(each) and issubclass(each, Exception)
    ]
    names = {f"tinsmith.errors.{name}" for name in errors} | {"tinsmith.__version__"}
    for module in (tinsmith, tinsmith.audit, tinsmith.ops, tinsmith.optim):
        names |= {f"{module.__name__}.{name}" for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    assert python_entries().keys() == names


def test_the_python_reference_gives_the_real_signatures():
    (shared,) = (
        span for span in code_spans(sections(DOCS / "python.md")["optimizers"]) if span.startswith("state_bits")
    )

    def described(function):
        parameters = inspect.signature(function).parameters.values()
        positional = [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        return positional, {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}

    for name, parameters in python_entries().items():
        if parameters is not None:
            names = {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}
            documented = eval(f"lambda {parameters.replace('...', shared)}: None", names)
            assert described(documented) == described(operator.attrgetter(name.partition(".")[2])(tinsmith)), name


def test_the_cpp_reference_has_every_public_name():
    declaration = re.compile(r"^(?:(?:struct|class|enum class|using) (\w+)|[a-zA-Z][\w:<> ]* (\w+)(?:\(| =))", re.M)
    headers = "".join(path.read_text() for path in (ROOT / "include" / "tinsmith").glob("*.h"))
    names = {"".join(groups) for groups in declaration.findall(headers)}
    assert {"adam_step", "AdamState", "Input", "kNoToken"} < names
    assert names - set(code_spans((DOCS / "cpp.md").read_text("utf-8"))) == set()


def test_the_quick_start_lists_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    rows = table_rows(sections(DOCS / "quickstart.md")["install"])
    assert {next(iter(row.values())).strip("`") for row in rows} == extras.keys() - {"test", "checks"}


def as_printed(text):
    """With each setting of a `Phrase` spelled as the command does: `{seq_len}` as `--seq-len`."""
    return re.sub(r"\{([a-z_]+)(?::([^{}]+))?\}", lambda field: as_flag(Setting(*field.groups())), text)


def texts_of_messages():
    """For each source file, its strings. Of Python, docstrings and comments do not count."""
    for path in (ROOT / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings = (str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
        yield as_printed("\n".join(strings))
    for path in (*(ROOT / "csrc").rglob("*.cpp"), *(ROOT / "cmake").iterdir(), ROOT / "tools" / "setup.sh"):
        yield path.read_text("utf-8")


def test_every_quoted_message_is_in_the_source():
    rows = table_rows((DOCS / "troubleshooting.md").read_text("utf-8"))
    messages = [span for row in rows if "Message" in row for span in code_spans(row["Message"])]
    texts = list(texts_of_messages())

    def is_in_one_file(message):
        parts = re.split("…|; ", message)  # a cause and its remedy are two strings
        return any(all(part.strip() in text for part in parts) for text in texts)

    assert messages
    assert [message for message in messages if not is_in_one_file(message)] == []
