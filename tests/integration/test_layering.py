"""The import structure: layer order, no cycles, and private JAX names only in `jax_compat/`."""

import ast
import functools
import subprocess
import sys

import networkx as nx
import pytest
from paths import ROOT

# Top-level packages and modules. Each may import only from those before it.
LAYERS = """errors _support jax_compat cluster layouts cost_model device_kernels ops_info graph
    frontends ops passes schedule planner executor models report commands cli""".split()
PRIVATE_MODULES = "jax._src", "jax.lib", "jaxlib"
# Private names that code has to match as strings.
PRIVATE_STRINGS = """jax._src equinox._ _roll_static dot_product_attention_fwd
    dot_product_attention_bwd compile_only_runtime""".split()
# `Plan._repr_html_` must be a method, and calls the lazily loaded `shardplan.to_html`.
NOTEBOOK_HOOK = "shardplan.planner.plan", "shardplan"
NAMEDTUPLE_ATTRIBUTES = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("shardplan", *parts)).removesuffix(".__init__")


def get_layer(module):
    """Returns the top-level package or module that contains `module`, or "" for the root."""
    return module.partition(".")[2].partition(".")[0]


# The root __init__.py is omitted: it imports its names lazily.
MODULES = {
    get_module_name(path): path
    for layer in LAYERS
    for path in (*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py"))
}


@functools.cache
def list_nodes(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text())))


def list_imports(module):
    """Returns the imported dotted names, including those in functions and under TYPE_CHECKING."""
    package = ["shardplan", *MODULES[module].relative_to(ROOT).parts[:-1]]
    names = []
    for node in list_nodes(module):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            names += [".".join(filter(None, [*base, node.module, x.name])) for x in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return names


def list_internal_imports(module):
    """Returns the shardplan modules that `module` imports."""
    names = [name for name in list_imports(module) if is_in_package(name, "shardplan")]
    return {name if name in MODULES else name.rpartition(".")[0] or name for name in names}


def is_in_package(name, package):
    return f"{name}.".startswith(f"{package}.")


def find_private_jax_names(module):
    names = [
        name
        for name in list_imports(module)
        if any(is_in_package(name, package) for package in PRIVATE_MODULES)
        or (is_in_package(name, "jax") and "._" in name)
    ]
    for node in list_nodes(module):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += [text for text in PRIVATE_STRINGS if text in node.value]
    return names


def find_foreign_private_attributes(module, declared_names):
    """Returns the underscore attributes that `module` uses and no shardplan module declares."""
    names = {node.attr for node in list_nodes(module) if isinstance(node, ast.Attribute)}
    return [x for x in names - declared_names if x.startswith("_") and not x.endswith("__")]


def collect_declared_names():
    names = set()
    for module in MODULES:
        for node in list_nodes(module):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(value=ast.Name(id="self"), attr=name)
                ):
                    names.add(name)
    return names


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= {*LAYERS, "tests"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_earlier_layers(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    violations = [
        (module, imported)
        for module in MODULES
        if get_layer(module) == layer
        for imported in list_internal_imports(module)
        if get_layer(imported) not in allowed and (module, imported) != NOTEBOOK_HOOK
    ]
    assert violations == []


def test_no_import_cycles():
    graph = nx.DiGraph({module: list(list_internal_imports(module)) for module in MODULES})
    assert [sorted(x) for x in nx.strongly_connected_components(graph) if len(x) > 1] == []


def test_internal_imports_are_relative():
    for module in MODULES:
        for node in list_nodes(module):
            if isinstance(node, ast.ImportFrom) and not node.level:
                assert not is_in_package(node.module, "shardplan"), module
            elif isinstance(node, ast.Import):
                assert not any(is_in_package(x.name, "shardplan") for x in node.names), module


def test_solver_imports_neither_jax_nor_other_layers():
    solver = "shardplan.planner.solver"
    for module in (x for x in MODULES if is_in_package(x, solver)):
        assert not any(is_in_package(name, "jax") for name in list_imports(module)), module
        for imported in list_internal_imports(module):
            assert is_in_package(imported, solver) or imported == "shardplan.errors", module


def test_private_jax_names_appear_only_in_jax_compat():
    declared_names = collect_declared_names() | NAMEDTUPLE_ATTRIBUTES | {"_exit"}  # os._exit
    violations = []
    for module in (x for x in MODULES if get_layer(x) != "jax_compat"):
        names = find_private_jax_names(module)
        if not {"pytorch", "from_transformers"} & {*module.split(".")}:  # They use PyTorch's.
            names += find_foreign_private_attributes(module, declared_names)
        violations += [(module, name) for name in names]
    assert violations == []


def test_ops_info_imports_without_jax():
    code = "import sys, shardplan.ops_info; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
