"""The parts of a report, and their rendering as HTML that needs no other file and no script."""

import base64
import io
import warnings
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

from rl_toolkit.version import __version__
from rl_toolkit.workflows.explanation.figures import Panel


class Picture(NamedTuple):
    title: str
    svg: bytes


class Pictures(NamedTuple):
    pictures: list[Picture]


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Code(NamedTuple):
    text: str
    wraps: bool = False


class File(NamedTuple):
    """A text file that the reader can unfold and save."""

    title: str
    name: str
    text: str


class Clip(NamedTuple):
    mp4: bytes


Block = str | Pictures | Table | Code | File | Clip


class Section(NamedTuple):
    """A heading with its content. Without any content, it is left out."""

    title: str
    blocks: Sequence[Block]


class Page(NamedTuple):
    title: str
    result: str
    sections: list[Section]


def drawn(panels: Iterable[Panel]) -> list[Block]:
    """Return one block with the pictures of these panels, or no block if there are none."""
    pictures = [Picture(panel.title, _svg_of(panel)) for panel in panels]
    return [Pictures(pictures)] if pictures else []


def _svg_of(panel: Panel) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    # Text is left to the browser, which has glyphs that Matplotlib's font lacks.
    style = {"svg.fonttype": "none", "svg.hashsalt": "rl-toolkit", "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings(), io.BytesIO() as file:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5, panel.height), layout="constrained")
        panel.draw(figure)
        figure.savefig(file, format="svg", metadata={"Date": None})
        return file.getvalue()


def as_html(page: Page) -> str:
    import jinja2

    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    jinja.filters["base64"] = lambda data: base64.b64encode(data).decode()
    jinja.tests["a"] = isinstance
    template = jinja.from_string(
        resources.files(__package__).joinpath("page.html").read_text("utf-8")
    )
    kinds = {kind.__name__: kind for kind in (Pictures, Table, Code, File, Clip)}
    return str(template.render(page=page, version=__version__, **kinds))
