"""The `checkpoint` section."""

from pydantic import PositiveInt

from bytelatent.core.schema import Section


class Retention(Section):
    every: PositiveInt | None = 1000
    """Steps between these checkpoints. null leaves only the last step's."""
    keep: int = 0
    """How many of the newest to keep. 0 or less keeps all."""

    def is_due(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def next_steps(self, after: int, last: int) -> range:
        """The family's coming saves, as far as they push earlier ones out."""
        if self.every is None:
            return range(0)
        first = (after // self.every + 1) * self.every
        return range(first, last + 1, self.every)[: max(0, self.keep)]


class CheckpointConfig(Section):
    dump: Retention = Retention()
    """Checkpoints to resume from."""
    eval: Retention = Retention()
    """Checkpoints that are evaluated."""

    def is_due(self, step: int) -> bool:
        return self.dump.is_due(step) or self.eval.is_due(step)

    def survivors(self, steps: list[int]) -> set[int]:
        """The newest of each family, and saves that belong to neither, such as a stop's."""
        families = (self.dump, self.eval)
        kept = {step for step in steps if not self.is_due(step)}
        for family in families:
            members = sorted(filter(family.is_due, steps))
            kept.update(members[-family.keep :] if family.keep > 0 else members)
        return kept

    def survivors_at(self, last: int, steps: list[int]) -> set[int]:
        """Those of today's `steps` that are still there after the step `last`."""
        newest = max(steps, default=0)
        coming = {*self.dump.next_steps(newest, last), *self.eval.next_steps(newest, last)}
        return self.survivors([*steps, *coming]) - coming
