"""Data sets of the Hugging Face hub, as the Arrow files that its `datasets` keeps in its cache."""

from pathlib import Path

from bytelatent.core.errors import UserError

ROOT = "hf://datasets"
HELD_OUT = ("validation", "valid", "val", "dev", "test")


def fetch(name: str) -> tuple[list[Path], list[Path]]:
    """The files for training and for validation, of `owner/set` or `owner/set/subset`."""
    import datasets

    owner, _, rest = name.partition("/")
    data_set, _, subset = rest.partition("/")
    try:
        splits = datasets.load_dataset(f"{owner}/{data_set}".rstrip("/"), subset or None)
    except Exception as error:  # of the network, the hub or the disk
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"The source {name} is not a file or folder here, and the Hugging Face hub did not "
            f"supply it ({type(error).__name__}: {cause}). Check the name and log in if it is "
            "gated, or set data.root_dir and data.sources to local files."
        ) from None

    def files_of(*beginnings: str) -> list[Path]:
        named = (split for word in beginnings for split in splits if split.split("_")[0] == word)
        split = next(named, None)
        return [Path(each["filename"]) for each in splits[split].cache_files] if split else []

    if not (training := files_of("train")):
        raise UserError(f"The data set {name} has no train split, only {', '.join(splits)}.")
    return training, files_of(*HELD_OUT)
