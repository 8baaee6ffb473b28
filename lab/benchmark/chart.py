"""The chart: every run's remote share over time, one plot for each workload and kernel."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmark.summary import Panel
from guest.contest import CONTENDERS, RUN_SECONDS

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_PALETTE = ("#999999", "#e69f00", "#d55e00", "#56b4e9", "#cc79a7", "#009e73")
_COLOURS = dict(zip(CONTENDERS, _PALETTE, strict=True))
_COLUMNS = 2
_PLOT_WIDTH, _PLOT_HEIGHT = 380, 240
_LEFT, _TOP, _RIGHT, _BOTTOM = 60, 36, 20, 50
_CELL_WIDTH, _CELL_HEIGHT = _LEFT + _PLOT_WIDTH + _RIGHT, _TOP + _PLOT_HEIGHT + _BOTTOM
_LEGEND_COLUMNS, _LEGEND_HEIGHT = 3, 50
# The last reading ends a little after the run's nominal end.
_AXIS_SECONDS = RUN_SECONDS + 15


def render(panels: Sequence[Panel]) -> str:
    width = _COLUMNS * _CELL_WIDTH
    height = _LEGEND_HEIGHT + -(-len(panels) // _COLUMNS) * _CELL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        "<title>Remote share over time, by contender</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *_legend([name for name in CONTENDERS if any(name in panel.runs for panel in panels)]),
    ]
    for index, panel in enumerate(panels):
        row, column = divmod(index, _COLUMNS)
        x, y = column * _CELL_WIDTH + _LEFT, _LEGEND_HEIGHT + row * _CELL_HEIGHT + _TOP
        parts += [f'<g transform="translate({x},{y})">', *_axes(panel), *_lines(panel), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _x(seconds: float) -> float:
    return round(min(seconds / _AXIS_SECONDS, 1) * _PLOT_WIDTH, 1)


def _y(share: float) -> float:
    return round((1 - share) * _PLOT_HEIGHT, 1)


def _text(x: float, y: float, content: str, anchor: str = "middle", attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {attributes}>{escape(content)}</text>'


def _legend(contenders: Sequence[str]) -> Iterator[str]:
    for index, name in enumerate(contenders):
        row, column = divmod(index, _LEGEND_COLUMNS)
        x, y = _LEFT + 270 * column, 18 + 20 * row
        yield f'<path d="M{x} {y}h20" stroke="{_COLOURS[name]}" stroke-width="3"/>'
        yield _text(x + 26, y + 4, CONTENDERS[name].title, "start")


def _axes(panel: Panel) -> Iterator[str]:
    yield _text(0, -14, panel.title, "start", 'font-weight="bold"')
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield f'<path d="M0 {_y(share)}h{_PLOT_WIDTH}" stroke="#e4e4e4"/>'
        yield _text(-6, _y(share) + 4, f"{share:.2f}", "end")
    for seconds in range(0, RUN_SECONDS + 1, 30):
        yield _text(_x(seconds), _PLOT_HEIGHT + 18, str(seconds))
    yield _text(_PLOT_WIDTH / 2, _PLOT_HEIGHT + 36, "seconds of load")
    label = "remote share (lower is better)"
    yield _text(-_PLOT_HEIGHT / 2, -42, label, attributes='transform="rotate(-90)"')


def _lines(panel: Panel) -> Iterator[str]:
    for contender, runs in panel.runs.items():
        for run in runs:
            readings = zip(run.seconds, run.remote, strict=True)
            points = " ".join(f"{_x(seconds)},{_y(remote)}" for seconds, remote in readings)
            yield (
                f'<polyline points="{points}" fill="none" stroke="{_COLOURS[contender]}"'
                ' stroke-width="1.6" stroke-opacity="0.85" stroke-linejoin="round"/>'
            )
