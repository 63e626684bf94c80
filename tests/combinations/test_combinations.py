"""The first of the cases that `make combinations` draws, and proof that its rules can fail."""

from dataclasses import replace

import pytest

from tests.combinations import rules
from tests.combinations.cases import Case, draw
from tests.combinations.play import play


@pytest.mark.timeout(240)
async def test_every_case_gives_the_right_text_or_a_clean_error_and_the_right_bill():
    failures, features = await rules.check_all(map(draw, range(80)))
    assert not failures, "\n".join(f"{case}: {broken}" for case, broken in failures)
    assert {"answered", "failed cleanly", "hung up", "retried", "continued", "replayed", "split"} <= set(
        features
    )


@pytest.mark.parametrize(
    "seed",
    [1811, 1826, 307, 1079],
    ids=[
        "a slice's count is impossible",
        "another region's stream loses its usage",
        "a list of prompts breaks in another region",
        "an abandoned answer was slower than its engine's mean",
    ],
)
async def test_rare_cases_get_the_right_bill(seed):
    failures, _ = await rules.check_all([draw(seed)])
    assert not failures


async def test_the_rules_notice_each_kind_of_fault():
    case = Case()
    seen = await play(case)
    record, right = seen.records[0], seen.right_counts._replace(cached=0)
    word = seen.right.parts[0, "text"][-4:].encode()
    spoiled = {
        "wrong text": replace(seen, raw=seen.raw.replace(word, b" zzz")),
        "cut answer": replace(seen, raw=seen.raw[: seen.raw.rindex(word)].rpartition(b"data:")[0]),
        "malformed": replace(seen, raw=b"HTTP/1.1 200 OK\n\n" + seen.raw),
        "hung": replace(seen, ending="hung"),
        "leak": replace(seen, held={"open_requests"}),
        "bill": replace(seen, records=[record | {"cached_tokens": 16}]),
    }
    assert not list(rules.broken(case, seen, right))
    for kind, each in spoiled.items():
        assert [sentence.partition(":")[0] for sentence in rules.broken(case, each, right)] == [kind]
