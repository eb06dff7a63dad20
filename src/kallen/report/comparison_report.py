"""The HTML report of a comparison."""

from html import escape

from kallen import __version__
from kallen.comparison.result import FALSE_POSITIVE_RATE, Comparison, SampleSummary
from kallen.report.comparison_plots import plot_correlations, plot_histogram
from kallen.report.html import COLOURS, render_figure, render_image, render_page_start, render_table
from kallen.utils.formatting import format_value_with_error

_MAX_FIGURES = 60


def render_comparison_report(comparison: Comparison) -> str:
    titles, histograms = [sample.title for sample in comparison.samples], comparison.histograms
    css_class = "differ" if comparison.findings else "" if histograms else "unknown"
    title = escape(" and ".join(titles))
    elements = [
        render_page_start(title),
        f'<h1>Comparison: {title}</h1><p class="verdict {css_class}">Verdict: {escape(comparison.verdict)}</p>',
        render_table(
            ["Sample", "Events", "Effective", "Negative", "Cross section, pb"],
            *map(_format_sample_row, comparison.samples, COLOURS, "▬●"),
        ),
        "<h2>Classifier test</h2>",
    ]
    if classifier := comparison.classifier:
        elements.append(
            "<p>A network was trained to distinguish the samples by all observables below, with signed weights. It "
            f"separates the test events by <b>{classifier.significance:.1f} standard errors</b>. The area under its "
            f"ROC curve is {classifier.area:.3f}, where 0.5 means no difference.</p>"
        )
    else:
        elements.append("<p>There are too few events for this test.</p>")
    elements.append(
        "<h2>Histograms</h2><p>In order of increasing p-value. Each shows the fraction of a sample's total weight, "
        "divided by the bin width. Energies are in GeV. The outermost bins include the underflow and overflow. "
        'Particles of one kind are numbered by decreasing pT.</p><div class="figures">'
    )
    for histogram in histograms[:_MAX_FIGURES]:
        subtitle = f"χ²/ndf = {histogram.chi2:.1f}/{histogram.ndf}, p = {histogram.p_value:.2g}"
        elements.append(render_figure(plot_histogram(histogram), histogram.name, subtitle))
    elements.append("</div>")
    if unplotted := histograms[_MAX_FIGURES:]:
        rows = [[escape(histogram.name), f"{histogram.chi2:.1f}", str(histogram.ndf)] for histogram in unplotted]
        elements.append(render_table(["Further histograms", "χ²", "ndf"], *rows))
    if len(comparison.correlations.names) > 1:
        figure = plot_correlations(comparison.correlations, titles)
        elements += ["<h2>Rank correlations</h2>", render_image(figure, "correlations")]
    elements.append(
        f"<p>Kallen {__version__}. The verdict is corrected for the number of tests, and has a nominal false-positive "
        f"rate of 1 in {1 / FALSE_POSITIVE_RATE:.0f}.</p></body></html>"
    )
    return "\n".join(elements)


def _format_sample_row(sample: SampleSummary, colour: str, marker: str) -> list[str]:
    return [
        f'<span style="color: {colour}">{marker}</span> {escape(sample.title)}',
        f"{sample.event_count:,}",
        f"{sample.effective_count:,.0f}",
        f"{sample.negative_fraction:.1%}",
        format_value_with_error(*sample.cross_section) if sample.cross_section else "not stated",
    ]
