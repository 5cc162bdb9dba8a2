"""A run's report as one HTML page that needs nothing else."""

from typing import Any

import jinja2

from layerswarm.sim_net.plots import draw_run
from layerswarm.sim_net.record import describe

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
  body { max-width: 56rem; margin: 1rem auto; padding: 0 1rem }
  body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f27; background: #fff }
  h1, li { overflow-wrap: anywhere }
  svg { width: 100%; height: auto }
</style>
<h1>{{ title }}</h1>
<p><strong style="color: {{ '#1d8348' if report.held else '#c62828' }}">
  {{ "Every expectation held." if report.held else "An expectation failed." }}</strong></p>
<ul>{% for line in lines %}<li>{{ line }}</li>{% endfor %}</ul>
{{ plots | safe }}
<h2>Events</h2>
<ul>{% for event in report.events %}
  <li>{{ "%.1f" % event.at_s }} s: {{ event.text }}</li>{% else %}<li>None</li>{% endfor %}</ul>
</html>
"""


def render_page(title: str, report: dict[str, Any]) -> str:
    template = jinja2.Environment(autoescape=True).from_string(_PAGE)
    return template.render(title=title, report=report, lines=describe(report), plots=draw_run(report))
