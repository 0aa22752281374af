"""Record which experts a mixture of experts chooses in a chat, as routes for the replay benchmark.

The chat is given, answers included, so one forward pass routes every token.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def tokenize(
    tokenizer: Any, chat: list[dict[str, str]]
) -> tuple[list[int], list[tuple[int, int]]]:
    """The chat's tokens, and for each its turn and its phase: 0 in a prompt, 1 in an answer."""
    tokens: list[int] = []
    labels: list[tuple[int, int]] = []
    for index, message in enumerate(chat):
        answer = message["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            chat[: index + 1], add_generation_prompt=not answer, tokenize=False
        )
        tokens = tokenizer(text, add_special_tokens=False).input_ids
        labels += [(index // 2, int(answer))] * (len(tokens) - len(labels))
    return tokens, labels


def router_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    """Every router's output, as [token, layer, expert]."""
    layers: list[torch.Tensor] = []
    for name, module in model.named_modules():
        if name.endswith(".router"):
            (weight,) = module.parameters()
            module.register_forward_pre_hook(
                lambda _m, x, w=weight: layers.append(
                    x[0].reshape(len(tokens), -1) @ w.T
                )
            )
    model(torch.tensor([tokens]), logits_to_keep=1)
    return torch.stack(layers, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", type=Path, help="the CSV file to write")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument(
        "--chat",
        type=Path,
        default=Path(__file__).with_name("chat.json"),
        help="messages of the user and the assistant in turn",
    )
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    chat = json.loads(args.chat.read_text(encoding="utf-8"))
    tokens, labels = tokenize(AutoTokenizer.from_pretrained(args.model), chat)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    logits = router_logits(model, tokens)
    chosen = logits.topk(model.config.num_experts_per_tok).indices.tolist()

    with args.routes.open("w", encoding="utf-8") as out:
        print(f"# n_layer={logits.shape[1]} n_expert={logits.shape[2]}", file=out)
        print("turn,phase,step,layer,slot,expert", file=out)
        for step, (label, layers) in enumerate(zip(labels, chosen, strict=True)):
            for layer, experts in enumerate(layers):
                for slot, expert in enumerate(experts):
                    print(*label, step, layer, slot, expert, sep=",", file=out)


if __name__ == "__main__":
    main()
