"""Which files make up a checkpoint, on the disk or on the hub."""

import re
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from ..storage.files import read_json

WEIGHT_SUFFIXES = (".safetensors", ".pdparams")
INDEX_SUFFIX = ".index.json"

_CONFIG = "config.json"
_COMPANIONS = (
    *("config.json", "*_config.json", "params.json", "configuration*.py", "modeling*.py"),
    *("tokenizer*", "tokenization*.py", "*processing*.py", "tekken.json", "*.model", "*.spm"),
    *("*.tiktoken", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "*LICEN[CS]E*", "*NOTICE*", "USE_POLICY*"),
    *("*_scale.json", "*_scales.json"),  # of the KV cache, or of activations
)
_USUAL_STEMS = ("model", "model_state")
_BESIDE_MODEL = ("adapter_", "consolidated")  # LoRA, and the same model under Mistral's names
DRAFTS = ("mtp", "draft", "eagle")  # subfolders with a model that guesses the next tokens
_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")


def companions(folder: Path) -> list[Path]:
    """Return the config, tokenizer and licence files."""
    return _files(folder, *_COMPANIONS)


def is_draft(folder: Path) -> bool:
    return folder.absolute().name in DRAFTS and (folder.absolute().parent / _CONFIG).exists()


def drafts(folder: Path) -> list[Path]:
    subfolders = (folder / name for name in DRAFTS)
    return [sub for sub in subfolders if is_draft(sub) and other_weight_files(sub, [])]


def config_file(folder: Path) -> Path:
    own = folder / _CONFIG
    return folder.absolute().parent / _CONFIG if not own.exists() and is_draft(folder) else own


def weight_files(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """Return the files of weights and, if there is an index, the file of each tensor."""
    for suffix in WEIGHT_SUFFIXES:
        if indexes := _preferred(folder, suffix + INDEX_SUFFIX):
            if len(indexes) > 1:
                raise ValueError(f"{folder} has several indexes; name one, such as {indexes[0]}")
            _check_index_is_current(indexes[0])
            return indexed_files(indexes[0])
        if files := _preferred(folder, suffix):
            _check_numbering(files)
            return files, {}
    raise FileNotFoundError(f"{folder} holds no .safetensors or .pdparams file")


def indexed_files(index: Path) -> tuple[list[Path], dict[str, Path]]:
    places = {name: index.parent / file for name, file in _weight_map(index).items()}
    files = sorted(set(places.values()))
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, but {index.name} lists it")
    return files, places


def other_weight_files(folder: Path, used: list[Path]) -> list[Path]:
    files = _files(folder, *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES))
    return [path for path in files if path not in used]


def left_behind(folder: Path, used: list[Path]) -> list[str]:
    """Name the files and folders that are neither weights nor among those `used`."""
    endings = *WEIGHT_SUFFIXES, INDEX_SUFFIX
    paths = set(folder.glob("[!.]*")) - set(used)
    return sorted(path.name for path in paths if not path.name.endswith(endings))


def is_one_of_several(file: Path) -> bool:
    match = _NUMBERED.fullmatch(file.name)
    return match is not None and int(match[4]) > 1


def locate(source: str) -> Path:
    """Return the path that `source` names, downloading it if it is a model on the hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.suffix in WEIGHT_SUFFIXES:
        raise FileNotFoundError(f"{source} does not exist")
    folder = _download(source, [*_COMPANIONS, f"*{INDEX_SUFFIX}"])
    for suffix in WEIGHT_SUFFIXES:
        indexes = _preferred(folder, suffix + INDEX_SUFFIX)
        _download(
            source, sorted({*_weight_map(indexes[0]).values()}) if indexes else [f"*{suffix}"]
        )
        if weights := _preferred(folder, suffix):
            # The hub's client warns if nothing matches, and most models have no draft.
            return _download(source, [weights[0].name, *(f"{d}/*" for d in DRAFTS)], "*/*/*")
    raise FileNotFoundError(f"{source} on the hub holds no .safetensors or .pdparams file")


def _download(name: str, patterns: list[str], ignored: str = "*/*") -> Path:
    import huggingface_hub  # slow to import, and only needed here

    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=patterns, ignore_patterns=ignored
        )
    except Exception as error:  # its errors and its HTTP library's have no common base
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} is not on the disk, and its download failed: {reason}") from None
    return Path(folder)


def _files(folder: Path, *patterns: str) -> list[Path]:
    # Unlike iterdir, glob takes a missing folder, which a download that matched nothing returns.
    visible = sorted(folder.glob("[!.]*"))
    paths = [path for path in visible if any(fnmatch(path.name, p) for p in patterns)]
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(
                f"{path} is a broken link to {path.readlink()}; "
                "to copy a folder out of the hub's cache, use `cp -rL`"
            )
    return [path for path in paths if path.is_file()]


def _preferred(folder: Path, ending: str) -> list[Path]:
    """Return the files with this ending, or only the model's if it has them, as loaders do."""
    files = _files(folder, f"*{ending}")
    usual = [path for path in files if path.name.removesuffix(ending) in _USUAL_STEMS]
    return usual or [path for path in files if not path.name.startswith(_BESIDE_MODEL)] or files


def _check_index_is_current(index: Path) -> None:
    """Saving a model as one file over its shards leaves their index, and loaders disagree on it."""
    single = index.with_name(index.name.removesuffix(INDEX_SUFFIX))
    if single.is_file() and single.name not in _weight_map(index).values():
        raise ValueError(
            f"{index} does not list {single.name} beside it, so the two may be different models; "
            "name the one to convert, or remove the other"
        )


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or {type(file) for file in weight_map.values()} != {str}:
        raise ValueError(f"{index} must have a weight_map from tensor names to file names")
    # By name, not by resolving it: the hub's cache is made of links that leave the folder.
    for file in set(weight_map.values()):
        path = PurePosixPath(file.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{index} points outside its folder, to {file}")
    return weight_map


def _check_numbering(files: list[Path]) -> None:
    """With no index, names like model-00001-of-00003 still show that a shard is missing."""
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for match in filter(None, (_NUMBERED.fullmatch(file.name) for file in files)):
        start, number, end, total = match.groups()
        series.setdefault((start, len(number), end, int(total)), set()).add(int(number))
    for (start, digits, end, total), numbers in series.items():
        first = min(*numbers, 1)
        if missing := set(range(first, first + total)) - numbers:
            name = f"{start}{min(missing):0{digits}}{end}"
            raise FileNotFoundError(f"{files[0].with_name(name)} is missing")
