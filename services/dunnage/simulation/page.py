"""The frame of a self-contained HTML page, which may load nothing and run no script."""

from collections.abc import Iterable
from html import escape

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #57606a; --rule: #d8dee4 }
.p0 { color: #0067b1 } .p1 { color: #c45500 } .p2 { color: #00805c }
.p3 { color: #a8468a } .p4 { color: #8a6d00 } .p5 { color: #6546c4 }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181d; --ink: #e6edf3; --soft: #9da7b1; --rule: #30363d }
  .p0 { color: #56b4e9 } .p1 { color: #ffa04d } .p2 { color: #3fd0a0 }
  .p3 { color: #ec93ca } .p4 { color: #e5d352 } .p5 { color: #b4a0ff }
}
body { margin: 2rem auto; padding: 0 1rem; max-width: 70rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } p { color: var(--soft); max-width: 50rem }
.figures { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 0 .2rem 2.5rem; border-bottom: 1px solid var(--rule); text-align: right }
th:first-child { padding-left: 0; text-align: left; font-weight: normal }
.charts { display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 }
"""


def html_page(title: str, parts: Iterable[str], style: str) -> str:
    """`title` is text. The `parts` are HTML, and `style` is added to the style sheet."""
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        """style-src 'unsafe-inline'">""",
        f"<title>{escape(title)}</title><style>{_STYLE}{style}</style></head><body>",
        f"<h1>{escape(title)}</h1>",
        *parts,
        "</body></html>\n",
    ]
    return "\n".join(lines)
