"""Greedy decoding with a real GPT-2, whose fused operators Inductor writes as kernels for terrazzo.

    python examples/gpt2.py ["a prompt"] [--tokens 20] [--model distilbert/distilgpt2]

It needs torch and transformers, and downloads the model (350 MB) the first time.
"""

import argparse
import collections
import sys

import terrazzo

terrazzo.compat.install()  # before transformers, which has PyTorch look for Triton

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


@torch.no_grad()
def generate(next_logits, tokens, count):
    for _ in range(count):
        tokens = torch.cat([tokens, next_logits(tokens).argmax(-1, keepdim=True)], dim=1)
    return tokens[0].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The floor of the old railway station was made of")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # With "eager" attention, the mask and the softmax become kernels too.
    model = AutoModelForCausalLM.from_pretrained(options.model, attn_implementation="eager").eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids

    def next_logits(tokens):
        return model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]

    launches = collections.Counter()
    terrazzo.knobs.runtime.launch_enter_hook.add(lambda launch: launches.update([launch.get()["name"]]))
    # The sequence grows with each token, and `dynamic` compiles once for all lengths.
    compiled = torch.compile(next_logits, fullgraph=True, dynamic=True, options={"cpu_backend": "triton"})
    ours, eager = generate(compiled, prompt, options.tokens), generate(next_logits, prompt, options.tokens)

    print(tokenizer.decode(ours))
    if ours != eager:
        sys.exit(f"Eager torch gives other tokens: {tokenizer.decode(eager)}")
    if not launches:
        sys.exit("No kernel ran on terrazzo")
    print(f"The same {options.tokens} tokens as eager torch, with {len(launches)} kernels on terrazzo.")


if __name__ == "__main__":
    main()
