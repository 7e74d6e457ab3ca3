"""Seeds that depend on what they are for, never on the rank or on the order of calls."""

import hashlib

# The purpose of the noise that blocks draw for each token. It is named after its first use.
TOKEN_NOISE = "routing"


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed for one purpose. Saved runs rely on these values: never change them."""
    key = "\0".join(map(str, (seed, *purpose))).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1
