"""What transformers knows of a model without its weights: its modules and its tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..storage.files import read_json

_TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.spm", "*.tiktoken")


def empty_model(folder: Path, trust_remote_code: bool) -> Any:
    """Build the language model of a folder's config.json, in float32, with no weights in memory."""
    _check_code(folder, trust_remote_code)
    # Only parameters go to the meta device. Buffers, such as RoPE's rates, are in no checkpoint.
    hook = nn.modules.module.register_module_parameter_registration_hook(_on_meta)
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        model = _builder(config).from_config(
            config,
            trust_remote_code=trust_remote_code,
            dtype=torch.float32,
            attn_implementation=None,  # a config could name a kernel to download and run
            experts_implementation="eager",  # plain products, whose inputs can be rounded
        )
    except Exception as error:  # a config's validators and a model's own code may raise anything
        raise ValueError(
            f"transformers {transformers.__version__} cannot build a language model from "
            f"{folder / 'config.json'}: {_first_lines(error)}"
        ) from None
    finally:
        hook.remove()
    return model.eval().requires_grad_(False)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    # With no files, transformers would make one that has no words.
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        raise FileNotFoundError(f"{folder} has no tokenizer; copy the model's tokenizer.json there")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        if "trust_remote_code" in str(error):
            raise _needs_trust(f"the tokenizer of {folder}") from None
        raise ValueError(f"cannot load the tokenizer of {folder}: {_first_lines(error)}") from None


def find_device(name: str) -> torch.device:
    kind, colon, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind not in ("gpu", "cuda") or (colon and not number.isdecimal()):
        raise ValueError(f"--device must be cpu, gpu, or one GPU as in gpu:1; got {name!r}")
    if (index := int(number or 0)) >= (count := torch.cuda.device_count()):
        raise ValueError(f"--device is {name}, but PyTorch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", index)


def _check_code(folder: Path, trust_remote_code: bool) -> None:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json, which names the architecture")
    fields = read_json(path)
    model_type = fields.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return
    if not fields.get("auto_map"):
        raise ValueError(
            f"{path} has the model_type {model_type!r}, an architecture that is unknown to "
            f"transformers {transformers.__version__}"
        )
    if not trust_remote_code:
        raise _needs_trust(f"the architecture {model_type!r} of {folder}")


def _builder(config: Any) -> Any:
    """A model that also takes images runs on text alone, but may have no class for that."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _needs_trust(what: str) -> ValueError:
    return ValueError(
        f"{what} is not in transformers, and brings its own code; if you trust that code, "
        "pass --trust-remote-code"
    )


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
    """A parameter that is registered again, as a tied one is, has to stay the same object."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _first_lines(error: Exception) -> str:
    """What follows them may be a list of every architecture."""
    return " ".join(str(error).strip().splitlines()[:2]).partition(" Model type should")[0]
