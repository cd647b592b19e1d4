"""Small datasets and splits, and ways to damage them."""

from nawah_lib.bins import SplitOptions, split_dataset
from nawah_lib.bins.records import Provenance, write_provenance
from tests.bins.megatron_oracle import build


def dataset(prefix, start=0, sidecar=True):
    build(prefix, [[[start + n, 2]] for n in range(8)])
    if sidecar:
        write_provenance(prefix, Provenance(16, "abc"))
    return prefix


def split(prefix, folder, **options):
    return [folder / one.name for one in split_dataset(prefix, folder, SplitOptions(**options))]


def flip(file, place=0):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)
    return bytes(data)
