"""Times one workload on SPU 0.9.5. `peers.py` starts this in SPU's own environment.

As in its simulator, the two parties are threads with links in memory, and the first one deals.
Compiling, sharing and revealing are outside the clock.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import peer_job
import spu
from jax import lax
from jax import numpy as jnp
from spu import libspu
from spu.utils import frontend

PARTIES = 2
SECRET = libspu.Visibility.VIS_SECRET


def configuration():
    return libspu.RuntimeConfig(libspu.ProtocolKind.SEMI2K, libspu.FieldType.FM64)


def forward(layers, weights, x):
    for layer in layers:
        x = apply(layer, weights, x)
    return x


def apply(layer, weights, x):
    """Images have their channels last, as SPU's convolution wants."""
    kind, arguments = layer["kind"], layer.get("arguments")

    def own(name):
        return weights[layer["prefix"] + name]

    match kind:
        case "Residual":
            return forward(layer["branch"], weights, x) + forward(layer["shortcut"], weights, x)
        case "ReLU":
            return jax.nn.relu(x)
        case "Flatten":
            return jnp.moveaxis(x, -1, 1).reshape(len(x), -1)
        case "AdaptiveAvgPool2d":
            return x.mean((1, 2))
        case "BatchNorm2d":
            scale = own("weight") * lax.rsqrt(own("running_var") + arguments["eps"])
            return (x - own("running_mean")) * scale + own("bias")
        case "MaxPool2d":
            size, stride, pad = (arguments[name] for name in ("kernel_size", "stride", "padding"))
            window, strides = (1, size, size, 1), (1, stride, stride, 1)
            padding = (0, 0), (pad, pad), (pad, pad), (0, 0)
            return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)
        case "Linear":
            x = x @ own("weight").T
        case "Conv2d":
            padding, axes = [(pad, pad) for pad in arguments["padding"]], ("NHWC", "OIHW", "NHWC")
            x = lax.conv_general_dilated(
                x, own("weight"), arguments["stride"], padding, dimension_numbers=axes
            )
    return x + own("bias") if arguments["bias"] else x


def program(job):
    def infer(arrays):
        x = arrays["inputs"]
        return forward(job["layers"], arrays, jnp.moveaxis(x, 1, -1) if x.ndim == 4 else x)

    def loss(parameters, arrays):
        output, targets = infer(arrays | parameters), arrays["targets"]
        if job["loss"] == "mse":
            return jnp.square(output - targets).mean()
        return -(jax.nn.log_softmax(output) * targets).sum(1).mean()

    def work(arrays):
        if not job["loss"]:
            return {"output": infer(arrays)}
        parameters = {name: arrays[name] for name in job["parameters"]}
        grads = jax.grad(loss)(parameters, arrays)
        return {name: arrays[name] - job["learning_rate"] * grads[name] for name in grads}

    return work


def main(source, destination):
    job, arrays = peer_job.read(source)
    names = sorted(arrays)  # The order in which jax flattens a dict.
    executable, outputs = frontend.compile(
        *(frontend.Kind.JAX, program(job), [arrays], {}, names, [SECRET] * len(names)),
        lambda flat: [f"result{place}" for place in range(len(flat))],
    )
    config, links = configuration(), libspu.link.Desc()
    links.recv_timeout_ms = 600_000
    for rank in range(PARTIES):
        links.add_party(f"party{rank}", f"thread{rank}")
    io, seconds = spu.Io(PARTIES, config), []
    with ThreadPoolExecutor(PARTIES) as pool:
        ends = pool.map(lambda rank: libspu.link.create_mem(links, rank), range(PARTIES))
        runtimes = list(pool.map(lambda end: spu.Runtime(end, config), list(ends)))
        for name in names:
            for runtime, share in zip(runtimes, io.make_shares(arrays[name], SECRET), strict=True):
                runtime.set_var(name, share)
        while peer_job.wants_another_run(job, seconds):
            started = time.perf_counter()
            list(pool.map(lambda runtime: runtime.run(executable), runtimes))
            seconds.append(time.perf_counter() - started)
    results = {
        name: io.reconstruct([runtime.get_var(variable) for runtime in runtimes])
        for name, variable in zip(sorted(outputs), executable.output_names, strict=True)
    }
    peer_job.write(destination, {"seconds": seconds}, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
