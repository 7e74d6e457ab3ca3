"""A text with its entropies and patches, and a picture of them."""

import io
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bytelatent.core.errors import UserError
from bytelatent.models.blt.config import PatcherConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

_BYTES_IN_A_LINE, _MOST_LINES = 80, 25
_INK, _SHADE, _THRESHOLD = "#1f4e79", "#dbe7f3", "#c0392b"
_VISIBLE = {" ": "·", "\n": "↵", "\t": "→"}


@dataclass(frozen=True)
class Patches:
    """`LanguageModel.patches` makes one. A notebook shows it as a picture."""

    text: bytes
    starts: list[int]
    """The first byte of each patch."""
    entropies: list[float] | None
    """In nats, of the prediction of each byte. None for a patcher that consults no model."""
    threshold: float | None
    """If the rule compares the entropies themselves with one."""

    @classmethod
    def of(
        cls, text: bytes, ends: list[bool], entropies: "Tensor | None", config: PatcherConfig
    ) -> "Patches":
        """`ends` and `entropies` are after each id, of which the first may be BOS."""
        before = slice(-len(text) - 1, -1)
        starts = [place for place, ended in enumerate([True, *ends][before]) if ended]
        values = None if entropies is None else [0.0, *entropies[0].tolist()][before]
        is_level = config.rule in ("global", "combined")
        return cls(text, starts, values, config.threshold if is_level else None)

    @property
    def pieces(self) -> list[bytes]:
        return [self.text[start:stop] for start, stop in pairwise([*self.starts, len(self.text)])]

    def __repr__(self) -> str:
        return f"<Patches: {self._summary}>"

    @property
    def _summary(self) -> str:
        size, count = len(self.text), len(self.starts)
        return f"{size:,} bytes in {count:,} patches, {size / max(1, count):.2f} bytes each"

    def save(self, path: str | Path) -> None:
        """In the format that its name ends in: png, svg or pdf."""
        try:
            self.figure().savefig(Path(path).expanduser(), dpi=120)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot write {path}: {error}") from None

    def _repr_png_(self) -> bytes:
        self.figure().savefig(content := io.BytesIO(), format="png", dpi=90)
        return content.getvalue()

    def figure(self) -> "Figure":
        from matplotlib.figure import Figure

        shown = min(len(self.text), _BYTES_IN_A_LINE * _MOST_LINES)
        firsts, height = range(0, max(1, shown), _BYTES_IN_A_LINE), 1.25 if self.entropies else 0.5
        figure = Figure(figsize=(12, 0.4 + height * len(firsts)), layout="constrained")
        cut = f" (the first {shown:,} are drawn)" * (shown < len(self.text))
        figure.suptitle(self._summary + cut, x=0.01, ha="left", fontsize=11)
        labels = _labels(self.text[:shown])
        for first, [axes] in zip(firsts, figure.subplots(len(firsts), squeeze=False), strict=True):
            self._draw(axes, range(first, min(shown, first + _BYTES_IN_A_LINE)), labels)
        return figure

    def _draw(self, axes: Any, line: range, labels: list[str]) -> None:
        edges = [*(start for start in self.starts if start < line.stop), line.stop]
        for start, stop in list(pairwise(edges))[::2]:
            if stop > line.start:
                axes.axvspan(start - 0.5, stop - 0.5, color=_SHADE, linewidth=0)
        for place in line:
            size = 9 if len(labels[place]) == 1 else 5
            where = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "bottom"}
            axes.text(
                place, 0.03, labels[place], size=size, family="monospace", parse_math=False, **where
            )
        axes.set(xlim=(line.start - 0.5, line.start + _BYTES_IN_A_LINE - 0.5), xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        if self.entropies:
            top = max(1.0, *self.entropies[: len(labels)])
            axes.plot(line, self.entropies[line.start : line.stop], ".-", color=_INK, linewidth=1)
            axes.set(ylim=(-0.25 * top, 1.05 * top), yticks=[0, int(top)], ylabel="nats")
        if self.entropies and self.threshold is not None:
            axes.axhline(self.threshold, color=_THRESHOLD, linewidth=0.8, linestyle="--")


def _labels(text: bytes) -> list[str]:
    """A character stands at its first byte. What the font lacks, or is no text, is in hex."""
    from matplotlib import font_manager

    known = font_manager.get_font(font_manager.findfont("DejaVu Sans Mono")).get_charmap()
    labels = []
    for character in text.decode(errors="surrogateescape"):
        content, shown = (
            character.encode(errors="surrogateescape"),
            _VISIBLE.get(character, character),
        )
        if shown.isprintable() and ord(shown) in known:
            labels += [shown, *[""] * (len(content) - 1)]
        else:
            labels += [f"{byte:02X}" for byte in content]
    return labels
