"""The docs' code runs, and the package keeps its shape."""

import ast
import inspect
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

import jaxmc as mc

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]
# A module may import only from its own layer and lower ones.
LAYERS = {
    name: layer
    for layer, names in enumerate(
        [
            ["core"],
            ["constraints", "diagnostics", "direct", "markov"],
            ["tuning"],
            ["kernels"],
            ["lattice"],
            ["run"],
            ["estimate", "imputation", "testing"],
            ["tours", "interop", "plot"],
        ]
    )
    for name in names
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile("\n".join(blocks), str(page), "exec"), {"__name__": "docs"})


def test_the_example_prints_the_known_answer(capsys):
    runpy.run_path(str(ROOT / "examples" / "eight_schools.py"))
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    mu = dict(zip(header, map(float, rows[0][1:]), strict=True))
    assert abs(mu["mean"] - 4.41) < 4.5 * (mu["mcse"] ** 2 + 0.033**2) ** 0.5


def test_imports_point_down():
    for path in (ROOT / "jaxmc").rglob("*.py"):
        own = path.relative_to(ROOT / "jaxmc").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and own != "__init__":
                assert not node.module.startswith("jax._src")
                for name in (f"{node.module}.{alias.name}".split(".") for alias in node.names):
                    assert name[0] != "jaxmc" or name[1] == own or LAYERS[name[1]] < LAYERS[own], (
                        path
                    )


def test_public_names_have_docstrings_and_kernels_cite_a_paper():
    packages = [x for name in mc.__all__ if inspect.ismodule(x := getattr(mc, name))]
    for value in (getattr(x, name) for x in (mc, *packages) for name in x.__all__):
        if inspect.isclass(value) or inspect.isfunction(value):
            # A dataclass without a docstring gets its signature for one.
            assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}("), value
        if inspect.isclass(value) and issubclass(value, mc.Kernel):
            is_base = value in (mc.Kernel, mc.EuclideanKernel)
            assert is_base or re.search(r"\b(19|20)\d\d\b", value.__doc__), value


def test_importing_changes_no_setting_and_loads_no_extra():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxmc
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"arviz", "optax", "tqdm", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
