"""Train a byte-pair model on a 2x2 mesh: the batch split over "data", the 65,536-class head over "model".

It predicts the next two bytes of Python's reference documentation from the previous eight. The loss needs no mesh
argument. Without four accelerators, it runs on simulated CPU devices.
"""

import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jxent

CONTEXT, WIDTH, CLASSES, BATCH, STEPS = 8, 32, 2**16, 256, 41
optimizer = optax.adam(2e-2)


def loss_of(params, context, labels):
    hidden = jnp.tanh(jax.nn.one_hot(context, 256).reshape(BATCH, -1) @ params["embedding"])
    return jxent.linear_cross_entropy(hidden, params["kernel"], labels, z_loss=1e-4)


@jax.jit
def step(params, state, context, labels):
    loss, grads = jax.value_and_grad(loss_of)(params, context, labels)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices() if jax.device_count() >= 4 else jax.devices("cpu")
    jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=devices[:4]))

    text = np.frombuffer(" ".join(pydoc_data.topics.topics.values()).encode(), np.uint8).astype(np.int32)
    windows, rng = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 2), np.random.default_rng(0)
    params = {
        "embedding": jax.device_put(rng.normal(0, 0.3, (CONTEXT * 256, WIDTH)).astype(np.float32), P()),
        "kernel": jnp.zeros((WIDTH, CLASSES), jnp.float32, out_sharding=P(None, "model")),
    }
    state = optimizer.init(params)
    for i in range(STEPS):
        batch = windows[rng.integers(len(windows), size=BATCH)]
        labels = batch[:, -2] * 256 + batch[:, -1]
        labels[labels == ord(" ") * 257] = -100  # Indentation is not worth learning.
        params, state, loss = step(params, state, *jax.device_put((batch[:, :CONTEXT], labels), P("data")))
        if i % 10 == 0:
            print(f"step {i:2}  loss {loss:.3f}")
    print(f"each device holds {params['kernel'].addressable_shards[0].data.shape} of the kernel")


if __name__ == "__main__":
    main()
