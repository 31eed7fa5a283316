"""Run a model that `mmground export` wrote, with only onnxruntime, tokenizers, numpy and Pillow.

    python ground.py EXPORT_FOLDER IMAGE TEXT [TEXT ...]

It prints a JSON line for each text, with the boxes in the image's pixels, best first.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tokenizers import Tokenizer


def resample(image: Image.Image, size: tuple[int, int], how: dict[str, Any]) -> np.ndarray:
    """Resize as the model's pipeline does. OpenCV's area and bilinear modes are not Pillow's `resize`."""
    if how["interpolation"] == "area":
        pixels = np.asarray(image, np.float32)
        for old, new in zip(image.size[::-1], size[::-1], strict=True):
            edges = np.arange(new + 1)[:, None] * old / new
            shares = np.diff((edges - np.arange(old)).clip(0, 1), axis=0) * new / old
            pixels = np.tensordot(shares.astype(np.float32), pixels, 1).swapaxes(0, 1)
        return pixels.round()
    mode = Image.Resampling[how["interpolation"].upper()]
    if how["backend"] == "pillow":
        return np.asarray(image.resize(size, mode))
    return np.asarray(image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), mode))


def prepare(image: Image.Image, settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (1, 3, H, W) input, and the (x, y) scale and offset of the image in it."""
    how, size, offset = settings["resize"], np.array(image.size), np.zeros(2, int)
    pixels, new = np.asarray(image), size
    if how is not None:
        new, factor = np.array(how["size"]), min(np.sort(how["size"]) / np.sort(size))
        if how["mode"] == "grid":
            new = np.maximum(how["min_short_side"], how["step"] * np.floor(new * size / size.max() / how["step"] + 0.5))
        elif how["mode"] != "stretch":
            new = np.maximum(1, np.floor(size * factor + 0.5) if how["mode"] == "fit" else np.round(size * factor))
        width, height = map(int, new)
        pixels = resample(image, (width, height), how)
        if how["mode"] == "letterbox":
            left, top = offset = (np.array(how["size"]) - (width, height)) // 2
            canvas = np.full((*how["size"], 3), how["fill"], np.float32)
            canvas[top : top + height, left : left + width] = pixels
            pixels = canvas
    pixels = pixels if settings["channel_order"] == "rgb" else pixels[..., ::-1]
    pixels = ((pixels - np.array(settings["mean"])) / settings["std"]).astype(np.float32)
    return pixels.transpose(2, 0, 1)[None], new / size, offset


def whole_words(text: str, offsets: np.ndarray) -> str:
    """The words of the text that the tokens at these (start, end) offsets touch."""
    spans: list[list[int]] = []
    for word in re.finditer(r"[^\W_]+|\S", text):
        if ((offsets[:, 0] < word.end()) & (offsets[:, 1] > word.start())).any():
            follows = spans and not text[spans[-1][1] : word.start()].strip()
            spans.append([spans.pop()[0] if follows else word.start(), word.end()])
    return " ".join(text[start:end] for start, end in spans)


def ground(folder: Path, image: Image.Image, texts: list[str]) -> list[list[dict[str, Any]]]:
    """Every prediction for each text. The image is encoded once for all of them."""
    settings = json.loads((folder / "preprocessing.json").read_text("utf-8"))
    if settings.get("fixed_texts"):
        raise ValueError(f"{folder} has fixed classes, and reads no text")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # a typed "[SEP]" is text
    encodings = tokenizer.encode_batch(texts)
    is_word = np.array([[bool(t[a:b].strip()) for a, b in e.offsets] for t, e in zip(texts, encodings, strict=True)])
    if not is_word.any(1).all() or is_word.shape[1] > settings["max_tokens"] or any(e.overflowing for e in encodings):
        raise ValueError(f"a text is blank, or longer than {settings['max_tokens']} tokens")
    pixels, scale, offset = prepare(image, settings)
    inputs = {
        "pixels": pixels,
        "image_index": np.zeros(len(texts), np.int64),
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "is_token": np.array([encoding.attention_mask for encoding in encodings], bool),
        "is_word": is_word,
    }
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
    outputs = dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
    corners = outputs["boxes"].reshape(len(texts), -1, 2, 2) * pixels.shape[:1:-1]
    boxes = ((corners - offset) / scale).clip(0, image.size).reshape(len(texts), -1, 4)
    results = []
    for row, (text, scores) in enumerate(zip(texts, outputs["scores"], strict=True)):
        phrases = [text] * len(scores)  # ReSC grounds the whole text
        if "in_phrase" in outputs:
            phrases = [whole_words(text, np.array(encodings[row].offsets)[mask]) for mask in outputs["in_phrase"][row]]
        if "is_subject" in outputs:  # the wearer in "blue shirt" has no words of its own
            scores = scores * (outputs["token_probabilities"][row, :, 0] < scores / 2)
        order = np.argsort(-scores, kind="stable")
        results.append(
            [{"box": boxes[row, n].tolist(), "score": float(scores[n]), "phrase": phrases[n]} for n in order]
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("texts", nargs="+")
    args = parser.parse_args()
    try:
        image = Image.open(args.image)
        if image.mode.startswith(("I", "F")) or re.search(";16[BLN]", str(image.tile)):
            raise ValueError(f"{args.image} has more than 8 bits a channel")
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise ValueError(f"{args.image} has several pages")
        ImageOps.exif_transpose(image, in_place=True)
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        results = ground(args.folder, on_white.convert("RGB"), args.texts)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    for text, predictions in zip(args.texts, results, strict=True):
        print(json.dumps({"text": text, "predictions": predictions}))


if __name__ == "__main__":
    main()
