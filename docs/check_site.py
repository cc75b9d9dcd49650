"""Fails if the built website lacks an entry of the API pages. MkDocs leaves one out without a word."""

import re
import sys
from pathlib import Path

DOCS = Path(__file__).parent


def missing_entries(site: Path) -> list[str]:
    missing = []
    for page in sorted(DOCS.glob("reference/api*.md")):
        html = (site / "reference" / f"{page.stem}.html").read_text(encoding="utf-8")
        for name in re.findall(r"(?m)^::: (\S+)", page.read_text(encoding="utf-8")):
            # A module's entry is empty unless it has a member's.
            member = r"\.\w+" if name.endswith("custom_lr") else ""
            if not re.search(rf'id="{re.escape(name)}{member}"', html):
                missing.append(name)
    return missing


if __name__ == "__main__":
    names = missing_entries(DOCS.parent / "site")
    sys.exit(f"The API pages have no entry for {', '.join(names)}" if names else 0)
