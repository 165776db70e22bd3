"""The largest inputs that the experiments take. Each is checked before memory is allocated."""

from keras_ssm import checks

MOST_BYTES = 4 << 30
MOST_TABLE_BYTES = 1 << 29
MOST_CLASSES = 10_000
_MOST = {
    "depth": 1202,
    "epochs": 100_000,
    "image_size": 2048,
    "seeds": 1000,
    "steps": 100_000,
}


def count(name: str, value: int, least: int = 1) -> int:
    """Return `value` if it is a whole number from `least` to the limit for `name`."""
    if checks.integer(name, value, least) > _MOST[name]:
        checks.refuse(name, value, f"at most {_MOST[name]:,}")
    return int(value)


def memory(what: object, size: int, remedy: str, most: int | None = None) -> None:
    """Refuse `size` bytes if they are more than `most`, which defaults to `MOST_BYTES`."""
    if size > (most := most or MOST_BYTES):
        raise ValueError(
            f"{what} takes {size / 2**30:,.1f} GiB, and the limit is {most / 2**30:g} GiB. {remedy}"
        )
