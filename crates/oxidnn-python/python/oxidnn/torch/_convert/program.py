"""Models that were saved in format 1 name this class. `swap` drops its instances."""


class Programs:
    """It was saved without any state."""
