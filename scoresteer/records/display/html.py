"""Results as HTML, for notebooks and for the report. Jinja escapes every name."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from scoresteer.records.display import columns, plots, words
from scoresteer.records.figures import Scored
from scoresteer.records.result import Result


def render(template: Path, **values: object) -> Markup:
    """Return the template filled in. It may import the macros of this folder."""
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True)
    return Markup(environment.get_template(template.name).render(values))


def tables_html(result: Result) -> Markup:
    """Return the verdict, the table of cells, that of the methods' differences, and the caption."""
    return render(
        Path(__file__).with_name("result.html.jinja"),
        verdict=words.verdict(result),
        cells=columns.columns(result),
        marks=columns.marks(result),
        between=columns.between_methods(result) if result.comparisons else None,
        notes=[words.caption(result), *words.conventions(result)],
    )


def result_html(result: Result) -> str:
    """Return what a notebook shows of a grid."""
    page = render(
        Path(__file__).with_name("notebook.html.jinja"),
        heading=words.heading(result),
        tables=tables_html(result),
        plot=plots.as_url(plots.overview(result)),
    )
    return str(page)


def scored_html(scored: Scored) -> str:
    """Return what a notebook shows of one set of images."""
    page = render(
        Path(__file__).with_name("notebook.html.jinja"),
        figures=columns.scored_columns(scored),
        note=words.scored_caption(scored),
    )
    return str(page)
