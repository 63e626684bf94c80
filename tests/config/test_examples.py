"""Every example in config/ loads, and serves where it has endpoints of its own."""

import shlex

import pytest

from pdproxy.fleet.settings import DNS
from tests.config import recipes
from tests.fleet.site import QUICK, Site

EXAMPLES = ["pdproxy", "unsplit", "models", "canary", "ranks", "dns", "sidecar", "regions"]


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_serves_once_its_addresses_are_those_of_engines(load, name):
    text = (recipes.CONFIG / f"{name}.yaml").read_text()
    variables = {"REGION_KEY": "k" * 16} | ({"PDPROXY_REGION": "eu"} if name == "regions" else {})
    settings = load(file=text, **variables)
    async with Site() as site:
        for pool in settings.pool_settings().values():
            dialect, model = "sglang" if pool.engine == "sglang" else "vllm", next(iter(pool.models), "sim")
            for role, endpoint in pool.listed():
                kind = role if role in ("prefill", "decode") else "whole"
                engine = await site.engine(kind, dialect, model=model, ranks=endpoint.ranks or 1)
                text = text.replace(endpoint.url, (DNS if endpoint.url.startswith(DNS) else "") + engine.url)
        for region in settings.regions.values():  # An engine stands in for a region that cannot be used.
            text = text.replace(region.url, engine.url)
        settings = load(file=text, **variables)
        given = {field: getattr(settings, field) for field in settings.model_fields_set}
        replica = await site.replica(**given | QUICK | {"host": "127.0.0.1"})
        for model in [*replica.app.pools.models()]:
            await replica.chat(model=model)
        assert replica.reports


def test_the_sidecars_flags_load(load):
    (sidecar,) = recipes.commands_in_manifests("pdproxy")
    assert load(shlex.join(sidecar[2:])).allowed_prefills


@pytest.mark.parametrize("recipe", recipes.RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipe_runs_and_names_a_command_line_that_fits_it(load, recipe):
    engine = load(recipe.read_text().partition("pdproxy serve")[2].splitlines()[0]).engine
    for role, kv_role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        command = recipes.launched(recipe, role)
        values = recipes.json_values(command)
        if engine == "sglang":
            assert command[command.index("--disaggregation-mode") + 1] == role
        else:
            assert values[-1]["kv_role"] == kv_role
            assert ("MooncakeConnector" in command[-1]) == (engine == "vllm-mooncake")
