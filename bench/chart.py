"""Draws the README's chart: time beside `cp`, and memory, for retensor and a script."""

from harness import Timing

OURS, PEER, INK, FAINT = "#0969da", "#afb8c1", "#1f2328", "#656d76"
WIDTH, LEFT, TOP, ROW, BAR = 760, 160, 84, 52, 18
TIME_WIDTH, MEMORY_LEFT, MEMORY_WIDTH = 270, 500, 170


def text(x: float, y: float, words: str, colour: str = INK, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}"{extra}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str, label: str, clear: float = 0) -> str:
    """The label starts beyond `clear`."""
    box = f'x="{x}" y="{y}" width="{max(width, 1):.1f}" height="{BAR - 2}"'
    return f'<rect {box} fill="{colour}"/>' + text(max(x + width, clear) + 6, y + 13, label)


def draw(title: str, results: dict[str, tuple[Timing, Timing]]) -> str:
    """Each result is our timing and the script's, which leaves out its imports."""
    slowest = max(
        1, *(t.seconds / pair[0].floor_seconds for pair in results.values() for t in pair)
    )
    largest = max(timing.peak_bytes for pair in results.values() for timing in pair)
    height = TOP + ROW * len(results) + 12
    copy = LEFT + TIME_WIDTH / slowest
    parts = [
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
        text(16, 28, title, extra=' font-weight="bold"'),
        bar(LEFT + 60, 15, 14, OURS, "retensor"),
        bar(LEFT + 170, 15, 14, PEER, "a PyTorch and safetensors script"),
        text(LEFT, TOP - 18, "time, as a multiple of cp", FAINT),
        text(MEMORY_LEFT, TOP - 18, "peak memory", FAINT),
        f'<path d="M{copy:.1f} {TOP - 8}V{height - 22}" stroke="{PEER}" stroke-dasharray="3"/>',
        text(copy - 7, height - 9, "cp", FAINT),
    ]
    for row, (name, pair) in enumerate(results.items()):
        y = TOP + row * ROW
        parts.append(text(16, y + BAR + 4, name))
        for top, timing, colour in zip((y, y + BAR), pair, (OURS, PEER), strict=True):
            ratio, peak = timing.seconds / pair[0].floor_seconds, timing.peak_bytes
            memory = f"{peak / 2**20:,.0f} MiB"
            parts.append(bar(LEFT, top, TIME_WIDTH * ratio / slowest, colour, f"{ratio:.2f}", copy))
            parts.append(bar(MEMORY_LEFT, top, MEMORY_WIDTH * peak / largest, colour, memory))
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
