"""A shuffle that is computed for one index at a time, so that no corpus is too large for it."""

_ROUNDS = 6
_WORD = 2**64 - 1


def permute(index: int, size: int, seed: int) -> int:
    """Where `index` goes in the seed's permutation of range(size). Saved runs rely on it."""
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Repeating it leads back into the range.
    while True:
        left, right = index >> half_bits, index & half_mask
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (_scramble(seed + (right * _ROUNDS + round_)) & half_mask)
        index = left << half_bits | right
        if index < size:
            return index


def _scramble(value: int) -> int:
    """SplitMix64."""
    value = value * 0x9E3779B97F4A7C15 & _WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31
