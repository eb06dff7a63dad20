"""Elements of a self-contained HTML page, which has no scripts and no external resources."""

import base64
import io
import warnings
from html import escape

import matplotlib
from matplotlib.figure import Figure

COLOURS = "#1f5fa8", "#d1495b"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
.verdict { font-size: 1.15rem; padding: .8rem 1rem; border-left: 6px solid #2a7d46; background: #eef7f0 }
.differ { border-color: #b3261e; background: #fdeeee } .unknown { border-color: #888; background: #f3f3f3 }
table { border-collapse: collapse } td, th { padding: .2rem .9rem; text-align: right; border-bottom: 1px solid #ddd }
td:first-child, th:first-child, .columns td { text-align: left }
.columns td + td { overflow-wrap: anywhere }
.figures, .columns { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 1rem }
.wide, .columns { grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)) }
figure { margin: 0 } img { width: 100% } figcaption span { color: #666; font-size: .85rem; display: block }
"""


def render_page_start(title_html: str) -> str:
    return (
        f'<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>{title_html}</title>\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style></head><body>'
    )


def render_image(figure: Figure, description: str) -> str:
    """Return an <img> element with `figure` as embedded SVG."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser chooses the font.
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{encoded}">'


def render_figure(figure: Figure, title: str, subtitle: str = "") -> str:
    caption = f"<b>{escape(title)}</b><span>{escape(subtitle)}</span>"
    return f"<figure><figcaption>{caption}</figcaption>{render_image(figure, title)}</figure>"


def render_table(*rows: list[str], has_header: bool = True) -> str:
    """Return a <table> of `rows`, whose cells are already HTML."""
    tags = ["th"] * has_header + ["td"] * len(rows)
    row_contents = ("".join(f"<{tag}>{cell}</{tag}>" for cell in row) for tag, row in zip(tags, rows))
    return f"<table>{''.join(f'<tr>{content}</tr>' for content in row_contents)}</table>"
