// The map of each model's layers and nodes, and its summary in the page's heading.

import { count, milliseconds, range, ranges } from "../wording.js";
import { commandBlock } from "./code-block.js";
import { byId, element, nodeLabel, update, withAttributes } from "./dom.js";

function track(className, spans, layerCount, label) {
  const bar = withAttributes(element("div", `track ${className}`), { role: "img", "aria-label": label });
  for (const [start, stop] of spans) {
    const { style } = bar.appendChild(element("span"));
    style.left = `${(100 * start) / layerCount}%`;
    style.width = `${(100 * (stop - start)) / layerCount}%`;
  }
  return bar;
}

function nodeItem(node, layerCount) {
  const serves = node.state === "serving";
  const precision = node.own_values ? "the file's own values" : node.precision;
  const remarks = [precision, node.relayed && "relayed", !serves && node.state].filter(Boolean).join(", ");
  const layers = `layers ${range(node.layers)}`;
  const name = element("span", "", ...nodeLabel(node), ` ${remarks}`);
  const figures = [
    `${milliseconds(node.token_ms)} a token`,
    count(node.sessions, "stream"),
    `${milliseconds(node.round_trip_ms)} round trip`,
    `${count(node.tokens_served, "token")} served`,
  ];
  return element(
    "li",
    `node ${node.state}`,
    element("div", "row", name, element("span", "", layers)),
    track("", [node.layers], layerCount, layers),
    serves && element("div", "figures", ...figures.map((figure) => element("span", "", figure))),
  );
}

function verdictOn(model, swarm) {
  if (swarm.state !== "live") {
    return { tone: "", text: `Unknown now. Last heard at ${new Date(swarm.heardAt).toLocaleTimeString()}.` };
  }
  if (model.missing.length) return { tone: "bad", text: `Missing layers ${ranges(model.missing)} of ${model.layers}.` };
  return { tone: "good", text: `All ${model.layers} layers are served, for up to ${count(model.context, "token")}.` };
}

// Every part is always there, if empty, so that `update` finds selected text in its old place.
function modelCard(model, swarm) {
  const { tone, text } = verdictOn(model, swarm);
  const nodes = [...model.nodes, ...model.gone];
  nodes.sort((a, b) => a.layers[0] - b.layers[0] || a.peer_id.localeCompare(b.peer_id));
  const command = model.command && commandBlock(`To serve ${range(model.missing[0])}, run`, model.command);
  return element(
    "section",
    swarm.state === "live" ? "model" : "model stale",
    element("h3", "", model.name),
    element("p", `verdict ${tone}`, text),
    track("coverage", model.missing, model.layers, text),
    element("div", "remedy", command, model.advice && element("p", "muted", model.advice)),
    element("ul", "", ...nodes.map((node) => nodeItem(node, model.layers))),
  );
}

function summarize(swarm) {
  if (swarm.state === "asking") return { tone: "", text: "Asking…" };
  if (swarm.state === "locked") return { tone: "bad", text: "Needs a key" };
  if (swarm.state === "silent") return { tone: "bad", text: "No answer" };
  if (!swarm.models.length) return { tone: "bad", text: "No model" };
  const hasGap = swarm.models.some((model) => model.served_as && model.missing.length);
  if (hasGap) return { tone: "bad", text: "Layers missing" };
  return { tone: "good", text: count(swarm.models.flatMap((model) => model.nodes).length, "node") };
}

export function showSwarm({ swarm }) {
  swarm.addEventListener("change", () => {
    const { tone, text } = summarize(swarm);
    const cards = swarm.models.map((model) => modelCard(model, swarm));
    const none = element("p", "muted", "The swarm serves no model. Start a node with: layerswarm node MODEL");
    update(byId("models"), cards.length || swarm.state !== "live" ? cards : [none]);
    for (const summary of document.querySelectorAll(".summary")) {
      update(summary, [text]);
      summary.dataset.tone = tone;
    }
  });
}
