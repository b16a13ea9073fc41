"""Builds a transformers model whose weights are still in their files."""

import copy
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .errors import Refusal
from .weights import Deferred, stored

# In order of preference, for a config that names no class that generates text.
AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModelForImageTextToText")


@dataclass(frozen=True)
class Tokens:
    """What the model is fed. Each list has an entry `[B, T]` for each stack."""

    ids: list[Tensor]
    live: list[Tensor]
    # The model is given no position_ids. Otherwise it gets those of `generate`.
    own_positions: bool = False


class Checkpoint:
    """A model's folder. `source` and `revision` say where a repository's own code is found.

    `overrides` has the tensors that difftest dequantises, and `None` for those that they replace.
    """

    def __init__(
        self,
        folder: str,
        files: list[str],
        source: str,
        revision: str | None,
        trust: bool,
        overrides: dict[str, Tensor | None] | None = None,
    ) -> None:
        stated = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))
        kind, own_code = stated.get("model_type"), stated.get("auto_map") or {}
        is_known = kind in transformers.CONFIG_MAPPING
        if not is_known and not own_code:
            raise Refusal(
                f"transformers {transformers.__version__} does not know the model type {kind!r}: "
                "upgrade it with `pip install -U transformers`, or set DIFFTEST_PYTHON to an "
                "interpreter that has a newer one"
            )
        if not is_known and not trust:
            raise Refusal(
                f"transformers {transformers.__version__} does not know the model type {kind!r}, "
                "and the repository has code of its own for it: read that code and pass "
                "--trust-remote-code, or upgrade transformers"
            )
        remote = {"revision": revision} if trust and own_code else None
        self.config = transformers.AutoConfig.from_pretrained(
            source if remote else folder, trust_remote_code=bool(remote), **remote or {}
        )
        named = next((own_code[x] for x in AUTO_CLASSES if x in own_code), None)
        self.kind: Any = (
            get_class_from_dynamic_module(named, source, **remote)
            if remote and named
            else _class_of(self.config)
        )
        if self.kind.config_class is self.config.sub_configs.get("text_config", False):
            self.config = self.config.text_config
        for part in (self.config, self.config.get_text_config()):
            vars(part).pop("quantization_config", None)
        self._files, self._overrides = [Path(folder, file) for file in files], overrides or {}

    def changed(self, change: str) -> Any:
        """The config with the settings of a JSON object. It must call for the same weights."""
        config = copy.deepcopy(self.config)
        for part in {id(x): x for x in (config, config.get_text_config(decoder=True))}.values():
            part.update({k: x for k, x in json.loads(change).items() if hasattr(part, k)})
        with torch.device("meta"):
            usual, other = (self.kind(x).state_dict() for x in (self.config, config))
        if any(name not in usual or usual[name].shape != x.shape for name, x in other.items()):
            raise Refusal("that config calls for other weights")
        return config

    def load(self, dtype: torch.dtype, config: Any = None) -> "Model":
        config = copy.deepcopy(config or self.config)
        # Whatever the file asks for could be a kernel to download and run.
        config._attn_implementation = config._experts_implementation = "eager"
        # Copies, since transformers makes the very tensors that it is given its parameters.
        own = {name: x if x is None else x.detach() for name, x in self._overrides.items()}
        tensors = {name: x for name, x in (stored(self._files) | own).items() if x is not None}
        module, report = self.kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        misfits = [x if isinstance(x, str) else x[0] for x in report["mismatched_keys"]]
        return Model(module.eval(), {*report["missing_keys"], *misfits})


def _class_of(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    mapped = (getattr(transformers, name)._model_mapping for name in AUTO_CLASSES)
    mapped_kinds = (mapping[type(config)] for mapping in mapped if type(config) in mapping)
    for kinds in (named, mapped_kinds):
        for kind in kinds:
            if kind and hasattr(kind, "can_generate") and kind.can_generate():
                return kind
    raise Refusal(
        f"a {config.model_type!r} is no causal or encoder-decoder language model in transformers "
        f"{transformers.__version__}: name one that generates text"
    )


class Model:
    def __init__(self, module: Any, unloaded: set[str]) -> None:
        self.module = module
        self.has_encoder = bool(self.module.config.is_encoder_decoder)
        self.weights: dict[str, Deferred] = {}
        # By id: the tensors that the files lack, which transformers made up.
        self.unloaded: dict[int, str] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if isinstance(tensor, Deferred):
                tensor.label, self.weights[name] = name, tensor
            elif name in unloaded:
                self.unloaded[id(tensor)] = name

    def logits(self, tokens: Tokens, keep: int = 0) -> Tensor:
        """`[B, T, vocabulary]`, or with `keep` perhaps only that many of the last positions."""
        accepted = inspect.signature(type(self.module).forward).parameters
        given: dict[str, Any] = {"use_cache": False, "return_dict": True}
        for prefix, ids, live in zip(("", "decoder_"), tokens.ids, tokens.live, strict=False):
            given |= {f"{prefix}input_ids": ids, f"{prefix}attention_mask": live.long()}
        if "position_ids" in accepted and not (self.has_encoder or tokens.own_positions):
            given["position_ids"] = (tokens.live[0].long().cumsum(1) - 1).clamp(min=0)
        if keep and "logits_to_keep" in accepted:
            given["logits_to_keep"] = keep
        logits: Tensor = self.module(**given).logits
        return logits
