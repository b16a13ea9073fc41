"""Records the log-probabilities of an OpenAI-compatible server. It needs no other package."""

import http.client
import json
import os
import struct
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import CaptureError

PROMPTS = (
    "The longest river in the world is",
    "Tensor parallelism cuts each layer of a model across several devices, and then",
)
KEY_VARIABLE = "DIFFTEST_SERVER_KEY"
MOST_BYTES = 64 << 20
SECONDS = 600
PRECISIONS = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}

# Greedy decoding, whatever defaults the server was given. Each ignores the others' fields.
SAMPLING = {
    "temperature": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "samplers": ["temperature"],
    "logprobs": 1,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}
LIMITS = (
    "A server shows one number for each token that it chose. A small bug can hide in that, "
    "and none can be placed in a layer or on a rank: for that, let difftest start the engine."
)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would send the key and the prompts to an address that the user never gave."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Server:
    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")) or "@" in url:
            raise CaptureError(
                "give the server's address as http://HOST:PORT or https://HOST, and any key in "
                + KEY_VARIABLE
            )
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise CaptureError(f"{KEY_VARIABLE} must be one line of ASCII")
            self._headers["Authorization"] = f"Bearer {key}"

    @contextmanager
    def answer(self, path: str, body: object = None) -> Iterator[Any]:
        """The JSON that a request gets. A failure to read it in the block is the server's."""
        url, data = self._url + path, None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(url, data, self._headers)
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=SECONDS) as reply:
                text = reply.read(MOST_BYTES)
        except urllib.error.HTTPError as error:
            said = error.read(300).decode(errors="replace")
            remedy = f" Put its key in {KEY_VARIABLE}." if error.code in (401, 403) else ""
            raise CaptureError(f"{url} answered {error.code}: {said}{remedy}") from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise CaptureError(f"cannot reach {url}: {error}") from error
        try:
            yield json.loads(text)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise CaptureError(
                f"cannot use the answer of {url} ({error!r}): {text[:200]!r}"
            ) from error


@dataclass
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    text: str


def run(
    url: str,
    prompts: Sequence[str],
    trace: Path,
    *,
    model: str | None,
    served_name: str | None,
    max_new_tokens: int,
) -> list[str]:
    """Sends the prompts at once, so that the server may batch them, and returns the texts."""
    if any(trace.glob("rank*")) or (trace / "trace.json").exists():
        raise CaptureError(f"{trace} holds a trace already: remove it, or choose another folder")
    server = Server(url)
    name, metadata = _describe(server, served_name)
    if model:
        metadata["model"] = str(Path(model).resolve()) if Path(model).is_dir() else model
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(lambda text: _complete(server, name, text, max_new_tokens), prompts))

    notes = [LIMITS]
    if "compute_dtype" not in metadata:
        metadata["compute_dtype"] = "bf16"
        notes.append(
            "The server does not tell its formats. Unless --dtype says otherwise it is taken to "
            "compute in bf16. If it is quantised, or its cache is, it will diverge without a bug."
        )
    metadata |= {"difftest_trace": "1", "world_size": "1", "decoding": "greedy"}
    _write(trace, rows, metadata | {"notes": json.dumps(notes)})
    return [row.text for row in rows]


def _describe(server: Server, served_name: str | None) -> tuple[str, dict[str, str]]:
    """The name to ask for the model by, and what the server tells of it, as a trace's metadata."""
    with server.answer("/v1/models") as answer:
        # An adapter has the model that it changes as its parent.
        cards = {str(card["id"]): card for card in answer["data"] if not card.get("parent")}
        name = served_name or (next(iter(cards)) if len(cards) == 1 else None)
        if name is None or name not in cards:
            raise CaptureError(f"choose one of the server's models, {[*cards]}, with --served-name")
        card = cards[name]
        owner = card.get("owned_by")
        metadata = {"engine": f"the log-probabilities of a server ({owner})"}
        if owner == "vllm" and card.get("root"):
            metadata["model"] = str(card["root"])
        if owner == "llamacpp":
            metadata["attention_sums"] = "f16"
            sizes = card.get("meta")
            if sizes and (bits := 8 * sizes["size"] / sizes["n_params"]) < 15.9:
                metadata["weight_types"] = f"{bits:.1f} bits each"
    if owner == "sglang":
        with server.answer("/get_server_info") as settings:
            cache = settings.get("kv_cache_dtype")
            told = {
                "model": settings.get("model_path"),
                "revision": settings.get("revision"),
                "compute_dtype": PRECISIONS.get(settings.get("dtype")),
                "weight_types": settings.get("quantization"),
                "kv_cache": None if cache == "auto" else cache,
            }
            metadata |= {key: str(value) for key, value in told.items() if value}
    return name, metadata


def _complete(server: Server, name: str, text: str, max_new_tokens: int) -> Completion:
    # The server is sent the ids that it gave, so that they are certain to be what it ran.
    body: dict[str, object] = {"model": name, "prompt": text, "content": text, "add_special": True}
    with server.answer("/tokenize", body) as answer:
        prompt = _ids(answer["tokens"])
    if not prompt:
        raise CaptureError(f"the prompt {text!r} has no tokens")
    body = {"model": name, "prompt": prompt, "max_tokens": max_new_tokens, **SAMPLING}
    with server.answer("/v1/completions", body) as answer:
        choice, usage = answer["choices"][0], answer["usage"]
        if usage["prompt_tokens"] != len(prompt):
            raise CaptureError(
                f"the server was sent {len(prompt)} tokens and ran {usage['prompt_tokens']}"
            )
        tokens, logprobs = _chosen(choice, usage["completion_tokens"])
        if not tokens:
            raise CaptureError(f"the server gave no log-probability for {text!r}: try another")
        if any(logprob > 1e-3 for logprob in logprobs):
            raise CaptureError("the server gave logits where log-probabilities were asked for")
        return Completion(prompt, tokens, logprobs, str(choice["text"]))


def _chosen(choice: Any, count: int) -> tuple[list[int], list[float]]:
    """The first of `count` generated tokens, for as long as each has its log-probability."""
    given = choice.get("logprobs")
    if not given:
        raise CaptureError("the server gave no logprobs, although they were asked for")
    if "content" in given:
        # llama-server gives none for a drafted token, and leaves out a token that ends within a
        # character. The entry after that has the bytes of both.
        entries = []
        for entry in given["content"]:
            best, is_whole = entry["top_logprobs"], len(given["content"]) == count
            if not best or not (is_whole or entry["bytes"] == best[0]["bytes"]):
                break
            entries.append(entry)
        return _ids([x["id"] for x in entries]), [_number(x["logprob"]) for x in entries]

    tokens = choice.get("token_ids")
    if tokens is None:
        if not all(token.startswith("token_id:") for token in given["tokens"]):
            raise CaptureError(
                "the server names its tokens by their text, which does not tell their ids: it "
                "must support return_token_ids or return_tokens_as_token_ids"
            )
        tokens = [int(token.removeprefix("token_id:")) for token in given["tokens"]]
    if not len(tokens) == len(given["token_logprobs"]) == count:
        raise ValueError("the numbers of tokens and of log-probabilities differ")
    return _ids(tokens), [_number(logprob) for logprob in given["token_logprobs"]]


def _ids(tokens: Any) -> list[int]:
    if not all(type(token) is int and 0 <= token < 1 << 31 for token in tokens):
        raise ValueError("a token is not an id")
    return list(tokens)


def _number(logprob: Any) -> float:
    """JSON has no NaN, so servers write null."""
    return float("nan" if logprob is None else logprob)


def _write(trace: Path, rows: Sequence[Completion], metadata: dict[str, str]) -> None:
    """Rows are padded on the left, so that their first choices line up, and after their end."""
    longest, steps = max(len(x.prompt) for x in rows), max(len(x.tokens) for x in rows)
    width = longest + steps - 1
    fed: list[float] = []
    mask: list[float] = []
    chosen: list[float] = []
    logprobs: list[float] = []
    for row in rows:
        before, after = [0] * (longest - len(row.prompt)), steps - len(row.tokens)
        tokens = row.prompt + row.tokens[:-1]
        fed += before + tokens + [0] * after
        mask += before + [1] * len(tokens) + [0] * after
        chosen += [-1] * (longest - 1) + row.tokens + [-1] * after
        logprobs += row.logprobs + [0.0] * after

    header: dict[str, object] = {"__metadata__": metadata}
    data = b""
    for name, code, values, positions in [
        ("input_ids", "q", fed, width),
        ("attention_mask", "q", mask, width),
        ("output_ids", "q", chosen, width),
        (f"token_logprobs@{longest - 1}", "d", logprobs, steps),
    ]:
        start = len(data)
        data += struct.pack(f"<{len(values)}{code}", *values)
        header[name] = {
            "dtype": {"q": "I64", "d": "F64"}[code],
            "shape": [len(rows), positions],
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    trace.mkdir(parents=True, exist_ok=True)
    (trace / "rank0.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
