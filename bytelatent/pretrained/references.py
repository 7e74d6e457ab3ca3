"""The model that a run is to stay close to."""

from dataclasses import replace

from bytelatent.checkpoint.store import Manifest
from bytelatent.models.lora.config import LoraConfig
from bytelatent.pretrained.adapters import Adapters, quantized_weights
from bytelatent.pretrained.locate import find_origin


def reference_of(manifest: Manifest) -> Adapters:
    """Under QLoRA its base is quantized as the policy's is, so that the two start equal."""
    assert manifest.reference is not None
    config, model = manifest.config, manifest.model.model_copy(update={"heads": "vocabulary"})
    lora, named = LoraConfig.model_validate(config["lora"]), config["objective"]["reference"]
    key = "objective.reference" if named else "lora.load" if lora.load else "init_from"
    stored = find_origin(manifest.reference, model, named or lora.load or config["init_from"], key)
    adapters = Adapters(model, stored, {}, {}, {})
    if lora.quantize and lora.load and not named and stored.open_adapters:
        adapters = stored.open_adapters()
    return replace(adapters, model=model, quantized=quantized_weights(model, lora))
