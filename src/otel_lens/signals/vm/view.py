"""How the page shows virtual machines."""

from otel_lens.lang import message
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.vm import UP

VIEW = View(minor_charts=ChartTitles(order=110, titles={UP: message("Virtual machines running")}))
