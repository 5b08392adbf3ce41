import ast
import graphlib
import importlib.util
import subprocess
import sys

import pytest

REGISTERED = "from fairseq.models import ARCH_MODEL_REGISTRY as known; assert 'cas_lstm_small' in known"
NOT_FAIRSEQS = ["matplotlib", "nltk", "numba", "pooch", "psutil", "rich", "safetensors", "sentencepiece", "typer"]
FAIRSEQS = ["fairseq", "fairseq_cli", "hydra", "omegaconf"]
# The table in docs/internals/architecture.md, as it is read. Each may import only those after it.
LAYERS = [
    *("casctl", "api"),
    *("doctor", "experiments", "training", "hugging_face", "families", "analysis", "inference", "storage"),
    *("plugin", "models"),
    *("storage.manifest", "corpora", "text", "nn", "ops"),
    *("architectures", "environment", "devices", "records", "files", "progress", "processes", "errors"),
]
# The package's names belong to the layer that they lead to.
FRONT = {
    "load": "families",
    "register": "plugin",
    "UserError": "errors",
    "__version__": "errors",
    "__file__": "errors",
}


@pytest.mark.parametrize(
    "script",
    [
        "import casctl.app; assert not {'torch', 'fairseq', 'numba'} & set(sys.modules)",
        "import cas_lstm_plugins.models; assert 'fairseq' not in sys.modules",
        f"sys.modules |= dict.fromkeys({NOT_FAIRSEQS}); import fairseq, cas_lstm_plugins; {REGISTERED}",
    ],
    ids=["help needs no torch", "models need no fairseq", "only fairseq's dependencies"],
)
def test_import_order(script, pytestconfig):
    prelude = "import logging, sys; sys.path.insert(1, 'cli'); "
    subprocess.run([sys.executable, "-c", prelude + script], cwd=pytestconfig.rootpath, check=True)


def imported(path, package):
    """The line and dotted name of all that a file imports, at any depth, or reads from the package itself."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names if alias.name != "cas_lstm_plugins")
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "cas_lstm_plugins":
            yield node.lineno, f"cas_lstm_plugins.{node.attr}"


def layer_of(name):
    first, *rest = name.split(".")
    if first != "cas_lstm_plugins":
        return first
    module = ".".join(rest[:2])
    return module if module in LAYERS else FRONT.get(rest[0], rest[0])


def is_allowed(module, name):
    own, other = LAYERS.index(layer_of(module)), layer_of(name)
    if other in FAIRSEQS:
        return layer_of(module) == "plugin"
    if other == "torch" and layer_of(module) in ("corpora", "text"):
        return module == "cas_lstm_plugins.corpora.streams"
    return other not in LAYERS[:own]


@pytest.fixture(scope="module")
def imports(pytestconfig):
    root, found = pytestconfig.rootpath, {}
    for top in (root / "cas_lstm_plugins", root / "cli" / "casctl"):
        for path in sorted(set(top.rglob("*.py")) - {root / "cas_lstm_plugins" / "__init__.py"}):
            module = ".".join(path.relative_to(top.parent).with_suffix("").parts)
            found[module] = list(imported(path, module.rpartition(".")[0]))
    return found


def test_imports_point_down_the_table(imports):
    wrong = [
        f"{module}:{line} uses {name}"
        for module, names in imports.items()
        for line, name in names
        if not is_allowed(module, name)
    ]
    assert not wrong
    assert set(map(layer_of, imports)) == set(LAYERS)


def test_no_modules_import_each_other(imports):
    used = {
        module: imports.keys() & {own for _, name in names for own in (name, name.rpartition(".")[0])}
        for module, names in imports.items()
    }
    order = list(graphlib.TopologicalSorter(used).static_order())  # raises with the cycle, if there is one
    assert order.index("cas_lstm_plugins.errors") < order.index("casctl.app")
