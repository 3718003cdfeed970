"""Times a GPT-2 training step: untraced, under detect_anomaly, at op level, and under the guard.

Usage: python torch_step.py [cpu|cuda]

The modes take turns, and each ratio is the median over the turns, so that noise slows all alike.
"""

import contextlib
import os
import platform
import statistics
import sys
import tempfile
import time
import warnings

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tensorblame

# Layers and width, then batch and length.
SIZES = [(4, 256, 8, 128), (2, 64, 8, 128)]
VOCABULARY = 1024
TURNS, WARM_UP = 5, 2
SECONDS_A_TURN = 3


def step_seconds(mode, size, device, db):
    """The mean, so that the steps in which a batch leaves count in full."""
    layers, width, batch, length = size
    torch.manual_seed(0)
    shape = {"n_layer": layers, "n_embd": width, "n_head": 4, "n_positions": length}
    config = GPT2Config(**shape, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(VOCABULARY, (batch, length), device=device)

    def step(tokens):
        model(tokens, labels=tokens).loss.backward()

    def run_for(seconds):
        steps, began = 0, time.perf_counter()
        while not steps or time.perf_counter() - began < seconds:
            optimizer.zero_grad()
            step(tokens)
            optimizer.step()
            steps += 1
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    with contextlib.ExitStack() as stack:
        if mode == "detect_anomaly":
            stack.enter_context(torch.autograd.detect_anomaly())
        elif mode != "untraced":
            tracer = stack.enter_context(tensorblame.trace("benchmark", db=db, framework="torch"))
            step = tracer.guard(step, model) if mode == "guard" else step
        run_for(0)
        run_for(WARM_UP)  # The embedded server starts meanwhile.
        return run_for(SECONDS_A_TURN)


def main(device):
    warnings.filterwarnings("ignore", "Anomaly Detection")
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} CPU cores"
    print(f"{hardware}, {platform.machine()}, torch {torch.__version__}")
    modes = ("untraced", "detect_anomaly", "op level", "guard")
    with tempfile.TemporaryDirectory() as folder:
        db = f"sqlite:///{folder}/benchmark.db"
        for size in SIZES:
            turns = [[step_seconds(mode, size, device, db) for mode in modes] for _ in range(TURNS)]
            base = statistics.median(turn[0] for turn in turns)
            print("GPT-2 of {} layers x {}, batch {}x{}:".format(*size), f"{base * 1e3:.1f} ms")
            for index, mode in enumerate(modes[1:], 1):
                ratios = sorted(turn[index] / turn[0] for turn in turns)
                spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
                print(f"  {mode:16}{statistics.median(ratios):.2f}x  ({spread})")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
