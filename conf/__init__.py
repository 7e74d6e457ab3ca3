"""Hydra's config groups. An install holds this folder as `bytelatent.conf`."""
