"""A folder of captioned pictures, as kohya's trainers and the datasets library lay one out."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from fewstep.errors import RequestError

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")
LISTING = "metadata.jsonl"


class Example(NamedTuple):
    prompt: str
    picture: Path | None  # None: the teacher makes one


class _Line(msgspec.Struct):
    file_name: str
    text: str


def read_captioned(folder: Path) -> list[Example]:
    """Pair each picture under a folder with its line of `metadata.jsonl`, or else with the `.txt` file beside it."""
    pictures = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not pictures:
        raise RequestError(f"{folder} is not a folder with pictures. Give one that has {', '.join(SUFFIXES)} files.")
    listed = _read_listing(folder) if (folder / LISTING).exists() else {}
    if absent := listed.keys() - set(pictures):
        raise RequestError(f"{folder / LISTING} names {min(absent)}, which is not a picture there. Correct that line.")
    examples = []
    for picture in pictures:
        if picture not in listed and not picture.with_suffix(".txt").is_file():
            raise RequestError(f"{picture} has no caption. Write one in {picture.stem}.txt beside it, or in {LISTING}.")
        caption = listed[picture] if picture in listed else _read_text(picture.with_suffix(".txt"))
        examples.append(Example(caption.strip(), picture))
    return examples


def _read_listing(folder: Path) -> dict[Path, str]:
    try:
        lines = msgspec.json.Decoder(_Line).decode_lines(_read_text(folder / LISTING))
    except msgspec.DecodeError as error:
        raise RequestError(
            f'{folder / LISTING} cannot be read: {error}. Each line is {{"file_name": "a.png", "text": "a caption"}}.'
        ) from error
    return {folder / line.file_name: line.text for line in lines}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} cannot be read: {error}. Save it as UTF-8.") from error
