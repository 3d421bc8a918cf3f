"""The declaration through which a signal tells the report, the page and `top` how to show its data.

Each `signals/<name>/view.py` assigns one `View` to `VIEW`, and `report.catalog` collects them. Wherever
there is an `order`, lower numbers come first. The numbers in use leave gaps for new signals.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_lens.lang import Translator
from otel_lens.model import Attributes
from otel_lens.report.outline import Outline
from otel_lens.report.tables import TableRow
from otel_lens.report.top.columns import Column, Panel
from otel_lens.semconv import Metric


@dataclass(frozen=True)
class ChartTitles:
    """The titles of a signal's charts, which are drawn one after another in the order given."""

    #: Where these charts stand among those of other signals.
    order: int
    #: Mark each title with `lang.message`, so that it gets translated.
    titles: Mapping[Metric, str]


class SpanEvidence(NamedTuple):
    """The evidence keys of a verdict that judges one span. The verdict's time must be the span's middle."""

    #: The span's seconds, and those of them that the verdict blames.
    duration: str
    cost: str


@dataclass(frozen=True, kw_only=True)
class View:
    """How one signal is shown. Every field is optional."""

    #: The tables of the terminal report and the page, each given by the class of its rows.
    tables: Sequence[type[TableRow]] = ()

    #: Returns a sentence on what would have shown more, such as a probe to add, or None if nothing would.
    advice: Callable[[Outline, Translator], str | None] | None = None

    #: Charts that the page shows at once. A metric with no title is charted after them, by its description.
    charts: ChartTitles | None = None
    #: Charts that the page folds away under "More charts".
    minor_charts: ChartTitles | None = None
    #: Metric attributes that add nothing to the others. Charts neither split nor label series by them.
    redundant_attributes: Collection[str] = ()
    #: Attribute values that go without saying, by attribute. Series labels leave them out.
    default_values: Mapping[str, str] = field(default_factory=dict)

    #: The colour of a span in a waterfall, as a part of a time budget such as `disk`. A key is a span's whole
    #: name or, failing that, its first word. Other spans are grey.
    span_colours: Mapping[str, str] = field(default_factory=dict)
    #: Span attributes with too many values to give each a row of a waterfall. Waterfalls ignore them.
    noisy_span_attributes: Collection[str] = ()
    #: By a span's name: what sets its row of a waterfall apart, where its text attributes do not say it all.
    span_details: Mapping[str, Callable[[Attributes], str]] = field(default_factory=dict)
    #: Kinds of verdict that judge one application span. Those with the same culprits share an entry, which is
    #: ranked by their cost in all, and the page shows them with their traces.
    span_verdicts: Mapping[str, SpanEvidence] = field(default_factory=dict)

    #: The signal's own tables in `top`.
    panels: Sequence[Panel] = ()
    #: Its columns of the Workloads panel in `top`.
    workload_columns: Sequence[Column] = ()
