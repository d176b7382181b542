"""The pages of the manual, and what a test needs from their Markdown."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
]
_FENCED = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.DOTALL | re.MULTILINE
)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code_of(page, language="python"):
    """The page's blocks in one language as one program, in which each line keeps its number."""
    text, code = text_of(page), ""
    for block in _FENCED.finditer(text):
        if block["language"] == language:
            code += "\n" * (text.count("\n", 0, block.start("code")) - code.count("\n"))
            code += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return code


def prose_of(page):
    return _FENCED.sub("", text_of(page))


def links_of(page):
    """The targets of the links and images that stay within the project."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    targets = re.findall(r'(?:\]\(|\b(?:src|href)=")([^)"\s]+)', prose)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors_of(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    counts = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    repeats = {f"{name}-{number}" for name, count in counts.items() for number in range(1, count)}
    return set(counts) | repeats
