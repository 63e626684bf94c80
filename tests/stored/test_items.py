"""The ids of stored items, on streams that real engines sent."""

from pathlib import Path

import pytest

from pdproxy.stored.chain import new_id, region_tag
from pdproxy.stored.items import ItemNamer, Reference
from tests.sim.legs import events_of

CAPTURES = Path(__file__).parents[1] / "captures"


@pytest.mark.parametrize("engine", ["vllm-0.32.0", "sglang-1.0.1"])
def test_every_event_names_the_item_that_is_stored_and_the_item_names_its_response(engine):
    events = events_of((CAPTURES / engine / "responses-stream.decode.http").read_bytes())
    namer = ItemNamer(response_id := new_id(region_tag("")))
    for event in events:
        if "response" in event:
            namer.name_output(event["response"])
        else:
            assert namer.name_event(event)
    (item,) = events[-1]["response"]["output"]
    assert {each.get("item_id") or each["item"]["id"] for each in events if "response" not in each} == {
        item["id"]
    }
    assert Reference(item["id"], 0, 0).response_id == response_id
