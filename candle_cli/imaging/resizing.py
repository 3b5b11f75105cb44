"""The two ways in which an image comes to a model's working size."""

from candle_cli.imaging.images import Image, Size, resize, scaled_size, size_of


def to_working_size(image: Image, size: Size) -> Image:
    """For training, as in the paper: exactly `size`, turned upright for a portrait."""
    height, width = image.shape[:2]
    return resize(image, (min(size), max(size)) if height > width else (max(size), min(size)))


def overview_of(image: Image, size: Size) -> Image:
    """For inference: the image's own shape, with no more area than `size`. Never enlarged."""
    width, height = size_of(image)
    scale = min(
        1, (size[0] * size[1] / (width * height)) ** 0.5, 4 * max(size) / max(width, height)
    )
    return resize(image, scaled_size((width, height), scale))
