"""Serves an ONNX model or an engine with Ray Serve: a replica on each GPU, and batched requests.

    python examples/ray/deployment.py /models/resnet50.onnx --precision=fp16

A request's body is an .npz file with one sample of each input, and the reply's has the outputs.
The first axis of each of the model's inputs must be the batch. If an output lacks that axis,
samples run one by one, and each gets all of it.
"""

import argparse
import asyncio
import io
import os
from collections import defaultdict
from typing import Any

import fastinfer
import numpy as np
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

LARGEST_BATCH = 16
BATCH_WAIT_SECONDS = 0.005

Sample = dict[str, np.ndarray]


def is_senders_fault(error: Exception) -> bool:
    if isinstance(error, fastinfer.Error):
        return error.status in ("input", "model")  # "model" includes shapes that do not fit
    return isinstance(error, TypeError | ValueError)


def has_batch_axis(declared: fastinfer.NodeArg, output: np.ndarray, batch: int) -> bool:
    # A fixed size may equal the batch by chance.
    is_fixed = any(isinstance(size, int) and size != 1 for size in declared.shape[:1])
    return not is_fixed and output.shape[:1] == (batch,)


class Replica:
    def __init__(self, path: str, session_options: dict[str, Any]) -> None:
        # Ray hides all GPUs but the replica's own, which is therefore the default one.
        self.session = fastinfer.InferenceSession(path, **session_options)
        self.outputs = self.session.get_outputs()
        # Where only the batch varies, no request need wait for the compiler or the tuner.
        inputs = self.session.get_inputs()
        shapes = {x.name: x.shape[1:] for x in inputs}
        takes_one = any(x.shape[:1] == [1] for x in inputs)  # `run` then goes one by one
        if all(isinstance(size, int) for shape in shapes.values() for size in shape):
            for batch in [1] if takes_one else [1, LARGEST_BATCH]:
                self.session.prepare({name: (batch, *shape) for name, shape in shapes.items()})

    async def __call__(self, request: Request) -> Response:
        body = await request.body()
        try:
            with np.load(io.BytesIO(body)) as archive:
                sample = {name: np.asarray(archive[name]) for name in archive}
        except Exception:
            return PlainTextResponse("the body must be an .npz file", 400)
        result = await self.infer(sample)
        if isinstance(result, str):
            return PlainTextResponse(result, 400)
        reply = io.BytesIO()
        np.savez(reply, **result)
        return Response(reply.getvalue(), media_type="application/octet-stream")

    @serve.batch(max_batch_size=LARGEST_BATCH, batch_wait_timeout_s=BATCH_WAIT_SECONDS)
    async def infer(self, samples: list[Sample]) -> list[Sample | str]:
        """Samples that agree in their names, types and shapes share a run."""
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            groups[frozenset((name, x.dtype, x.shape) for name, x in sample.items())].append(index)
        results: dict[int, Sample | str] = {}
        for indices in groups.values():
            # A run releases the GIL, so the replica goes on receiving the next batch.
            outputs = await asyncio.to_thread(self.run, [samples[index] for index in indices])
            results.update(zip(indices, outputs, strict=True))
        return [results[index] for index in range(len(samples))]

    def run(self, samples: list[Sample]) -> list[Sample | str]:
        """Gives the outputs for each sample, or what is wrong with it."""
        feed = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
        try:
            outputs = self.session.run(None, feed)
        except Exception as error:
            if not is_senders_fault(error):
                raise
            if len(samples) == 1:
                return [str(error)]
            # One sample's bad index must not fail the others.
            return [self.run([sample])[0] for sample in samples]
        replies: list[Sample] = [{} for _ in samples]
        for declared, output in zip(self.outputs, outputs, strict=True):
            is_batched = has_batch_axis(declared, output, len(samples))
            if not is_batched and len(samples) > 1:
                # It may mix the samples, as a mean over the batch does.
                return [self.run([sample])[0] for sample in samples]
            for reply, part in zip(replies, output if is_batched else [output], strict=True):
                reply[declared.name] = part
        return [*replies]


def application(path: str, **session_options: Any) -> serve.Application:
    """With a replica for each GPU of the cluster, or just one if it has none."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    deployment = serve.deployment(
        Replica,
        num_replicas=max(gpus, 1),
        ray_actor_options={"num_gpus": min(gpus, 1)},
        max_ongoing_requests=2 * LARGEST_BATCH,  # Ray's default would keep batches small
    )
    return deployment.bind(path, session_options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=os.path.abspath, help="at the same path on every machine")
    parser.add_argument("--precision", choices=["default", "exact", "fp16", "bf16"])
    parser.add_argument("--cpu", action="store_true", help="use the slow CPU reference")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    ray.init()  # joins the cluster at $RAY_ADDRESS, or else starts one on this machine
    serve.start(http_options={"host": arguments.host, "port": arguments.port})
    device = "cpu" if arguments.cpu else 0
    serve.run(
        application(arguments.model, device=device, precision=arguments.precision), blocking=True
    )


if __name__ == "__main__":
    main()
