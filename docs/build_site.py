"""Build the docs site, and fail on any warning: `make site`.

The pages are plain Markdown that reads well in the repository, so the navigation is added to a copy of them.
"""

import re
import sys
import tempfile
import tomllib
from pathlib import Path

from sphinx.cmd.build import build_main

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
GUIDES = {
    "Demand and prices": ["choice", "markets", "pricing", "shopping", "baskets"],
    "Bidders and dynamics": ["auctions", "dynamic"],
    "Effects and policies": ["effects", "instruments", "designs", "forests", "bandits"],
}


def navigation(pages: list[str]) -> str:
    guides = {name for names in GUIDES.values() for name in names}
    sections = GUIDES | {
        "Notebooks": ["notebooks/*"],
        "Reference": [*sorted(set(pages) - guides - {"index"}), "models", "Data credits <data/README>", "CHANGELOG"],
    }
    return "".join(
        "\n".join(["\n```{toctree}", f":caption: {caption}", ":hidden:", ":glob:", *names, "```\n"])
        for caption, names in sections.items()
    )


def study_files() -> str:
    lines = ["# Example studies", "Run one with `structural run FILE`. [Studies](studies.md) explains the sections."]
    for path in sorted(ROOT.glob("models/*.toml")):
        text = path.read_text(encoding="utf-8")
        lines += [f"## {tomllib.loads(text)['title']}", f"[{path.name}](models/{path.name})", f"```toml\n{text}```"]
    return "\n\n".join(lines)


def pages() -> dict[str, str]:
    """Each file of the site's source, by its path there. The pages of docs/ move to the top, and links follow them."""
    guides = {path.name: path.read_text(encoding="utf-8") for path in DOCS.glob("*.md")}
    found = {name: text.replace("](../models)", "](models.md)").replace("](../", "](") for name, text in guides.items()}
    for pattern in ("notebooks/*.ipynb", "models/*.toml", "benchmarks/*.py", "data/README.md", "CHANGELOG.md"):
        for path in ROOT.glob(pattern):
            text = re.sub(r"(\]\((?:\.\./)?)docs/", r"\1", path.read_text(encoding="utf-8"))
            found[path.relative_to(ROOT).as_posix()] = text
    found["index.md"] += navigation([name.removesuffix(".md") for name in guides])
    return found | {"models.md": study_files()}


def build(site: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        for name, text in pages().items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text(text, encoding="utf-8")
        strictly = ["--quiet", "--nitpicky", "--fail-on-warning"]
        return build_main([*strictly, "--conf-dir", str(DOCS), "--doctree-dir", f"{folder}/trees", str(source), site])


if __name__ == "__main__":
    sys.exit(build(sys.argv[1]))
