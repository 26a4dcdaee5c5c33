"""MkDocs hooks: what the site has beyond the pages, which stay plain Markdown."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
NOTEBOOK = "examples/debugging.ipynb"
_ENTRY = re.compile(r"^- `(\w+)(?:\(.*\))?`(?:\n  .*)?$", re.M)


def on_files(files: Files, config: Any) -> Files:
    """The README is the first page, and the notebook a download."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, NOTEBOOK, abs_src_path=str(ROOT / NOTEBOOK)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Each entry of the reference gives way to its docstring."""
    if page.file.src_uri == "reference.md":
        return _ENTRY.sub(r"::: optax_mp.\1\n", markdown)
    return markdown.replace(f"](../{NOTEBOOK})", f"]({NOTEBOOK})")
