"""Tests the plug-in in llama.cpp, against llama.cpp without it. `.ci/llama-cpp` runs this.

llama.cpp ignores a plug-in in silence, so each run must show by the log that it served.
"""

import argparse
import ctypes
import http.client
import importlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HERE = Path(__file__).resolve().parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 128
# Each family with its type, and the expert tensors that it has.
FAMILIES = [
    ("qwen3_moe", "Q4_K_M", 9),
    ("qwen3_5_moe_text", "Q4_K_M", 12),
    ("gemma4_text", "Q4_K_M", 6),
    ("gpt_oss", "MXFP4_MOE", 9),
    ("deepseek_v2", "Q4_0", 6),
]
SERVING = r"pi2: serving (\d+) expert tensors .* in ([\d.]+) (.)iB, which caches (\d+)%"
SERVED = r"pi2: served (\d+) products: hit rate ([\d.]+)%, ([\d.]+) MB read"
# Less than a quarter of any tiny model's experts.
SMALL = "2M"
# The median error of a position's logits, as a share of their spread.
NOISE = 0.03


def environment(plugin, memory=SMALL, home=None):
    variables = {k: v for k, v in os.environ.items() if k != "GGML_BACKEND_PATH"}
    variables |= {
        "PI2_HOME": home or tempfile.mkdtemp(dir=scratch),
        "PI2_MEMORY": memory,
    }
    return variables | ({"GGML_BACKEND_PATH": str(options.plugin)} if plugin else {})


def run(*command, plugin=False, fails=False, **settings):
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment(plugin, **settings),
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log = output.read()
    assert process.returncode == int(fails), (
        f"{command}: {process.returncode}\n{log[-3000:]}"
    )
    return SimpleNamespace(
        log=log, peak=usage.ru_maxrss * 1024, read=usage.ru_inblock * 512
    )


def served(log, tensors=None):
    """What the plug-in said of one model. It must have read and computed."""
    start, end = re.search(SERVING, log), re.search(SERVED, log)
    assert start and end and int(end[1]) > 0 and float(end[3]) > 0, log[-3000:]
    assert tensors in (None, int(start[1])), start[0]
    return SimpleNamespace(
        cached=int(start[4]),
        products=int(end[1]),
        hits=float(end[2]),
        megabytes=float(end[3]),
    )


def headers(source):
    return [f"-I{source / it}" for it in ("include", "ggml/include", "ggml/src")]


def host(*words, first=(), **settings):
    program = scratch / "host"
    if not program.exists():
        libraries = [f"-L{options.llama}", f"-Wl,-rpath,{options.llama}"]
        libraries += ["-lllama", "-lggml", "-lggml-base", "-pthread"]
        run(
            "cc",
            "-w",
            HERE / "host.c",
            "-o",
            program,
            *headers(options.source),
            *libraries,
        )
    return run(program, *first, "threads", options.threads, *words, **settings)


def values(name):
    return np.fromfile(scratch / name, np.float32)


def logits(*words, **settings):
    """Of the first model that `words` load, with the log."""
    log = host(*words, "run", 0, scratch / "logits", **settings).log
    return values("logits"), log


def error(ours, theirs):
    ours, theirs = ours.reshape(TOKENS, -1), theirs.reshape(TOKENS, -1)
    assert np.isfinite(ours).all()
    errors = (ours - theirs).std(axis=1) / theirs.std(axis=1)
    # The prompt and the single tokens each count.
    return max(np.median(errors[:96]), np.median(errors[96:]))


def tiny(family="qwen3_moe", kind="Q4_K_M", flags=()):
    folder = options.tiny or scratch
    plain, path = folder / f"{family}.gguf", scratch / f"{family}-{kind}.gguf"
    if not plain.exists():
        run(sys.executable, HERE / "tiny.py", options.source, folder)
    if kind and not path.exists():
        run(
            options.llama / "llama-quantize", *flags, plain, path, kind, options.threads
        )
    return path if kind else plain


def twin(path):
    """The same file, but for the order of the experts in its first expert tensor."""
    copy = shutil.copy(path, scratch / "twin.gguf")
    tensors = gguf.GGUFReader(copy, "r+").tensors
    stack = next(it.data for it in tensors if it.name.endswith("_exps.weight"))
    stack[:] = np.roll(stack, 1, axis=0)
    stack.flush()
    return copy


def granite():
    path = options.granite or scratch / "granite.gguf"
    if not path.exists():
        download = (
            "import sys, huggingface_hub as h; print(h.snapshot_download(sys.argv[1]))"
        )
        folder = run(sys.executable, "-c", download, GRANITE).log.splitlines()[-1]
        converter, plain = (
            options.source / "convert_hf_to_gguf.py",
            scratch / "f16.gguf",
        )
        run(sys.executable, converter, folder, "--outtype=f16", "--outfile", plain)
        run(options.llama / "llama-quantize", plain, path, "Q4_K_M", options.threads)
        plain.unlink()
    return path


def cached_bytes(path):
    """How much of a file is in the page cache."""
    file = np.memmap(path, mode="r")
    pages = np.zeros(-(-file.size // os.sysconf("SC_PAGESIZE")), np.uint8)
    arguments = file.ctypes.data_as(ctypes.c_void_p), ctypes.c_size_t(file.size)
    assert not ctypes.CDLL(None).mincore(
        *arguments, pages.ctypes.data_as(ctypes.c_void_p)
    )
    return int((pages & 1).sum()) * os.sysconf("SC_PAGESIZE")


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def server(model, *flags, **settings):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def ask(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)

    command = [
        options.llama / "llama-server",
        "-m",
        model,
        "-ot",
        "exps=PI2",
        "-lm",
        "dio",
    ]
    command += ["--host", "127.0.0.1", "--port", port, "-t", options.threads, *flags]
    with (scratch / "server.log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=log,
            env=environment(True, **settings),
        )
    try:
        for _ in range(3000):
            assert process.poll() is None, (scratch / "server.log").read_text()
            try:
                if ask("/health")[0] == 200:
                    break
            except ConnectionError:
                pass
            time.sleep(0.1)
        yield ask
        assert process.poll() is None
    finally:
        process.terminate()
        process.wait()


def test_families_give_stocks_logits():
    results = []
    for family, kind, tensors in FAMILIES:
        model = tiny(family, kind)
        theirs, _ = logits("load", model)
        ours, log = logits("give", "exps", "load", model, plugin=True)
        report = served(log, tensors)
        assert (
            report.cached < 25 and report.hits < 50 and "ggml's kernels" not in log
        ), log
        ours, noise, wrong = (
            error(it, theirs)
            for it in (
                ours,
                logits("load", tiny(family, None))[0],
                logits("load", twin(model))[0],
            )
        )
        results.append(
            f"{family} {ours:.2%} (quantising {noise:.1%}, a wrong tensor {wrong:.0%})"
        )
        assert ours < noise / 2 and ours < wrong / 10, results
    return ", ".join(results)


def test_logits_are_the_same_bits_at_any_budget_and_load_mode():
    expected, log = logits("load", tiny(), plugin=True, memory="")
    assert served(log).cached == 100
    for mode, threads in [("dio", 1), ("none", 2), ("mmap", 3)]:
        ours, log = logits(
            "mode", mode, "threads", threads, "load", tiny(), plugin=True, memory="6M"
        )
        assert served(log, 9).cached < 60 and ("-lm dio" in log) == (mode == "mmap"), (
            log
        )
        assert (ours == expected).all()


def test_a_type_without_our_kernel_is_streamed():
    flags = "--tensor-type", "gate_exps=nvfp4", "--tensor-type", "down_exps=tq2_0"
    model = tiny(kind="Q8_0", flags=flags)
    ours, log = logits("load", model, plugin=True)
    assert served(log, 9).cached < 25 and "6 use ggml's kernels" in log, log
    assert error(ours, logits("load", model)[0]) < NOISE


def test_some_tensors_of_a_layer():
    theirs, _ = logits("load", tiny())
    for kept, tensors in [
        ("down_exps", 6),
        ("(gate|up)_exps", 3),
        (r"blk\.1\.|2\.ffn_up", 5),
    ]:
        ours, log = logits("keep", kept, "load", tiny(), plugin=True)
        served(log, tensors)
        assert error(ours, theirs) < NOISE


def test_other_tensors_stay_with_llama_cpp():
    model = tiny("gpt_oss", "MXFP4_MOE")
    ours, log = logits("give", ".", "load", model, plugin=True)
    served(log, 9)
    assert error(ours, logits("load", model)[0]) < NOISE
    dense = tiny("qwen3")
    ours, log = logits("load", dense, "load", tiny(), "run", 1, os.devnull, plugin=True)
    assert (
        served(log, 9)
        and str(dense) not in log
        and (ours == logits("load", dense)[0]).all()
    )


def test_an_adapter_on_the_experts():
    adapter, random = scratch / "adapter.gguf", np.random.default_rng(0)
    writer = gguf.GGUFWriter(adapter, "qwen3moe")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name in ("blk.0.ffn_up_exps", "blk.1.ffn_down_exps"):
        for half, shape in [("a", (32, 8, 256)), ("b", (32, 256, 8))]:
            writer.add_tensor(
                f"{name}.weight.lora_{half}", random.normal(0, 0.15, shape).astype("f")
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    theirs, _ = logits("load", tiny(), "lora", adapter)
    ours, log = logits("load", tiny(), "lora", adapter, plugin=True)
    served(log, 9)
    assert error(ours, theirs) < NOISE < error(logits("load", tiny())[0], theirs) / 3


def test_unusual_operations():
    host("ops", tiny(), scratch / "theirs")
    log = host("ops", tiny(), scratch / "ours", plugin=True).log
    assert re.search(SERVED, log)[1] == "2", log
    ours, theirs = values("ours"), values("theirs")
    assert theirs.size == 18 * 256 and abs(ours - theirs).max() < 0.05 * theirs.std()


def test_a_split_file():
    reader = gguf.GGUFReader(tiny())
    writer = gguf.GGUFWriter(scratch / "split.gguf", "qwen3moe", split_max_tensors=10)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(scratch.glob("split-*.gguf"))
    ours, log = logits("load", parts[0], plugin=True)
    served(log, 9)
    assert len(parts) > 2 and (ours == logits("load", tiny(), plugin=True)[0]).all()


def test_several_models_and_contexts_share_the_budget():
    models = tiny(), twin(tiny())
    expected = [logits("load", it, plugin=True, memory="8M")[0] for it in models]
    assert error(*expected) > 3 * NOISE

    def on(word, model, name):
        return word, model, scratch / name

    log = host(
        *("load", models[0], *on("run", 0, "a"), "load", models[1], "threads", 1),
        *(*on("start", 0, "b"), *on("start", 0, "c"), *on("start", 1, "d"), "join"),
        *(
            "free",
            0,
            *on("run", 1, "e"),
            "free",
            1,
            "load",
            models[0],
            *on("run", 2, "f"),
        ),
        plugin=True,
        memory="8M",
    ).log
    for name, model in zip("abcdef", [0, 0, 0, 1, 1, 0]):
        assert (values(name) == expected[model]).all(), name
    held = [round(float(it[1])) for it in re.findall(SERVING, log)]
    assert held == [8, 4, 4, 8, 8] and len(re.findall(SERVED, log)) == 3, log


def test_a_prompt_reads_each_expert_once_whatever_its_batch():
    model = tiny()
    stacks = [it for it in gguf.GGUFReader(model).tensors if "_exps" in it.name]
    megabytes = sum(it.n_bytes for it in stacks) / 1e6
    flags = [
        "-m",
        model,
        "-p",
        2048,
        "-ub",
        2048,
        "-n",
        0,
        "-r",
        1,
        "--no-warmup",
        "-lm",
        "dio",
    ]
    bench = options.llama / "llama-bench", *flags, "-t", options.threads
    report = served(run(*bench, plugin=True, memory="10M").log)
    # Reads are of whole blocks, which adds a ninth to such small experts.
    assert report.cached < 75 and report.megabytes < 1.15 * megabytes, (
        report,
        megabytes,
    )


def test_the_cache_state_is_kept_and_used():
    def state(runs):
        home = tempfile.mkdtemp(dir=scratch)
        for _ in range(runs):
            served(logits("load", tiny(), plugin=True, memory="4M", home=home)[1])
        (path,) = Path(home, "experts").iterdir()
        return path.read_bytes()

    assert state(1) == state(1) != state(2)


def test_a_bad_budget_fails_the_load():
    log = host("load", tiny(), plugin=True, memory="plenty", fails=True).log
    assert "PI2_MEMORY: expected a size" in log, log
    log = host("load", tiny(), plugin=True, memory="1K", fails=True).log
    least = re.search(r"PI2_MEMORY is too small: it must be at least (\w+)", log)[1]
    ours, log = logits("load", tiny(), plugin=True, memory=least)
    served(log)
    assert error(ours, logits("load", tiny())[0]) < NOISE


def test_a_small_batch_runs_in_the_very_least_budget():
    """The engine then takes one token at a time, and so must the lookahead."""
    log = host("load", tiny(), plugin=True, memory="1K", fails=True).log
    enough = int(re.search(r"it must be at least (\d+)M", log)[1]) << 20
    too_little = enough - (1 << 20)
    while enough - too_little > 1024:
        middle = (enough + too_little) // 2
        ended = subprocess.run(
            [scratch / "host", "load", tiny()],
            env=environment(True, str(middle)),
            capture_output=True,
            check=False,
        )
        if ended.returncode == 0:
            enough = middle
        else:
            too_little = middle
    ours, log = logits("ubatch", 8, "load", tiny(), plugin=True, memory=str(enough))
    served(log)
    assert error(ours, logits("load", tiny())[0]) < NOISE


def test_another_interface_version_is_refused():
    log = host(
        "load", tiny(), "run", 0, os.devnull, plugin=True, first=("version", 2)
    ).log
    assert (
        "has version 2 of ggml's back end interface" in log and "serving" not in log
    ), log
    interface = (options.source / "ggml/src/ggml-backend-impl.h").read_text()
    (scratch / "ggml-backend-impl.h").write_text(
        interface.replace("VERSION 3", "VERSION 4")
    )
    compiler = "cc", "-fsyntax-only", f"-I{scratch}", *headers(options.source)
    assert (
        "pi2 needs version 3" in run(*compiler, HERE / "../shim/cpu.c", fails=True).log
    )


def test_a_failed_read_fails_the_request_and_not_the_server():
    model = Path(shutil.copy(tiny(), scratch / "cut.gguf"))
    request = {"prompt": "abcdefgh", "n_predict": 8, "cache_prompt": False}
    with server(model, "-c", 256) as ask:
        assert ask("/completion", request)[0] == 200
        os.truncate(model, model.stat().st_size // 2)
        assert [ask("/completion", request)[0] for _ in range(2)] == [500, 500]
        assert ask("/health")[0] == 200
    log = (scratch / "server.log").read_text()
    served(log)
    assert f"pi2: error: {model}" in log, log


def test_granite_is_neither_read_at_load_nor_left_in_the_page_cache():
    model = granite()
    stacks = [it for it in gguf.GGUFReader(model).tensors if "_exps" in it.name]
    experts, results = sum(it.n_bytes for it in stacks), []
    others = model.stat().st_size - experts
    for mode in ("dio", "none", "mmap"):
        evict(model)
        read = host("mode", mode, "load", model, plugin=True, memory="200M").read
        assert mode == "mmap" or others < read < others + experts / 4, (mode, read)
        left = cached_bytes(model)
        assert left < others + experts / 20, (mode, left)
        results.append(f"{mode} reads {read / 1e6:.0f} MB and leaves {left / 1e6:.0f}")
    return ", ".join(results)


def test_granite_perplexity():
    text = scratch / "text.txt"
    text.write_text(options.text.read_text()[: 5000 * max(options.chunks, 2)])
    command = (
        options.llama / "llama-perplexity",
        "-m",
        granite(),
        "-f",
        text,
        "-c",
        512,
        "-b",
        512,
    )
    command += "--chunks", options.chunks, "-t", options.threads
    log = run(*command, "-ot", "exps=PI2", "-lm", "dio", plugin=True, memory="200M").log
    assert served(log, 72).cached < 33
    pattern = rf"\[{options.chunks}\]([\d.]+)"
    ours, theirs = (float(re.search(pattern, it)[1]) for it in (log, run(*command).log))
    assert abs(ours / theirs - 1) < 0.01, (ours, theirs)
    return f"{ours} against {theirs}"


def test_granite_in_llama_bench_peaks_under_400_mb():
    command = options.llama / "llama-bench", "-m", granite(), "-lm", "dio", "-r", 1
    done = run(*command, "-t", options.threads, plugin=True, memory="200M")
    assert served(done.log, 72).cached < 33 and done.peak < 400e6, done.peak
    return f"{done.peak / 1e6:.0f} MB"


def test_granite_in_llama_server():
    rules = (
        "You are a helpful assistant who knows a great deal about geography. You answer each "
        "question directly, in one short sentence, and always in English. You are polite and "
        "accurate, you do not repeat the question, and you add nothing that was not asked for. "
        "The people who write to you are pupils who are preparing for a quiz about Europe and Asia."
    )

    def chat(question):
        messages = [
            {"role": "system", "content": rules},
            {"role": "user", "content": question},
        ]
        body = {"messages": messages, "temperature": 0, "max_tokens": 16}
        status, answer = ask("/v1/chat/completions", body)
        assert status == 200, answer
        return answer["choices"][0]["message"]["content"], answer["timings"]

    questions = [f"What is the capital of {it}?" for it in ("France", "Japan", "Italy")]
    with server(granite(), "-c", 2048, "-np", 2, memory="200M") as ask:
        with ThreadPoolExecutor() as pool:
            answers, busiest = [pool.submit(chat, it) for it in questions[:2]], 0
            while not all(it.done() for it in answers):
                busiest = max(
                    busiest, sum(it["is_processing"] for it in ask("/slots")[1])
                )
                time.sleep(0.05)
        third, timings = chat(questions[2])
    texts = [it.result()[0] for it in answers] + [third]
    assert all(city in text for city, text in zip(["Paris", "Tokyo", "Rome"], texts)), (
        texts
    )
    assert busiest == 2 and timings["cache_n"] > 60 and timings["prompt_n"] < 20, (
        busiest,
        timings,
    )
    log = (scratch / "server.log").read_text()
    served(log, 72)
    foreseen = float(re.search(r"([\d.]+)% of routes foreseen", log)[1])
    assert foreseen > 80, foreseen
    return f"{timings['cache_n']} tokens reused, {foreseen}% of routes foreseen"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, meaning in [
        ("--plugin", "libggml_pi2.so"),
        ("--llama", "holds llama.cpp's programs and libraries"),
        ("--source", "the source that they were built from"),
        ("--text", "WikiText-2's wiki.test.raw"),
    ]:
        parser.add_argument(
            flag, type=lambda it: Path(it).resolve(), required=True, help=meaning
        )
    parser.add_argument(
        "--granite", type=Path, help="Granite as Q4_K_M, made if it is not there"
    )
    parser.add_argument("--tiny", type=Path, help="a folder to keep the tiny models in")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "only", nargs="?", default="", help="a pattern for the tests' names"
    )
    options = parser.parse_args()
    sys.path.insert(0, str(options.source / "gguf-py"))
    gguf = importlib.import_module("gguf")

    tests = [
        it
        for it in list(globals())
        if it.startswith("test_") and re.search(options.only, it)
    ]
    failures = 0
    # Beside the plug-in, since /tmp may be in memory.
    with tempfile.TemporaryDirectory(dir=options.plugin.parent) as folder:
        scratch = Path(folder)
        for test in tests:
            try:
                print(f"ok      {test[5:]}  {globals()[test]() or ''}", flush=True)
            except (AssertionError, TypeError):
                print(f"FAILED  {test[5:]}\n{traceback.format_exc()}", flush=True)
                failures += 1
    sys.exit(failures > 0 or not tests)
