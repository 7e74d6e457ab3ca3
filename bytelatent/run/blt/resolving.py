"""A BLT's entropy model and threshold, as far as they are settled before it starts."""

from collections.abc import Mapping
from typing import Any

from bytelatent.config.layouts import changed
from bytelatent.core.built_ins import RESOLVERS
from bytelatent.core.errors import UserError
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.run.blt.entropy_models import locate_entropy_model, with_sizes_of
from bytelatent.run.preflight import Preflight


@RESOLVERS.register("blt")
def with_known_patcher(run: Preflight) -> Preflight:
    model, entropy_model = run.manifest.model, run.config.patching.entropy_model
    assert model.blt is not None
    patcher = model.blt.patcher
    earlier = run.saved.model.blt if run.saved else None
    prepared = run.corpus.marker

    if entropy_model and earlier:
        model = changed(model, {"blt.entropy": earlier.entropy})
    elif entropy_model:
        model = with_sizes_of(locate_entropy_model(entropy_model), model)

    threshold = patcher.threshold
    if patcher.needs_entropies and threshold is None:
        if earlier:
            threshold = earlier.patcher.threshold
        elif prepared:
            threshold = prepared["threshold"]
        model = changed(model, {"blt.patcher.threshold": threshold})

    if prepared:
        _check_patched_alike(patcher, threshold, prepared)
        if prepared["entropy_model"] and not (run.saved or run.config.init_from or entropy_model):
            raise UserError("The sources are patched. Set patching.entropy_model to their model.")
    return run.with_manifest(model=model)


def _check_patched_alike(
    asked: PatcherConfig, threshold: float | None, prepared: Mapping[str, Any]
) -> None:
    is_calibrated = asked.threshold is None
    for key, value in changed(asked, {"threshold": threshold}):
        # The size of patches matters only where the threshold is found from it.
        if prepared[key] != value and (key != "patch_size" or is_calibrated):
            raise UserError(
                f"The sources were patched with patcher.{key}={prepared[key]}, and this run "
                f"has {value}. Prepare them again with that, or from scratch set "
                f"model.blt.patcher.{key} to match."
            )
