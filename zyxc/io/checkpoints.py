"""Finding all the tensors of a checkpoint, which may be one file, shards or a folder."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from msgspec import Struct

from zyxc.errors import FormatError
from zyxc.files import decode_text
from zyxc.io.formats import FORMAT_KEY, VERSION_KEY
from zyxc.io.sources import FileTensor, Source
from zyxc.serialization import Text, loads

_INDEX_SUFFIX = ".index.json"
# As both huggingface_hub and llama.cpp name them: model-00001-of-00003.safetensors.
_SHARD = re.compile(r"(?P<start>.*)-(?P<number>\d{5})-of-(?P<total>\d{5})(?P<end>\.\w+)")


class _Index(Struct):
    weight_map: dict[Text, Text]  # the shard of each tensor
    metadata: object = None


def tensors_in(path: Path) -> dict[str, FileTensor]:
    if path.is_dir():
        path = _checkpoint_in(path)
        if path.suffix == ".safetensors" and _SHARD.fullmatch(path.name):
            return _joined([_shard(each, path) for each in _siblings(path)])
    if path.match("*index*.json"):
        return _indexed(path)
    source = Source(path)
    # A shard of safetensors does not know that it is one, but a part of a GGUF file does.
    return _joined(_parts(source) if source.contents.split.total > 1 else [source])


def _checkpoint_in(folder: Path) -> Path:
    """The index, or else the weight file or its first shard."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if found := {name for name in names if name.endswith(f".safetensors{_INDEX_SUFFIX}")}:
        found |= names & {name.removesuffix(_INDEX_SUFFIX) for name in found}
    else:
        weights = (name for name in names if name.endswith((".safetensors", ".gguf")))
        found = {_SHARD.sub(r"\g<start>-00001-of-\g<total>\g<end>", name) for name in weights}
    if len(found) != 1:
        held = f"several checkpoints: {', '.join(sorted(found)[:8])}"
        raise FormatError(
            f"cannot load {folder}: it holds {held if found else 'no safetensors or GGUF file'}; "
            "give the path of the file to load"
        )
    return folder / found.pop()


def _siblings(path: Path) -> list[Path]:
    """All the shards that the name of one speaks of."""
    if not (name := _SHARD.fullmatch(path.name)):
        return [path]
    numbers = range(1, max(int(name["total"]), 1) + 1)
    return [
        path.with_name(f"{name['start']}-{number:05}-of-{name['total']}{name['end']}")
        for number in numbers
    ]


def _shard(path: Path, of: Path) -> Source:
    try:
        return Source(path)
    except FileNotFoundError:
        raise FormatError(f"cannot load {of}: the shard {path} is missing; download it") from None


def _parts(source: Source) -> list[Source]:
    path, total = source.path, source.contents.split.total
    parts = [source if each == path else _shard(each, path) for each in _siblings(path)]
    if [part.contents.split for part in parts] != [(number, total) for number in range(total)]:
        raise FormatError(
            f"cannot load {path}: it is one of {total} parts, but they are not all beside it "
            f"under their own names, such as model-00001-of-{total:05}.gguf; rename them"
        )
    return parts


def _joined(sources: list[Source]) -> dict[str, FileTensor]:
    tensors: dict[str, FileTensor] = {}
    for source in sources:
        for name, tensor in source.tensors().items():
            if (other := tensors.setdefault(name, tensor).source) is not source:
                raise FormatError(
                    f"both {other.path} and {source.path} hold {name!r}, so they are not shards "
                    "of one checkpoint; load them one by one"
                )
    for source in sources:
        tensors = _with_ties(tensors, source.contents.metadata)
    return tensors


def _indexed(path: Path) -> dict[str, FileTensor]:
    text = decode_text(path.read_bytes(), path)
    try:
        index = loads(text, _Index)
        files = {name: _file_name(name, file) for name, file in index.weight_map.items()}
    except FormatError as error:
        raise FormatError(
            f"cannot load {path}: it is no index of shards ({error}); save or download it again"
        ) from None
    shards = {file: _shard(path.parent / file, path) for file in dict.fromkeys(files.values())}
    tensors = _joined(list(shards.values()))
    if absent := next((name for name in files if name not in tensors), None):
        raise FormatError(
            f"cannot load {path}: it lists {absent!r}, but {files[absent]} does not hold it; "
            "save or download the index and its shards again"
        )
    return _with_ties(tensors, index.metadata if isinstance(index.metadata, dict) else {})


def _file_name(tensor: str, file: str) -> str:
    name = PurePosixPath(file)
    if not name.parts or name.is_absolute() or ".." in name.parts or "\0" in file:
        raise FormatError(f"the shard of {tensor[:60]!r} must be a file in the index's folder")
    return str(name)


def _with_ties(
    tensors: dict[str, FileTensor], metadata: Mapping[str, object]
) -> dict[str, FileTensor]:
    """PyTorch's savers store tied weights once, and map each dropped name to the one they kept."""
    return tensors | {
        dropped: tensors[kept]
        for dropped, kept in metadata.items()
        if isinstance(kept, str) and kept in tensors and dropped not in tensors
        if dropped not in (FORMAT_KEY, VERSION_KEY)
    }
