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
