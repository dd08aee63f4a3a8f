"""The numbers that fix a dropout mask, as every device's kernel takes them."""


def threshold_and_scale(probability: float) -> tuple[int, float]:
    """The threshold is in units of 2**-24."""
    return round(probability * 2**24), 1 / (1 - probability) if probability < 1 else 0.0
