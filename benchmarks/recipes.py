"""Runs the blocks of a manual's page that need other people's packages: those marked `py`."""

import argparse
import re
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page
    blocks = re.findall(r"^```py\n(.*?)^```", page.read_text(), re.S | re.M)
    if not blocks:
        raise SystemExit(f"{page} has no block that is marked `py`.")
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "__main__"})
    print(f"{page}: {len(blocks)} ran")


if __name__ == "__main__":
    main()
