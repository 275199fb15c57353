import ast

import pytest

from helpers import REPO, run

# Each layer may import from itself, and from those before it.
LAYERS = [
    "errors limits batch pictures config_files",
    "plan",
    "sources",
    "store",
    "load",
    "modules",
    "callbacks pack",
    "reference inspection preview demo",
    "commands __main__ __init__",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


def test_imports_go_one_way():
    for path in (REPO / "datamodules").rglob("*.py"):
        own = path.relative_to(REPO / "datamodules").parts[0].removesuffix(".py")
        for package, *rest in imports(path):
            if package == "datamodules" and rest:
                assert DEPTH[rest[0]] <= DEPTH[own], (path, rest)
            assert package != "lightning" or DEPTH[own] >= DEPTH["modules"], path
            assert package != "torch" or own != "plan", path


def test_the_tokenizers_stand_alone_and_hide_nothing():
    users = {
        p.name
        for p in (REPO / "tokenizers").rglob("*.py")
        for name, *_ in imports(p)
        if name in ("datamodules", "taming")
    }
    assert users == {"taming_codec.py"}
    assert not (REPO / "tokenizers/__init__.py").exists()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from datamodules.commands import main; main(['--help'])", ["torch", "numpy"]),
        ("from datamodules import *", ["taming", "diffusers"]),  # Lightning imports transformers
        ("from t2i_tokenizers import *", ["taming", "diffusers", "transformers", "lightning"]),
        ("import datamodules", ["taming", "diffusers", "transformers"]),
    ],
)
def test_heavy_libraries_are_imported_only_when_used(code, absent):
    assert run("-c", f"{code}; import sys; print(set({absent}) & set(sys.modules))").endswith(
        "set()\n"
    )
