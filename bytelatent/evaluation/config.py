"""The `eval` group."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt, field_validator

from bytelatent.core.schema import Section
from bytelatent.generation.config import GeneratorConfig

TaskSpec = str | dict[str, Any]


class HarnessConfig(Section):
    tasks: list[TaskSpec] = []
    """lm-eval's tasks, groups or tags: names, task files, or {task: name, <settings to change>}."""
    limit: PositiveInt | None = None
    """Documents per task. Unset, all."""
    num_fewshot: NonNegativeInt | None = None
    """Examples before each question, for tasks that are not given their own number here."""
    include_path: str | None = None
    """A folder of your own task files, which can then be named in tasks."""
    apply_chat_template: bool = False
    """Ask through the tokenizer's chat template, with each example as an exchange of its own."""
    confirm_run_unsafe_code: bool = False
    """Allow tasks that run the code which the model writes, such as humaneval. No sandbox."""

    @field_validator("tasks")
    @classmethod
    def _check_names(cls, tasks: list[TaskSpec]) -> list[TaskSpec]:
        for task in tasks:
            if isinstance(task, dict) and not isinstance(task.get("task"), str):
                raise ValueError(f"eval.harness.tasks: {task} has no name. Add task: <name> to it.")
        names = [task if isinstance(task, str) else task["task"] for task in tasks]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"eval.harness.tasks names {twice[0]} twice. Take one away.")
        return tasks


class ValidationConfig(Section):
    max_steps: PositiveInt | None = None
    """Held-out documents per source, over all ranks. Unset, all."""


class EvalConfig(Section):
    enabled: bool = True
    """false, which is what eval=none sets, turns off all evaluation during training."""
    harness: HarnessConfig = HarnessConfig()
    validation: ValidationConfig | None = ValidationConfig()
    """Loss and bits per byte on each source's held-out documents. null turns it off."""
    generator: GeneratorConfig = GeneratorConfig()
    data_dir: str | None = None
    """<dir>/<task>/<split>.jsonl stands in for a task's hub data."""
    prompts: list[str] = []
    """Each evaluation samples a continuation of these, into samples.jsonl."""
    timeout_minutes: PositiveInt = 240
    """Time limit of an asynchronous evaluation."""

    @property
    def validates(self) -> bool:
        return self.enabled and self.validation is not None
