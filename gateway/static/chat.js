// The chat box, with the route that each answer takes.

import { byId, call, element, milliseconds, range, short } from "./page.js";

let messages = [];
let running = null; // stops the answer that is streaming

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      if (block.startsWith("data: ")) yield JSON.parse(block.slice(6));
    }
  }
  throw new Error("The gateway stopped in the middle of the answer.");
}

// Laying the answer out takes longer the longer it is, so tokens wait here, and are drawn together.
const unwritten = [];
let restsUntil = 0;

function write(parent, ...children) {
  if (!unwritten.length) setTimeout(draw, restsUntil - performance.now());
  unwritten.push(...children.map((child) => [parent, child]));
}

function draw() {
  const [turns, began] = [byId("turns"), performance.now()];
  const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  for (const [parent, child] of unwritten.splice(0)) parent.append(child);
  turns.normalize();
  const height = turns.scrollHeight;
  if (follows) turns.scrollTop = height;
  restsUntil = performance.now() + Math.max(30, 4 * (performance.now() - began));
}

// Returns a function that shows each report of one answer's route.
function routeView(answer) {
  const label = (hop) => `${short(hop.peer_id)} (layers ${range(hop.layers)})`;
  const labels = (hops, without) => hops.map(label).filter((each) => !without.map(label).includes(each));
  let first, last, start;
  return (route) => {
    first ??= route;
    if (last && route.failovers > last.failovers) {
      const [lost, added] = [labels(last.hops, route.hops), labels(route.hops, last.hops)];
      const news = lost.length ? `${lost.join(", ")} dropped out. Going on with ${added.join(", ")}.` : "A link was mended.";
      write(answer, element("span", "failover", `Failover: ${news}`));
    }
    last = route;
    const added = labels(route.hops, first.hops);
    byId("route").replaceChildren(
      ...route.hops.map((hop) => {
        const times = element("span", "", `${milliseconds(hop.delay_ms)} away, ${milliseconds(hop.compute_ms)} there`);
        const name = element("code", "", short(hop.peer_id));
        return element("li", added.includes(label(hop)) ? "new" : "", name, ` ${range(hop.layers)}`, times);
      }),
    );
    if (route.tokens) start ??= { at: performance.now(), tokens: route.tokens };
    const facts = [route.tokens ? `${route.tokens} tokens` : "Reading the prompt…"];
    if (start && route.tokens > start.tokens) {
      facts.push(`${((1000 * (route.tokens - start.tokens)) / (performance.now() - start.at)).toFixed(1)} tokens/s`);
    }
    if (route.guesses_sent) facts.push(`${route.guesses_accepted} of ${route.guesses_sent} guesses accepted`);
    byId("speed").textContent = facts.join(" · ");
  };
}

async function ask(prompt, signal) {
  const [thought, answer] = [element("p", "thought"), element("p", "assistant")];
  const [asked, showRoute] = [[...messages, { role: "user", content: prompt }], routeView(answer)];
  const request = { model: byId("model").value, messages: asked, temperature: 0.7, stream: true };
  const before = messages;
  let text = "";
  write(byId("turns"), element("p", "user", prompt), thought, answer);
  byId("route").replaceChildren();
  byId("speed").textContent = "Finding a route…";
  try {
    const body = JSON.stringify({ ...request, stream_options: { include_route: true } });
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Error(event.error.message);
      if (event.routes) showRoute(event.routes[0]);
      const delta = event.choices[0]?.delta ?? {};
      if (delta.reasoning_content) write(thought, delta.reasoning_content);
      if (delta.content) write(answer, delta.content);
      text += delta.content ?? "";
    }
  } catch (error) {
    if (!signal.aborted) write(byId("turns"), element("p", "bad", error.message));
    if (!text) byId("speed").textContent = "";
  }
  if (text && messages === before) messages = [...asked, { role: "assistant", content: text }];
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  byId("turns").setAttribute("aria-busy", String(Boolean(running)));
}

byId("chat-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const prompt = byId("prompt").value.trim();
  if (running) running.abort();
  if (running || !prompt) return;
  byId("prompt").value = "";
  setRunning(new AbortController());
  await ask(prompt, running.signal);
  setRunning(null);
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("chat-form").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  unwritten.length = 0;
  for (const id of ["turns", "route", "speed"]) byId(id).replaceChildren();
  byId("prompt").focus();
});
