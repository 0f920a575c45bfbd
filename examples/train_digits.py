"""Train a small Flax NNX classifier on handwritten digits.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak): 1,797 images of 8x8 pixels.
"""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jxent

EPOCHS, BATCH = 60, 64


@nnx.jit
def train_step(model, optimizer, images, labels):
    def loss_of(model):
        return jxent.sparse_cross_entropy(model(images), labels, label_smoothing=0.05)

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def evaluate(model, images, labels):
    _, aux = jxent.sparse_cross_entropy(model(images), labels, return_aux=True)
    return jxent.Metrics.from_aux(aux)


def main():
    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        np.float32(images / 16), labels, test_size=0.25, stratify=labels, random_state=0
    )
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.gelu, nnx.Linear(128, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)

    shuffle, steps = np.random.default_rng(0), len(train_labels) // BATCH
    for _ in (progress := trange(EPOCHS, unit="epoch")):
        batches = shuffle.permutation(len(train_labels))[: steps * BATCH].reshape(steps, BATCH)
        losses = [train_step(model, optimizer, train_images[batch], train_labels[batch]) for batch in batches]
        progress.set_postfix(loss=f"{np.mean(losses):.3f}")

    metrics = evaluate(model, test_images, test_labels)
    print(f"held-out accuracy {metrics.accuracy:.1%}, cross-entropy {metrics.nll:.3f} nats")


if __name__ == "__main__":
    main()
