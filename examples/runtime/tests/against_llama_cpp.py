"""Compares pi2 with llama.cpp on the same files. `.ci/models` sets this up and runs it."""

import argparse
import importlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_NL"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_TYPES = "Q4_K_M Q5_K_M Q4_0 Q8_0 Q3_K_M IQ4_XS MXFP4_MOE"
VOCABULARIES = "llama-spm llama-bpe qwen2 falcon gpt-2"
FAMILIES = (
    "llama2 llama3 llama_biased mistral mixtral qwen2 qwen3 qwen3_moe smallthinker "
    "smallthinker_sigmoid granite_moe falcon_7b falcon_40b"
)
ARCHITECTURES = {"smallthinker": "SmallThinkerForCausalLM"}
AWKWARD = (
    "  two  spaces \n \n\n\t\ttabs\u00a0\u200b\u3000 e\u0301 é ﬁ \uff21 ß İ ½ ٣ ▁x \ufffd \U00100000 "
    "\x01\x7f 🙂👩\u200d👩\u200d👧 🇫🇷 한국어 日本語 مرحبا नमस्ते ไทย Привет THEY'RE it's 1234567 <s></s>"
)

# What was compared, what came out, and whether that is good enough.
Result = tuple[str, str, bool]


def run(*command: object) -> str:
    """Standard output followed by standard error."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, check=False
    )
    output = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        sys.exit(f"{command} failed:\n{output[-3000:]}")
    return output


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.pi2 = options.build / "pi2"
        self.threads = ["--threads", options.threads]
        self.f16 = options.f16 or scratch / "f16.gguf"
        sys.path[:0] = [
            str(options.source),
            str(options.source / "gguf-py"),
            str(HERE / "families"),
        ]

    def folder(self, model: str = MODEL) -> Path:
        hub = importlib.import_module("huggingface_hub")
        patterns = ["*.json", "*.txt", "model*.safetensors"]
        return Path(hub.snapshot_download(model, allow_patterns=patterns))

    def converted(self, model: str, path: Path) -> Path:
        if not path.exists():
            converter = self.options.source / "convert_hf_to_gguf.py"
            output = ["--outtype=f16", "--outfile", path]
            run(sys.executable, converter, self.folder(model), *output)
        return path

    def smol(self) -> Path:
        return self.converted(MODEL, self.f16)

    def quantised(self, f16: Path, kind: str, path: Path | None = None) -> Path:
        path = path or self.scratch / "quantised.gguf"
        quantize = self.options.llama / "llama-quantize"
        run(quantize, "--allow-requantize", f16, path, kind, self.options.threads)
        return path

    def pack(self, model: Path, *options: str) -> Path:
        path = self.scratch / "model.pi2"
        run(self.pi2, "convert", model, "-o", path, *options)
        return path

    def ours(
        self, model: Path, text: Path, context: int, chunks: int, *options: str
    ) -> float:
        """A GGUF file must run in place, and with --cache from flash."""
        sizes = ["--ctx", context, "--chunks", chunks, *self.threads, "--json"]
        output = run(self.pi2, "perplexity", model, text, *sizes, *options)
        report = json.loads(output.splitlines()[0])
        if report["in_place"] != (model.suffix == ".gguf"):
            sys.exit(f"{model} did not run as it is")
        if "--cache" in options and report["cache_bytes"] >= report["ffn_bytes"]:
            sys.exit(f"{model} did not run from flash")
        return float(report["perplexity"])

    def theirs(self, gguf: Path, text: Path, context: int, chunks: int) -> float:
        # It would tokenise all of a long file first.
        start = self.scratch / "start.txt"
        start.write_text(text.read_text()[: 16 * context * max(chunks, 2)])
        sizes = [
            "-c",
            context,
            "-b",
            context,
            "--chunks",
            chunks,
            "--no-warmup",
            *self.threads,
        ]
        # It can exit before its logging thread has written the result.
        for _ in range(20):
            output = run(
                self.options.llama / "llama-perplexity", "-m", gguf, "-f", start, *sizes
            )
            if found := re.search(r"Final estimate: PPL = ([\d.]+)", output):
                return float(found[1])
        sys.exit(output[-3000:])

    def tokens(self) -> Iterator[Result]:
        folder = self.options.source / "models"
        vocabularies = {
            name: folder / f"ggml-vocab-{name}.gguf" for name in VOCABULARIES.split()
        }
        awkward = self.scratch / "awkward.txt"
        # Every neighbourhood of the awkward characters, after llama.cpp's own hard cases.
        mixed = "".join(random.Random(0).choices(AWKWARD, k=20_000))
        awkward.write_text(
            (folder / "ggml-vocab-gpt-2.gguf.inp").read_text() + AWKWARD + mixed
        )
        for name, path in ({"SmolLM2": self.smol()} | vocabularies).items():
            for text in (self.options.text, awkward):
                ours = json.loads(
                    run(self.options.build / "examples/tokenize", path, text, "--plain")
                )
                flags = ["--ids", "--no-escape", "--no-parse-special", "--log-disable"]
                output = run(
                    self.options.llama / "llama-tokenize",
                    "-m",
                    path,
                    "-f",
                    text,
                    *flags,
                )
                theirs = json.loads(output.splitlines()[0])
                same = (
                    "the same" if ours == theirs else f"not the same as {len(theirs)}"
                )
                yield (
                    f"{name} on {text.name}",
                    f"{len(ours)} ids, {same}",
                    ours == theirs,
                )

    def types(self) -> Iterator[Result]:
        text = (self.options.text, 512, self.options.chunks)
        for kind in self.options.types.split():
            gguf = self.quantised(self.smol(), kind)
            theirs = self.theirs(gguf, *text)
            pack = self.pack(gguf, "--quant=q8", "--no-calibration")
            yield near(f"{kind} as q8", self.ours(pack, *text), theirs, 0.02)
            if "Q" in kind:
                yield near(f"{kind} in place", self.ours(gguf, *text), theirs, 0.02)
                pack = self.pack(gguf, "--no-calibration")
                yield near(f"{kind} kept", self.ours(pack, *text), theirs, 0.02)

    def granite(self) -> Iterator[Result]:
        """Real experts in place, with a quarter of them cached."""
        text = (self.options.wikitext, 512, self.options.granite_chunks)
        folder = self.options.granite or self.scratch
        for kind in self.options.granite_types.split():
            gguf = folder / f"granite-{kind}.gguf"
            if not gguf.exists():
                f16 = self.converted(GRANITE, folder / "granite-f16.gguf")
                gguf = self.quantised(f16, kind, gguf if self.options.granite else None)
            ours = self.ours(gguf, *text, "--cache", "25%")
            theirs = self.theirs(gguf, *text)
            if ours < 0.99 * theirs:
                # llama.cpp rounds activations in longer blocks, which can cost it as much. With the
                # same weights in F16 it keeps them as floats.
                kind += f" (llama.cpp {theirs:.3f}) widened to F16"
                wide = self.quantised(gguf, "F16", self.scratch / "wide.gguf")
                theirs = self.theirs(wide, *text)
            yield near(kind, ours, theirs, 0.01)

    def quality(self) -> Iterator[Result]:
        """Our own conversions of the safetensors, against F16 and Q4_0."""
        text = (self.options.text, 512, self.options.chunks)
        exact, pack = (
            self.theirs(self.smol(), *text),
            self.pack(self.folder(), "--quant=q8"),
        )
        for path in ("prefill", "decode"):
            yield near(
                f"q8 by {path}", self.ours(pack, *text, f"--path={path}"), exact, 0.015
            )
        ours = self.ours(self.pack(self.folder(), "--quant=q4"), *text)
        theirs = self.theirs(self.quantised(self.smol(), "Q4_0"), *text)
        yield "q4", f"{ours:.3f} against {theirs:.3f}", ours <= theirs

    def families(self) -> Iterator[Result]:
        """A wrong model would be as good a guesser on average, so short texts count one by one."""
        texts = [self.scratch / f"random-{seed}.txt" for seed in range(4)]
        for seed, text in enumerate(texts):
            text.write_text(
                "".join(
                    random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=400)
                )
            )
        for name in FAMILIES.split():
            gguf = self.tiny(name)
            pack = self.pack(gguf, "--quant=q8", "--no-calibration")
            pairs = [
                (self.ours(pack, it, 128, 1), self.theirs(gguf, it, 128, 1))
                for it in texts
            ]
            yield near(
                name, *max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1)), 0.03
            )

    def tiny(self, name: str) -> Path:
        """A model of the families test, through llama.cpp's converter."""
        generate, gguf, conversion = map(
            importlib.import_module, ["generate", "gguf", "conversion"]
        )
        fixture = json.loads((HERE / f"families/{name}.json").read_text())
        config = fixture["configs"][-1]
        config["architectures"] = config.get("architectures") or [
            ARCHITECTURES[config["model_type"]]
        ]
        # The converter needs these spelt out, and llama.cpp fixes SmallThinker's window.
        config |= {
            "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
            "sliding_window_size": 4096,
        }
        if name == "falcon_7b":
            config["num_kv_heads"] = 1
        folder = self.scratch / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        weights = generate.weights_of(
            {name: shape for name, shape, *_ in fixture["tensors"]}
        )
        generate.save_file(weights, folder / "model.safetensors")
        converter = conversion.get_model_class(config["architectures"][0])
        model = converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf")
        model.set_vocab = lambda: add_letters(model.gguf_writer, config["vocab_size"])
        model.write()
        return folder / "model.gguf"


def add_letters(writer: Any, count: int) -> None:
    tokens = ["<unk>", "<s>", "</s>", "▁", *(chr(0x21 + at) for at in range(count - 4))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * count)
    writer.add_token_types([2, 3, 3] + [1] * (count - 3))


def near(name: str, ours: float, theirs: float, tolerance: float) -> Result:
    excess = ours / theirs - 1
    return (
        name,
        f"{ours:.3f} against {theirs:.3f} ({excess:+.2%})",
        abs(excess) <= tolerance,
    )


def main() -> None:
    parts = ["tokens", "families", "types", "quality", "granite"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build", type=Path, required=True, help="holds pi2 and examples/tokenize"
    )
    parser.add_argument(
        "--llama", type=Path, required=True, help="holds llama.cpp's programs"
    )
    parser.add_argument("--source", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument(
        "--text", type=Path, default=ROOT / "LICENSE-APACHE", help="what to score"
    )
    parser.add_argument("--chunks", type=int, default=4, help="of 512 tokens")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--types", default=TYPES, help="as llama-quantize names them")
    parser.add_argument("--f16", type=Path, help="where to keep SmolLM2 in F16")
    parser.add_argument("--granite", type=Path, help="keeps granite-TYPE.gguf files")
    parser.add_argument("--granite-types", default=GRANITE_TYPES)
    parser.add_argument("--granite-chunks", type=int, default=8)
    parser.add_argument(
        "--wikitext",
        type=Path,
        default=os.environ.get("PI2_WIKITEXT"),
        help="wiki.test.raw, which Granite scores; by default $PI2_WIKITEXT",
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, failed = parser.parse_args(), []
    if "granite" in options.only and not options.wikitext:
        parser.error("set PI2_WIKITEXT to WikiText-2's wiki.test.raw, or give --only")
    with tempfile.TemporaryDirectory(dir=options.build) as scratch:
        comparison = Comparison(options, Path(scratch))
        for part in options.only:
            for name, outcome, good in getattr(comparison, part)():
                print(
                    f"{part}: {name}: {outcome}{'' if good else '  FAILED'}", flush=True
                )
                failed += [] if good else [name]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
