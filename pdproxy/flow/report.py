"""The access record under its former name."""

from pdproxy.flow.record import AccessRecord

Report = AccessRecord
