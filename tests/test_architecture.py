import ast
from graphlib import TopologicalSorter

import pytest

from helpers import REPO, run_fresh

# Each layer may import from itself, and from those before it.
LAYERS = [
    "errors",
    "io",
    "plan",
    "imaging",
    "sources",
    "store",
    "load",
    "datasets",
    "runtime",
    "pack",
    "tools",
    "modules",
    "callbacks",
    "reference demo",
    "commands",
    "__main__ __init__",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
FILES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root, package in ((REPO, "datamodules"), (REPO / "tokenizers", "t2i_tokenizers"))
    for path in (root / package).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}
NODES = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]


def imports(module):
    """The modules that it imports. A name from a package's root counts as its own module."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module


def layer(module):
    return [*module.split("."), "__init__"][1]


def test_imports_go_one_way():
    for module in (name for name in FILES if name.startswith("datamodules")):
        own = layer(module)
        for other in imports(module):
            package = other.split(".")[0]
            if package == "datamodules":
                assert DEPTH[layer(other)] <= DEPTH[own], (module, other)
            assert package != "lightning" or DEPTH[own] >= DEPTH["modules"], module
            assert package != "torch" or own != "plan", module


def test_no_files_import_each_other():
    graph = {module: set(imports(module)) & FILES.keys() - {module} for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) == FILES.keys()


def test_underscore_members_are_read_only_by_their_own_class():
    """Other libraries' are named here, one by one."""
    of_named_tuples = {"_replace", "_asdict", "_make", "_fields"}
    of_libraries = {
        "datamodules.io.files.npy": {"_Unpickler"},
        "datamodules.modules.progress": {
            "_batches_that_stepped",
            "_should_accumulate",
            "_data_fetcher",
            "_combined_loader",
            "_iterator",
            "_idx",
            "_ModeIterator",
            "_parse_num_batches",
            "_on_before_batch_transfer",
        },
        "datamodules.runtime.torch_private": {
            "_new_shared",
            "_new_shared_fd_cpu",
            "_get_default_store",
        },
        "datamodules.runtime.worker_signals": {"_exit"},
        "datamodules.sources.layouts.dataset": {"_fingerprint"},
    }
    for module, node in NODES:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            allowed = of_named_tuples | of_libraries.get(module, set())
            assert is_own or node.attr in allowed, (module, ast.unparse(node))
        if isinstance(node, ast.ImportFrom):
            assert not any(is_private(alias.name) for alias in node.names), module
            if "._" in node.module and module.startswith("datamodules"):
                assert module == "datamodules.runtime.torch_private"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_our_own_kinds_of_object_are_never_typed_as_any():
    roles = {"data", "dataset", "source", "split", "reader", "record", "encoder", "store", "loader"}
    of_users = {
        ("datamodules.callbacks.encoding", "encoder"),
        ("t2i_tokenizers.encoder", "encoder"),
        ("datamodules.sources.layouts.dataset", "dataset"),
        ("datamodules.io.files.npy", "data"),
    }
    for module, node in NODES:
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target)
            name = name.removeprefix("self.").lstrip("_")
            if name in roles and ast.unparse(node.annotation) == "Any":
                assert (module, name) in of_users


def test_users_data_is_reached_only_through_storage():
    direct = {"open", "os.walk", "os.stat", "os.scandir", "os.listdir", "glob.glob"}
    for module, node in NODES:
        if isinstance(node, ast.Call) and layer(module) in (
            "sources",
            "imaging",
            "load",
            "datasets",
            "tools",
        ):
            assert ast.unparse(node.func) not in direct, module


def test_the_tokenizers_stand_alone_and_hide_nothing():
    users = {
        module
        for module in FILES
        if module.startswith("t2i_tokenizers")
        for other in imports(module)
        if other.split(".")[0] in ("datamodules", "taming")
    }
    assert users == {"t2i_tokenizers.taming_codec"}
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
    assert run_fresh("-c", f"{code}; import sys; print(set({absent}) & set(sys.modules))").endswith(
        "set()\n"
    )
