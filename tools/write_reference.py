"""Writes docs/reference/cli.md from the Typer app, and docs/reference/python.md from the docstrings.

Run it after changing either. tests/test_docs.py fails while the pages are out of date.
"""

import argparse
import dataclasses
import inspect
import re
import textwrap

from tools.record_interface import TESTS, all_commands, class_methods, load_stored_models, model_methods, public_objects

REFERENCE = TESTS.parent / "docs" / "reference"
NOTICE = "<!-- Written by tools/write_reference.py. Change the code, and then run that script. -->"
SECTION = re.compile(r"^([A-Z][\w ]*):\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE)  # as in Google's docstrings
LISTS = ("Args", "Keyword Args", "Attributes", "Raises")
WIDTH = 100  # of a signature that stays on one line


def escaped(text):
    """Keeps `<unk>` and the like from being read as HTML, and shapes from being read as links."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"\](?=[(\[])", r"\\]", part.replace("<", "&lt;")) for part in parts[::2]]
    return "".join(parts)


def code_block(language, text):
    return f"```{language}\n{text}\n```"


def parameter_line(parameter):
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
    else:
        name = ", ".join([*parameter.opts, *parameter.secondary_opts])
        if not parameter.is_flag:
            name += " " + (parameter.metavar or " ".join(["VALUE"] * parameter.nargs))
    sentences = [" ".join((parameter.help or "").split())]
    if parameter.required:
        sentences.append("Required.")
    elif isinstance(parameter.show_default, str):
        sentences.append(f"Default: {parameter.show_default}.")
    elif parameter.show_default and parameter.default is not None and parameter.default is not False:
        sentences.append(f"Default: `{parameter.default}`.")
    if parameter.multiple and "May be repeated." not in (parameter.help or ""):
        sentences.append("May be repeated.")
    return f"- `{name}`: {escaped(' '.join(sentences).strip())}"


def command_line_page():
    commands = [(path, command) for path, command in all_commands() if not command.hidden]
    blocks = [
        "# Command line",
        NOTICE,
        "This page lists every `casctl` command with its options, as `casctl COMMAND --help` does. The flags that go "
        "after `--` belong to a model, and `casctl archs NAME` lists those.",
        ", ".join(f"[{path.partition(' ')[2]}](#{path.replace(' ', '-')})" for path, _ in commands[1:]),
    ]
    for path, command in commands:
        usage = " ".join([path, *command.collect_usage_pieces(command.context_class(command))])
        blocks += [f"## {path}", escaped(inspect.cleandoc(command.help or "")), code_block("text", usage)]
        blocks.append("\n".join(parameter_line(parameter) for parameter in command.params if not parameter.hidden))
    return "\n\n".join(filter(None, blocks)) + "\n"


def docstring_section(title, body):
    body = textwrap.dedent(body).strip()
    if title.startswith("Example") or ">>>" in body:
        body = code_block("pycon", body)
    elif title in LISTS:
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
        body = escaped("\n".join(re.sub(r"^([^:]+):", r"- `\1`:", entry) for entry in entries))
    else:
        body = escaped(body)
    return f"**{title}**\n\n{body}"


def docstring(value):
    """A docstring as Markdown. An inherited one counts for a method, but not for a class."""
    text = inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value) or ""
    parts = SECTION.split(text + "\n")  # prose, and then the title, the body and the following prose of each section
    blocks = [escaped(parts[0].strip())]
    for title, body, prose in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        blocks += [docstring_section(title, body), escaped(prose.strip())]
    return "\n\n".join(filter(None, blocks))


def type_name(annotation):
    """The same text whether or not the module postpones its annotations, with no module paths."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)


def signature(name, function):
    """A function's signature with its types, on one line if that fits."""
    found = inspect.signature(function)
    parameters = []
    for parameter in found.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        text += f": {type_name(parameter.annotation)}"
        if parameter.default is not parameter.empty:
            text += f" = {parameter.default!r}"
        parameters.append(text)
    result = "" if inspect.isclass(function) else f" -> {type_name(found.return_annotation)}"
    one_line = f"{name}({', '.join(parameters)}){result}"
    if len(one_line) <= WIDTH:
        return one_line
    return f"{name}(\n" + "".join(f"    {text},\n" for text in parameters) + f"){result}"


def function_blocks(level, name, function):
    return [f"{'#' * level} {name}", code_block("py", signature(name, function)), docstring(function)]


def mentioned_dataclasses(method):
    """The dataclasses that a method returns, or that it or its class names as the source of its keywords."""
    function = inspect.unwrap(method)
    names = re.findall(r"\w+", type_name(inspect.signature(function).return_annotation))
    names += re.findall(r"`(\w+)`", f"{function.__doc__} {method.__self__.__doc__}")
    return [function.__globals__[name] for name in names if dataclasses.is_dataclass(function.__globals__.get(name))]


def dataclass_blocks(cls):
    """The fields are shown as the source has them, since their comments explain them."""
    names = "|".join(field.name for field in dataclasses.fields(cls))
    sources = (inspect.getsource(base) for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base))
    source = re.sub(r'(?s)""".*?"""', "", "".join(sources))
    fields = re.findall(rf"^ {{4}}((?:{names}):.*)", source, re.MULTILINE)
    is_documented = not cls.__doc__.startswith(f"{cls.__name__}(")  # otherwise `dataclass` has made one up
    return [f"### {cls.__name__}", docstring(cls) if is_documented else "", code_block("py", "\n".join(fields))]


def python_page(models):
    blocks = [
        "# Python API",
        NOTICE,
        "This page lists the public functions and classes. Anything that is not here is internal, and may change. "
        "[Plain PyTorch](../guides/pytorch.md) introduces the modules and the operators.",
    ]
    last_module = None
    for full_name, value in public_objects():
        module, _, name = full_name.rpartition(".")
        if module != last_module:
            blocks.append(f"## {module}")
            last_module = module
        if inspect.isclass(value) and issubclass(value, Exception):
            blocks += [f"### {name}", f"A subclass of `{value.__base__.__name__}`.", docstring(value)]
            continue
        blocks += function_blocks(3, name, value)
        if inspect.isclass(value):
            for method_name, method in class_methods(value).items():
                blocks += function_blocks(4, f"{name}.{method_name}", method)

    records = {}
    for task, model in models.items():
        blocks += [
            f"## A loaded {task}",
            f"For a {task}, `load` returns a `{type(model).__name__}` with these methods.",
        ]
        blocks.append(docstring(type(model)))
        for name, method in model_methods(model).items():
            blocks += function_blocks(3, f"{type(model).__name__}.{name}", method)
            records |= {cls.__name__: cls for cls in mentioned_dataclasses(method)}
    blocks.append("## Results and options")
    for name in sorted(records):
        blocks += dataclass_blocks(records[name])
    return "\n\n".join(filter(None, blocks)) + "\n"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    (REFERENCE / "cli.md").write_text(command_line_page(), encoding="utf-8")
    (REFERENCE / "python.md").write_text(python_page(load_stored_models()), encoding="utf-8")


if __name__ == "__main__":
    main()
