"""The numbers that fix a dropout mask, as every device's kernel takes them."""


def mask_arguments(probability: float, seed: int, layer: int) -> tuple[int, int, int, int, float]:
    """The seed's two words, the layer, the threshold in units of 2**-24, and the scale."""
    scale = 1 / (1 - probability) if probability < 1 else 0.0
    return seed % 2**32, seed // 2**32, layer, round(probability * 2**24), scale
