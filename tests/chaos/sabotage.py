"""pdproxy with one feature broken on purpose: `python -m tests.chaos.sabotage FEATURE serve ...`.

Each breaks quietly, with the log lines of a sound proxy, so only a check of the effect can notice.
"""

import sys

from pdproxy import cli
from pdproxy.apis.continuation import Reason
from pdproxy.app.replica import App
from pdproxy.billing.biller import Biller
from pdproxy.flow import resume


def break_resuming():
    """It gives up on every broken stream, and blames the engines."""

    async def give_up(*_):
        raise resume.NotResumed(Reason.ENGINES_FAILED)

    resume.plan_resume = give_up


def break_continuing():
    """It still replays streams. It continues none, and blames the engines' tokenizers."""

    async def get_no_tokens(*_):
        return None

    resume.tokenize_in_pool = get_no_tokens


def break_billing():
    """It bills one output token too many."""
    bill = Biller.bill

    def overcharge(biller, access):
        access.charge = access.charge._replace(output_tokens=access.charge.output_tokens + 1)
        bill(biller, access)

    Biller.bill = overcharge


def break_reloading():
    """It reports each reload, and applies none."""

    async def ignore(*_):
        pass

    App.reload = ignore


FEATURES = {
    "resuming": break_resuming,
    "continuing": break_continuing,
    "billing": break_billing,
    "reloading": break_reloading,
}

if __name__ == "__main__":
    FEATURES[sys.argv.pop(1)]()
    sys.exit(cli.main())
