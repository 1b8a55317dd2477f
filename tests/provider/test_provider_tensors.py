"""The provider on a real GPU, with PyTorch's tensors and streams."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import BUILD, ROOT, assert_l2, oracle
from provider_sessions import open_session

pytestmark = pytest.mark.real_gpu

MODEL = ROOT / "examples/classifier.onnx"
BUSY_CYCLES = 200_000_000  # far longer than a run takes to start
LIMIT = 5e-3


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


def session_of(**options):
    return open_session(0, MODEL, precision="fp16", cache_dir=BUILD / "test-cache/gpu", **options)


def picture(seed):
    return np.random.default_rng(seed).normal(size=(1, 3, 96, 96)).astype(np.float32)


def bound(session, image, logits):
    binding = session.io_binding()
    binding.bind_input("image", "cuda", 0, np.float32, image.shape, image.data_ptr())
    binding.bind_output("logits", "cuda", 0, np.float32, logits.shape, logits.data_ptr())
    return binding


@pytest.mark.parametrize("is_default", [True, False])
def test_a_run_follows_the_work_on_its_stream(torch, is_default):
    stream = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    session = session_of(user_compute_stream=stream.cuda_stream)
    with torch.cuda.stream(stream):
        image, logits = torch.zeros(1, 3, 96, 96, device="cuda"), torch.zeros(1, 10, device="cuda")
        binding = bound(session, image, logits)
        for seed in range(4):  # the later ones replay a CUDA graph
            source = torch.tensor(picture(seed), device="cuda")
            torch.cuda._sleep(BUSY_CYCLES)
            image.copy_(source)
            session.run_with_iobinding(binding)
            expected = oracle(MODEL, {"image": picture(seed)})["logits"]
            assert_l2(logits.cpu().numpy(), expected, LIMIT)


def test_threads_share_a_session_from_its_first_run(torch):
    session = session_of(tuning=True)

    def serve(seed):
        image, logits = (
            torch.tensor(picture(seed), device="cuda"),
            torch.zeros(1, 10, device="cuda"),
        )
        binding, results = bound(session, image, logits), []
        for _ in range(50):
            logits.zero_()
            session.run_with_iobinding(binding)
            results += [logits.cpu().numpy(), *session.run(None, {"image": picture(seed)})]
        return results

    with ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(serve, range(8))):
            expected = oracle(MODEL, {"image": picture(seed)})["logits"]
            for result in results:
                assert_l2(result, expected, LIMIT)
