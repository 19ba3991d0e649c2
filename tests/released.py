"""The tasks of the tries in data/released/. The first release wrote those by running this."""

from pathlib import Path

import numpy as np
import torch
import transformers
from conftest import box
from reference import BYTES
from scripted import Scripted
from toy import TEXT, Toy

from constrained import Grammar, Sampling, Trie, box_grammar, load_model, sample

FOLDER = Path(__file__).parent / "data" / "released"
QUEUE = "".join(box(25 * i, 100, 200 + 25 * i, 400) for i in range(12))


def llama(**changes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes, **changes)
    network, rng = transformers.LlamaForCausalLM(config), np.random.default_rng(0)
    for _, tensor in sorted(network.named_parameters()):
        tensor.data = torch.from_numpy(rng.uniform(-0.6, 0.6, tensor.shape)).float()
    return load_model(network, tokenizer=BYTES)


def certain(script):
    model = Scripted(script)
    rows = model.next_logits
    model.next_logits = lambda prefixes: 3 * rows(prefixes)
    return model


def tasks():
    toy, few = Toy(name="toy"), {"max_tokens": 5}
    masked = {"max_tokens": 90, "method": "masked", "n": 1}
    return {
        "lark": (toy, [0], Grammar(TEXT), few),
        "top-k": (toy, [0], Grammar(TEXT), few | {"sampling": Sampling(1.5, top_k=5)}),
        "gbnf": (toy, [0], Grammar.from_gbnf('root ::= "a" b-c*\nb-c ::= [bc]{1,2}'), few),
        "regex": (toy, [0], Grammar.from_regex("a|ab+c?"), few),
        "llama": (llama(), [5, 6, 7], Grammar("start: /[a-d]{2}/"), few | {"method": "asap"}),
        "queue": (certain(QUEUE), "p", box_grammar(kinds=["box"]), masked),
        "inverted": (certain(box(500, 1, 20, 9)), "p", box_grammar(kinds=["box"]), masked),
        "qwen": (certain("[]"), "p", box_grammar("qwen3_vl", labels=["cat"]), masked),
    }


if __name__ == "__main__":
    for name, (model, prompt, grammar, options) in tasks().items():
        found = sample(model, prompt, grammar, seed=0, trie=Trie(keep=2), **{"n": 3} | options)
        found.trie.save(FOLDER / f"{name}.json")
