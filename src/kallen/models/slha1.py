"""Converts the sfermion blocks of SLHA 1 (hep-ph/0311123) to those of SLHA 2 (arXiv 0801.0045)."""

from collections.abc import Collection

from kallen.models.slha import EntryKey

_SFERMION_MIXINGS = {"usqmix": "stopmix", "dsqmix": "sbotmix", "selmix": "staumix"}
_TRILINEAR_BLOCKS = {"tu": ("au", "yu"), "td": ("ad", "yd"), "te": ("ae", "ye")}
_FIRST_SOFT_MASS_INDICES = {"msl2": 31, "mse2": 34, "msq2": 41, "msu2": 44, "msd2": 47}
_UNIT_MATRICES = ("snumix", "upmns", "vckm")
_THIRD_GENERATION_INDICES = {1: 3, 2: 6}


def convert_to_slha2(entries: dict[EntryKey, float], model_keys: Collection[EntryKey]) -> dict[EntryKey, float]:
    """Return `entries` with the blocks that the model has in place of their SLHA 1 equivalents.

    The first two generations do not mix, T = A · Y, and each soft mass of MSOFT is squared.
    """
    entries, card_blocks = dict(entries), {key.block for key in entries}
    missing_blocks = {key.block for key in model_keys} - card_blocks
    if "fralpha" in missing_blocks and EntryKey("alpha", ()) in entries:
        entries[EntryKey("fralpha", (1,))] = entries.pop(EntryKey("alpha", ()))
    if "usqmix" not in missing_blocks or "stopmix" not in card_blocks:
        return entries
    converted = {EntryKey(block, (i, i)): 1.0 for block in _UNIT_MATRICES for i in (1, 2, 3)}
    for block, old_block in _SFERMION_MIXINGS.items():
        converted |= {EntryKey(block, (i, i)): 1.0 for i in (1, 2, 4, 5)}
        for old_row, row in _THIRD_GENERATION_INDICES.items():
            for old_column, column in _THIRD_GENERATION_INDICES.items():
                old_key = EntryKey(old_block, (old_row, old_column))
                converted[EntryKey(block, (row, column))] = entries.pop(old_key, float(row == column))
    for index in range(3):
        diagonal = (index + 1, index + 1)
        for block, (a_block, y_block) in _TRILINEAR_BLOCKS.items():
            yukawa = entries.get(EntryKey(y_block, diagonal), 0.0)
            converted[EntryKey(block, diagonal)] = entries.pop(EntryKey(a_block, diagonal), 0.0) * yukawa
        for block, first_index in _FIRST_SOFT_MASS_INDICES.items():
            if (mass := entries.pop(EntryKey("msoft", (first_index + index,)), None)) is not None:
                converted[EntryKey(block, diagonal)] = mass * abs(mass)
    return entries | {key: value for key, value in converted.items() if key.block in missing_blocks}
