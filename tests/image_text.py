"""A real but tiny CLIP that knows six colours, and videos of scenes in those colours."""

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers, processors

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "pink": (1, 0, 1)}
COLOURS["cyan"] = (0, 1, 1)
FPS, SIDE = 10, 48


def scene(colour, seconds, seed):
    """Blotches that drift, so that no two scenes are copies of each other."""
    rng, count = np.random.default_rng(seed), round(seconds * FPS)
    knots = torch.from_numpy(rng.random((1, 1, 2 + int(seconds), 6, 6)))
    light = F.interpolate(knots, (count, SIDE, SIDE), mode="trilinear")[0, 0, ..., None].numpy()
    return np.uint8(40 + 200 * light * np.array(COLOURS[colour]))


def write_clip_model(folder, steps=60, width=16):
    import transformers

    words = {word: number for number, word in enumerate(["<pad>", "<unk>", "a", "<end>", "scene", *COLOURS])}
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.CLIPConfig(
        text_config=sizes | ids | {"max_position_embeddings": 16},
        vision_config=sizes | {"image_size": SIDE, "patch_size": 16},
        projection_dim=width,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.CLIPModel(config)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE)
    texts = tokenizer([f"a {colour} scene" for colour in COLOURS], return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        frames = [scene(colour, 0.1, [step, n])[0] for n, colour in enumerate(COLOURS)]
        pixels = processor(frames, return_tensors="pt").pixel_values
        optimizer.zero_grad()
        model(texts, pixels, return_loss=True).loss.backward()
        optimizer.step()
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def write_text_model(folder, words=("a", "scene", *COLOURS), model=None):
    """By default a tiny BERT with random weights. Returns the ids of its words."""
    import transformers

    ids = {word: number for number, word in enumerate(dict.fromkeys(["<end>", "<unk>", *words]))}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.BertConfig(**sizes, vocab_size=len(ids), max_position_embeddings=32)
        (model or transformers.BertModel(config, add_pooling_layer=False)).eval().save_pretrained(folder)
    return ids
