// The map of each model's layers and nodes.

import { byId, call, element, milliseconds, range, short } from "./page.js";

const POLL_MS = 1500;
const GONE_SHOWN_MS = 60_000;
const lastSeen = new Map(); // by peer id: the node, its model's name, and when it last answered

function track(className, ranges, layerCount, label) {
  const bar = element("div", `track ${className}`);
  bar.setAttribute("role", "img");
  bar.setAttribute("aria-label", label);
  for (const [start, stop] of ranges) {
    const { style } = bar.appendChild(element("span"));
    style.left = `${(100 * start) / layerCount}%`;
    style.width = `${(100 * (stop - start)) / layerCount}%`;
  }
  return bar;
}

function nodeRows(node, layerCount) {
  const serves = node.state === "serving";
  const remarks = [node.precision, node.relayed && "relayed", !serves && node.state].filter(Boolean).join(", ");
  const figures = serves ? [milliseconds(node.token_ms), node.sessions, milliseconds(node.round_trip_ms)] : ["", "", ""];
  const name = element("td", "", element("code", "", short(node.peer_id)), ` ${remarks}`);
  const cells = [range(node.layers), ...figures].map((text) => element("td", "", String(text)));
  const bar = element("td", "", track("", [node.layers], layerCount, `layers ${range(node.layers)}`));
  bar.colSpan = 5;
  return element("tbody", node.state, element("tr", "", name, ...cells), element("tr", "", bar));
}

function modelCard(model) {
  const gone = [...lastSeen.values()]
    .filter((seen) => seen.model === model.name && seen.isGone)
    .map((seen) => ({ ...seen.node, state: "gone" }));
  const nodes = [...model.nodes, ...gone].sort((a, b) => a.layers[0] - b.layers[0] || a.peer_id.localeCompare(b.peer_id));
  const isWhole = model.missing.length === 0;
  const verdict = isWhole
    ? `All ${model.layers} layers are served, for up to ${model.context.toLocaleString("en")} tokens.`
    : `Missing layers ${model.missing.map(range).join(", ")} of ${model.layers}.`;
  const headings = ["Node", "Layers", "Per token", "Streams", "Round trip"].map((text) => element("th", "", text));
  const table = element("table", "", element("thead", "", element("tr", "", ...headings)));
  table.append(...nodes.map((node) => nodeRows(node, model.layers)));
  return element(
    "section",
    "card model",
    element("h2", "", model.name),
    element("p", isWhole ? "good" : "bad", verdict),
    element("p", "muted", model.advice),
    track("coverage", model.missing, model.layers, verdict),
    table,
  );
}

function remember(models) {
  const now = Date.now();
  for (const model of models) {
    for (const node of model.nodes) lastSeen.set(node.peer_id, { node, model: model.name, at: now });
  }
  for (const [peerId, seen] of lastSeen) {
    seen.isGone = seen.at !== now;
    if (now - seen.at > GONE_SHOWN_MS) lastSeen.delete(peerId);
  }
}

function offerModels(names) {
  const select = byId("model");
  const chosen = select.value;
  if (JSON.stringify([...select.options].map((option) => option.value)) === JSON.stringify(names)) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

function tell(text, isBad) {
  if (byId("notice").textContent !== text) byId("notice").textContent = text; // a screen reader reads every change
  byId("notice").classList.toggle("bad", isBad);
}

async function poll() {
  try {
    if (!document.hidden) {
      const { models, chat_models: chatModels } = await (await call("swarm")).json();
      const count = models.reduce((sum, model) => sum + model.nodes.length, 0);
      remember(models);
      if (!byId("models").contains(getSelection().anchorNode) || getSelection().isCollapsed) {
        const none = element("p", "card", "The swarm serves no model. Start a node with: layerswarm node MODEL");
        byId("models").replaceChildren(...(models.length ? models.map(modelCard) : [none]));
      }
      offerModels(chatModels);
      tell(count === 1 ? "1 node answers" : `${count} nodes answer`, false);
    }
  } catch (error) {
    tell(error instanceof TypeError ? "The gateway does not answer." : error.message, true);
  }
  setTimeout(poll, POLL_MS);
}

poll();
