"""The `README.md` of an export, which the Hugging Face Hub shows as its model card."""

import json
from typing import Any

import yaml

from pipeline.core.readiness import Progress, untrained_parts
from pipeline.models.common.saved_model import SavedModel


def model_card(model: SavedModel, facts: dict[str, Any], progress: Progress | None = None) -> str:
    """`facts` are what its checkpoint says of the training. They name no path, as the card may be published."""
    spec, task = model.spec, model.spec.task and model.spec.task.config.name
    header = {"library_name": "vidlang", "tags": ["video-language", spec.architecture, *filter(None, [task])]}
    described = {
        "architecture": spec.architecture,
        "parameters": sum(tensor.numel() for tensor in model.weights.values()),
        "text weights": spec.model.text_weights,
        "text tower": spec.tower and spec.tower.weights,
        "video input": str(spec.extractor),
        "includes that extractor": spec.has_backbone,
        "rows a second": spec.video.rate,
        "rows of a clip at most": spec.video.max_frames,
        "tokens of a text at most": spec.data.max_tokens,
        **facts,
        "parts that never trained": untrained_parts(model.weights) or None,
    }
    use = {
        "captioning": 'print(model.caption("clip.mp4"))',
        "retrieval": 'print(model.search("a dog runs", "videos/"))',
    }.get(task or "retrieval", f'print(pipeline.evaluate("{task}", "THIS_MODEL", "shards/").scores)')
    # Indented, so that names from a user's files are shown as text.
    listing = "".join(f"    {name}: {json.dumps(value)}\n" for name, value in described.items() if value is not None)
    cautions = "".join(f"**This model {caution}.**\n\n" for caution in (progress.cautions if progress else ()))
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# A video-language model, {f'fine-tuned for {task}' if task else 'pre-trained'}\n\n{cautions}{listing}\n"
        "## Use\n\nWith vidlang installed, and this folder or repository in place of `THIS_MODEL`:\n\n"
        f'```python\nimport pipeline\n\nmodel = pipeline.load("THIS_MODEL")\n{use}\n```\n\n'
        "## Before you publish it\n\n"
        "Describe its training data and add a licence: vidlang knows neither. Any validation scores above were seen "
        "during training, so they flatter it.\n"
    )
