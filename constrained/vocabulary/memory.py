"""The one memory budget, for all that is learned about a vocabulary."""

MAX_BYTES = 512 << 20
ENTRY_BYTES = 500  # roughly, of a cache entry with the small objects that it keeps alive


class Memory:
    """Whatever adds to a cache adds to `used`. Once it `is_full`, all caches are dropped."""

    __slots__ = ("used",)

    def __init__(self) -> None:
        self.used = 0

    @property
    def is_full(self) -> bool:
        return self.used > MAX_BYTES
