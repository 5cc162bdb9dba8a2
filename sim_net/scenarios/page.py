"""A run's report as one HTML page that needs nothing else."""

from typing import Any

import jinja2

from layerswarm.sim_net.scenarios import report_text
from layerswarm.sim_net.scenarios.run_plots import draw_run

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
  body { max-width: 56rem; margin: 1rem auto; padding: 0 1rem; overflow-wrap: anywhere }
  body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f27; background: #fff }
  h1 { font-size: 1.5rem; margin: .25rem 0 .5rem }
  h2 { font-size: 1.2rem; margin-bottom: .25rem }
  ul, ol, header p { margin: 0 }
  td { padding: .15rem .75rem .15rem 0; vertical-align: baseline }
  td:first-child { font-weight: bold; white-space: nowrap }
  code, header p, figcaption { color: #555c69 }
  code { white-space: nowrap }
  .held { color: #17703c }
  .failed { color: #b71c1c }
  figure { margin: 0 }
  figure div { overflow-x: auto }
  svg { width: 100%; min-width: 44rem; height: auto }
</style>
{% macro items(lines, tag="ul") %}
<{{ tag }}>{% for line in lines %}
  <li>{{ line }}</li>{% endfor %}
</{{ tag }}>
{% endmacro %}
{% macro section(heading, lines, tag="ul") %}
{% if lines %}<h2>{{ heading }}</h2>{{ items(lines, tag) }}{% endif %}
{% endmacro %}
{% macro folded(heading, lines) %}
{{ section(heading, lines[:5]) }}
{% if lines[5:] %}<details><summary>{{ lines[5:] | length }} more</summary>{{ items(lines[5:]) }}</details>{% endif %}
{% endmacro %}
<header>
  <p>{{ title }}</p>
  <h1 class="{{ 'held' if report.held else 'failed' }}">{{ text.verdict(report) }}</h1>
</header>
<table>{% for check in text.checks(report) %}
  <tr>
    <td class="{{ 'held' if check.held else 'failed' }}">{{ "held" if check.held else "FAILED" }}</td>
    <td>{{ check.sentence }} <code>[{{ check.key }}]</code></td>
  </tr>{% endfor %}
</table>
<p>{{ text.summary(report) }}</p>
{{ folded("Outages", text.outage_lines(report)) }}
{{ folded("Answers that failed", text.error_lines(report)) }}
{{ section("Results", text.result_lines(report)) }}
<h2>The run in plots</h2>
<figure>
  <figcaption>
    {% if report.outages %}Red stretches are outages: some layer has no node, so answers wait.{% endif %}
    {% if report.events %}The numbers mark the events, listed below.{% endif %}
  </figcaption>
  <div>{{ plots | safe }}</div>
</figure>
{{ section("Events", text.event_lines(report), "ol") }}
{{ section("Set-up", text.setup_lines(report)) }}
</html>
"""


def render_page(title: str, report: dict[str, Any]) -> str:
    template = jinja2.Environment(autoescape=True).from_string(_PAGE)
    return template.render(title=title, report=report, text=report_text, plots=draw_run(report))
