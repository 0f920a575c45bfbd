"""Train a small transformer with a tied head twice: with jxent's fused head, and with optax on full logits.

The text is the source of Python's standard library, which ships with the interpreter. Each sequence starts with a
prompt of random length that is not trained on, and each step accumulates gradients over microbatches.
"""

import argparse
import collections
import re
import sysconfig
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jxent

VOCABULARY, WIDTH, LENGTH, MICROBATCH, MICROBATCHES = 30_000, 128, 64, 16, 2
IGNORED = -100


def tokenize():
    """Words and punctuation marks, numbered by frequency. The last class stands for all the rarer ones."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"\w+|[^\w\s]", " ".join(file.read_text("utf-8") for file in files))
    ids = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(VOCABULARY - 1))}
    return np.array([ids.get(word, VOCABULARY - 1) for word in words], np.int32)


def make_batch(sequences, rng):
    """Inputs and next-token labels, shaped [microbatches, sequences, tokens], with the prompts masked."""
    chosen = rng.choice(sequences, (MICROBATCHES, MICROBATCH))
    in_prompt = np.arange(LENGTH) < rng.integers(LENGTH // 4, LENGTH, (MICROBATCHES, MICROBATCH, 1))
    return chosen[..., :-1], np.where(in_prompt, IGNORED, chosen[..., 1:])


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x):
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.mlp(x)


class Transformer(nnx.Module):
    """Returns hidden states. The head is the embedding's transpose, and belongs to the loss."""

    def __init__(self, rngs):
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.places = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.layers = nnx.Sequential(Block(rngs), Block(rngs), nnx.LayerNorm(WIDTH, rngs=rngs))

    def __call__(self, tokens):
        return self.layers(self.tokens(tokens) + self.places(jnp.arange(LENGTH))[None])


def jxent_loss(model, tokens, labels, count):
    return jxent.linear_cross_entropy(model(tokens), model.tokens.embedding[...].T, labels, normalizer=count)


def optax_loss(model, tokens, labels, count):
    losses = optax.softmax_cross_entropy_with_integer_labels(model.tokens.attend(model(tokens)), labels.clip(0))
    return jnp.where(labels != IGNORED, losses, 0).sum() / count


def make_step(loss_of, graph, optimizer):
    def step(params, state, tokens, labels):
        # Dividing each microbatch by the whole batch's count makes their losses and gradients add up.
        count = (labels != IGNORED).sum()

        def accumulate(total, microbatch):
            part = jax.value_and_grad(lambda p: loss_of(nnx.merge(graph, p), *microbatch, count))(params)
            return jax.tree.map(jnp.add, total, part), None

        (loss, grads), _ = jax.lax.scan(accumulate, (0.0, optax.tree.zeros_like(params)), (tokens, labels))
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(step)


@nnx.jit
def evaluate(model, sequences):
    hidden, kernel = model(sequences[:, :-1]), model.tokens.embedding[...].T
    _, aux = jxent.linear_cross_entropy(hidden, kernel, sequences[:, 1:], return_aux=True)
    return jxent.Metrics.from_aux(aux)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    steps = parser.parse_args().steps

    tokens = tokenize()
    rng = np.random.default_rng(0)
    sequences = rng.permutation(tokens[: len(tokens) - len(tokens) % (LENGTH + 1)].reshape(-1, LENGTH + 1))
    held_out, batches = sequences[:64], [make_batch(sequences[64:], rng) for _ in range(steps)]
    model = Transformer(nnx.Rngs(0))
    print(f"{len(tokens):,} tokens, vocabulary {VOCABULARY:,}")
    print(f"held-out perplexity before training {evaluate(model, held_out).perplexity:,.0f}")

    curves, optimizer = {}, optax.adamw(2e-3)
    for name, loss_of in [("jxent", jxent_loss), ("optax", optax_loss)]:
        graph, params = nnx.split(model)
        state, times, curves[name] = optimizer.init(params), [], []
        step = make_step(loss_of, graph, optimizer).lower(params, state, *batches[0]).compile()
        for batch in tqdm(batches, name):
            start = time.perf_counter()
            params, state, loss = jax.block_until_ready(step(params, state, *batch))
            times.append(time.perf_counter() - start)
            curves[name].append(float(loss))
        print(
            f"{name}: loss {curves[name][0]:.3f} -> {curves[name][-1]:.3f}, "
            f"held-out perplexity {evaluate(nnx.merge(graph, params), held_out).perplexity:,.0f}, "
            f"{np.median(times) * 1e3:.0f} ms a step, "
            f"{step.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB of temporaries"
        )
    print(f"largest gap between the loss curves {np.abs(np.subtract(*curves.values())).max():.6f}")


if __name__ == "__main__":
    main()
