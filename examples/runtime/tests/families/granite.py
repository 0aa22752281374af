"""Records what transformers makes of a chat with the real Granite, for the families test.

    python granite.py FOLDER    # needs torch and transformers 5

granite.json gets the chat and its tokens, and granite.f32 the first logits of every position.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from generate import COLUMNS, POSITIONS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SYSTEM = "You answer briefly, and always in English."
QUESTION = (
    "The ferry leaves at 10:45 and takes 1 hour and 35 minutes. We'll walk from the café "
    "by the harbour, which is about 1,200 metres away, and we would like to be there a "
    "quarter of an hour early.\n\nWhen should we leave, and when do we arrive on the island?"
)


def main() -> None:
    chat = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32
    )
    with torch.no_grad():
        logits = model(torch.tensor([tokens[:POSITIONS]])).logits[0, :, :COLUMNS]
    record = {"model": MODEL, "system": SYSTEM, "question": QUESTION, "tokens": tokens}
    Path(sys.argv[1], "granite.json").write_text(json.dumps(record))
    Path(sys.argv[1], "granite.f32").write_bytes(logits.numpy().astype("<f4").tobytes())


if __name__ == "__main__":
    main()
