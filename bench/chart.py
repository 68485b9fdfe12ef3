#!/usr/bin/env python3
"""Draw docs/speed.svg from the table of compiled models in docs/performance.md, so that the two always agree."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
TITLE = "Whole models on an H100: speed relative to torch.compile"
WIDTH, TOP, LEFT, RIGHT, ROW = 720, 40, 210, 56, 22


def ratios(page: str) -> list[tuple[str, float]]:
    section = page.split("### `torch.compile`\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| (`.*?) \|.*?\| ([\d.]+)x \|", section, re.MULTILINE)
    return sorted(((name.replace("`", ""), float(ratio)) for name, ratio in rows), key=lambda row: row[1])


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(rows: list[tuple[str, float]]) -> str:
    unit = (WIDTH - LEFT - RIGHT) / max(ratio for _, ratio in rows)
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}"'
        ' font-family="system-ui, sans-serif" font-size="13" fill="#222">',
        f"<title>{TITLE}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<g font-weight="600">{text(LEFT, 24, TITLE)}</g>',
    ]
    for place, (name, ratio) in enumerate(rows):
        y = TOP + ROW * place
        bar = f'<rect x="{LEFT}" y="{y + 3}" width="{ratio * unit:.0f}" height="{ROW - 6}" fill="#c8552b"/>'
        parts += [text(LEFT - 8, y + 15, name, "end"), bar, text(LEFT + ratio * unit + 6, y + 15, f"{ratio:.2f}x")]
    parts.append(f'<path d="M{LEFT + unit:.0f} {TOP}V{bottom + 4}" stroke="#222" stroke-dasharray="3 2"/>')
    return "\n".join([*parts, text(LEFT + unit, bottom + 19, "torch.compile", "middle"), "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(ratios((DOCS / "performance.md").read_text())))
