"""Dense captions worded from detected regions."""

from datamodules.shards.format.manifest import NO_WEIGHTS, Extractor
from pipeline.streams.colour_regions import COLOUR_REGIONS
from pipeline.streams.detected import Regions

BACKGROUND = "background"
"""The class that a detector gives to a region that holds no object."""

_PLACES = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the middle", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)
_SMALL_AREA, _LARGE_AREA, _WHOLE_AREA = 0.03, 0.4, 0.9
_LEAST_PROBABILITY = 0.5


def describe_regions(regions: Regions, detector: Extractor) -> list[str]:
    """A distinct phrase, such as "a small dog on the left", for each region that the detector is sure of."""
    phrases = []
    for (left, top, right, bottom, area), classes in zip(regions.boxes, regions.classes, strict=True):
        name = detector.class_names[classes.argmax()]
        if name == BACKGROUND or classes.max() < _LEAST_PROBABILITY:
            continue
        size = "small " if area < _SMALL_AREA else "large " if area > _LARGE_AREA else ""
        place = _PLACES[min(2, int(1.5 * (top + bottom)))][min(2, int(1.5 * (left + right)))]
        if detector.name != COLOUR_REGIONS.name:
            phrase = f"{size}{name} {place}"
        else:
            phrase = f"{name} background" if area > _WHOLE_AREA else f"{size}{name} shape {place}"
        phrases.append(f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}")
    return list(dict.fromkeys(phrases))


def wording_extractor(detector: Extractor) -> Extractor:
    """The record of captions that are worded from this detector's regions."""
    weights = detector.name if detector.weights == NO_WEIGHTS else detector.weights
    return Extractor("detections", weights, 0, detector.rate, detector.size, detector.window, "dense_captions")
