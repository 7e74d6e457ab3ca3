"""Turns a translation into the text of an experiment file, and checks that it loads."""

import tempfile
import textwrap
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from bytelatent.config.compose import load_config
from bytelatent.config.experiment_files import escaped
from bytelatent.config.keys import defaults, free_mapping_of
from bytelatent.config.layouts import arrange
from bytelatent.config.schema import GROUPS, RunConfig
from bytelatent.convert.translation import Translation, Values
from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves, merged_at, replaced_at


def differences(t: Translation) -> Values:
    """Our values that a file must state, by their dotted keys."""
    usual = leaves(defaults(RunConfig))
    del usual["data.add_bos"]  # init_from decides it, unless the file does
    for group in t.presets:  # whose values may not be the schema's
        usual = {key: value for key, value in usual.items() if not key.startswith(f"{group}.")}
    return {key: value for key, value in t.ours.items() if usual.get(key, ...) != value}


def attached_files(t: Translation, out: Path) -> dict[str, Path]:
    """Our key -> where its file goes. A path is absolute, since a run may start anywhere."""
    return {
        key: out.absolute().with_name(out.stem + attachment.ending)
        for key, attachment in t.attachments.items()
        if key == "plugins" or key not in t.overrides
    }


def settings_of(t: Translation, out: Path) -> Values:
    """Nested, in the schema's order, with the user's overrides on top. `out` is to hold them."""
    choices = {key: name for key, name in t.overrides.items() if _is_a_choice(key, name)}
    ours = differences(t)
    for group in choices:  # its values would hide the choice, but the job's size stays
        hiding = "launcher.name" if group == "launcher" else f"{group}."
        ours = {key: value for key, value in ours.items() if not key.startswith(hiding)}
    if "steps" in t.overrides:
        ours.pop("epochs", None)
    if "data.sources" in t.overrides and ours.get("data.root_dir", "").startswith("hf://"):
        del ours["data.root_dir"]
    values: Values = {}
    for key, value in [*ours.items(), *t.overrides.items()]:
        if key not in choices:
            values = _with(values, key, value)
    for key, path in attached_files(t, out).items():
        named = [str(path), *values.get(key, [])] if key == "plugins" else str(path)
        values = _with(values, key, named)
    presets = [{f"override /{group}": name} for group, name in (t.presets | choices).items()]
    order = list(RunConfig.model_fields)
    values = dict(sorted(values.items(), key=lambda item: order.index(item[0])))
    return {"defaults": [*presets, "_self_"]} | values


def _is_a_choice(key: str, value: Any) -> bool:
    return key in GROUPS and isinstance(value, str)


def _with(values: Values, key: str, value: Any) -> Values:
    mapping = free_mapping_of(RunConfig, key)
    has_dotted_names = mapping and not mapping.endswith("options")  # as a source's may be
    path = key.split(".", mapping.count(".") + 1 if mapping and has_dotted_names else -1)
    # A whole mix replaces the recipe's, as on the command line of apps.train.
    return (replaced_at if key == mapping else merged_at)(values, path, value)


def to_text(settings: Values, comments: list[str]) -> str:
    lines = [f"# {line}\n" for comment in comments for line in textwrap.wrap(comment, 98)]
    return "".join(lines) + OmegaConf.to_yaml(escaped(settings))


def check(t: Translation) -> list[str]:
    """Raises if the file would not load. A layout can be mended later, so it only gets a note."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "converted.yaml")
        settings = settings_of(t, draft)
        for key, path in attached_files(t, draft).items():
            path.write_text(t.attachments[key].text, encoding="utf-8")
        # Without init_from, whose files may be out of reach.
        draft.write_text(to_text(settings | {"init_from": None}, []), encoding="utf-8")
        config = load_config([f"+experiment={draft}"])
    if config.model.family or not settings.get("init_from") or "dim" in settings.get("model", {}):
        try:
            arrange(config, config.launcher.ranks)
        except UserError as error:
            return [
                f"The layout must change before this runs. {'; '.join(str(error).splitlines())}"
            ]
    return []
