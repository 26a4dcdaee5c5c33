"""The manual runs, and is complete."""

import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import optax_mp as omp

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


# The tutorial takes thousands of steps, which the plainest code runs slowly.
MARKS = {"tutorial.md": pytest.mark.usual_codegen}


@pytest.mark.parametrize(
    "page", [pytest.param(x, marks=MARKS.get(x, ())) for x in PAGES if blocks(x, "python")]
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    """The blocks of a page run in order. Their own assertions check the results."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(compile(code, page, "exec", dont_inherit=True), {"__name__": "__main__"})
    if page == "frameworks.md":  # its last recipe writes a log
        events = EventAccumulator("logs").Reload().Scalars("loss_scale")
        assert [event.value for event in events] == [1024] * 20


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_links_exist(page):
    text = PAGES[page].read_text()
    for target in re.findall(r"(?:^|`)make (\w+)", text, re.M):
        subprocess.run(["make", "-n", target], cwd=ROOT, check=True, capture_output=True)
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert importlib.util.find_spec(module)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (PAGES[page].parent / link).exists()


@pytest.mark.parametrize("name", omp.__all__)
def test_the_reference_has_every_name_with_its_arguments(name):
    text, public = PAGES["reference.md"].read_text(), getattr(omp, name)
    if not inspect.isfunction(public):
        assert f"- `{name}`" in text
        return
    signature = inspect.signature(public)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    shown = str(inspect.Signature(bare)).replace("'", '"')
    shown = re.sub(r'<class "jax.numpy.(\w+)">', r"jnp.\1", shown)
    assert f"`{name}{shown}`" in text


@pytest.mark.parametrize("name", [x for x in omp.__all__ if inspect.isfunction(getattr(omp, x))])
def test_each_docstring_has_every_argument_its_result_and_an_example(name):
    public = getattr(omp, name)
    arguments, rest = inspect.getdoc(public).partition("Args:")[2].split("Returns:")
    examples = rest.split("Examples:")[1]
    assert "As in" not in arguments
    described = re.findall(r"^    \**(\w+): ", arguments, re.M)
    assert described == list(inspect.signature(public).parameters)
    assert f"omp.{name}(" in examples


def test_importing_needs_no_extras():
    extras = {"flax", "matplotlib", "equinox", "orbax"}
    code = f"import sys, optax_mp; print(*{extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b""
