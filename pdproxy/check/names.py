"""The model names in the settings against those that the engines serve. A misspelt one fails silently."""

from collections.abc import Iterator

from pdproxy.billing.biller import ANY_MODEL
from pdproxy.check.findings import Finding, warn
from pdproxy.common.words import some
from pdproxy.fleet.catalogue import Models
from pdproxy.settings import Settings


def examine(settings: Settings, served: Models) -> Iterator[Finding]:
    if not served:
        return  # No engine has listed its models, which has been reported already.
    parents = {name: entry.get("parent") for name, entry in served.items()}
    choices = f"The engines serve {some(sorted(served))}."
    for name in sorted(settings.prices.keys() - {*served, ANY_MODEL}):
        if name in settings.aliases:
            text = f"{name} is an alias, and requests are priced by the model's own name."
            yield warn("prices", text, f"Give the price for {settings.aliases[name]}.")
        else:
            yield warn(
                "prices", f"nobody serves {name}, so its price is never used.", f"Correct it. {choices}"
            )
    if settings.prices and ANY_MODEL not in settings.prices:
        for name in sorted(each for each in served if not settings.prices.keys() & {each, parents[each]}):
            text = f"{name} has no price, so its requests cost nothing."
            yield warn("prices", text, f"Give it a price, or give one for `{ANY_MODEL}`.")
    for alias, name in settings.aliases.items():
        if name not in served:
            yield warn(
                "aliases", f"{alias} stands for {name}, which nobody serves.", f"Correct it. {choices}"
            )
    for tenant_name, tenant in settings.tenants.items():
        for pattern in tenant.models or ():
            alone = tenant.model_copy(update={"models": [pattern]})
            if not any(alone.may_use(name, parents.get(name)) for name in (*served, *settings.aliases)):
                text = f"it may use {pattern}, which matches no model."
                yield warn(f"tenant {tenant_name}", text, f"Correct it. {choices}")
