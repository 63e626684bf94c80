import pytest

from pdproxy.routing.prompts import Estimator
from tests.routing.rig import text


@pytest.mark.parametrize("size", [255, 256, 257, 264, 4096, 100_000])
def test_the_next_turn_extends_the_chain_whatever_closed_the_last(size):
    read, history = Estimator().read, text(1, size)[:size]
    earlier, later = read("m", b"", history + b'"}]'), read("m", b"", history + b'"},' + text(2, 500))
    assert later.chain.startswith(earlier.chain)
    assert len(later.chain) > len(earlier.chain)


def test_model_and_salt_keep_chains_apart():
    scopes = [("a", b""), ("b", b""), ("a", b"b"), ("ab", b""), ("\ud83d", b"")]
    assert len({Estimator().read(model, salt, text(1, 500)).chain[:8] for model, salt in scopes}) == 5


def test_each_model_is_calibrated_on_its_own():
    estimator, prompt = Estimator(), text(1, 3000)
    for _ in range(5):
        estimator.learn(estimator.read("dense", b"", prompt), 6000)
    assert estimator.read("dense", b"", prompt).tokens == pytest.approx(6000, rel=0.02)
    assert estimator.read("other", b"", prompt).tokens == 3000


def test_images_and_token_ids_do_not_skew_the_text():
    estimator, prompt = Estimator(), text(1, 100)
    for _ in range(30):
        estimator.learn(estimator.read("m", b"", prompt, media=2), 100 + 2 * 300)
        estimator.learn(estimator.read("m", b"", prompt, token_ids=7), 7)
    assert estimator.read("m", b"", prompt).tokens == 100
    assert estimator.read("m", b"", prompt, media=1).tokens == pytest.approx(400, rel=0.02)
    assert estimator.read("m", b"", prompt, token_ids=7).tokens == 7


def test_bytes_that_the_engine_did_not_read_as_text_teach_nothing():
    estimator, prompt = Estimator(), text(1, 100_000)
    estimator.learn(estimator.read("m", b"", prompt), 1000)
    assert estimator.read("m", b"", prompt).tokens == 100_000


def test_sparse_text_lowers_the_estimate_but_not_the_cautious_one():
    estimator, prompt = Estimator(), text(1, 100_000)
    estimator.learn(estimator.read("m", b"", prompt), 20_000)
    read = estimator.read("m", b"", prompt)
    assert read.tokens < 21_000 and read.cautious_tokens >= 100_000
