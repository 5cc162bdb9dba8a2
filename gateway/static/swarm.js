// What the gateway last said of the swarm, and whether that still holds.

import { call } from "./gateway.js";

const POLL_MS = 1500;
const STALE_MS = 5000; // the gateway itself waits 3 s for a silent node
const GIVE_UP_MS = 20_000;
const GONE_SHOWN_MS = 60_000;

// Polls while the page is visible or an answer waits, and dispatches "change".
export class SwarmMonitor extends EventTarget {
  state = "asking"; // or "live", "silent", "locked"
  problem = "";
  models = [];
  chatModels = [];
  inviteUrl = "";
  heardAt = null;
  #bases = new Map(); // by the name of a model with an adapter
  #lastSeen = new Map(); // by peer id: the node, its model's name, and when it last answered
  #waiters = 0;
  #asking = null;
  #timer = 0;

  start() {
    document.addEventListener("visibilitychange", () => {
      if (!document.hidden) this.poll();
    });
    this.poll();
  }

  async poll() {
    clearTimeout(this.#timer);
    this.#asking?.abort();
    if (document.hidden && !this.#waiters) return;
    if (this.state === "live" && Date.now() - this.heardAt > POLL_MS + STALE_MS) this.#enter("asking");
    const asking = new AbortController();
    this.#asking = asking;
    const staleTimer = setTimeout(() => this.#enter("silent", "The gateway does not answer."), STALE_MS);
    const giveUpTimer = setTimeout(() => this.poll(), GIVE_UP_MS);
    try {
      const response = await call("swarm", { signal: asking.signal });
      this.#take(await response.json());
    } catch (error) {
      if (asking.signal.aborted) return;
      this.#enter(error.status === 401 ? "locked" : "silent", error.message);
    } finally {
      clearTimeout(staleTimer);
      clearTimeout(giveUpTimer);
    }
    this.#timer = setTimeout(() => this.poll(), POLL_MS);
  }

  // Returns the swarm's models behind one of `chatModels`, the best covered first.
  #standing(chatModel) {
    const name = this.#bases.get(chatModel) ?? chatModel;
    const models = this.models.filter((model) => model.served_as === name);
    return models.sort((a, b) => a.missing.length - b.missing.length);
  }

  // Returns the ranges of layers that are known to be missing.
  missing(chatModel) {
    if (this.state !== "live") return [];
    return this.#standing(chatModel)[0]?.missing ?? [];
  }

  command(chatModel) {
    return this.#standing(chatModel)[0]?.command ?? "";
  }

  async refresh() {
    this.#waiters += 1;
    await this.poll();
    this.#waiters -= 1;
  }

  async untilServed(chatModel, signal) {
    this.#waiters += 1;
    if (document.hidden) this.poll();
    while (this.missing(chatModel).length && !signal.aborted) {
      const changed = new AbortController();
      await new Promise((resolve) => {
        this.addEventListener("change", resolve, { signal: changed.signal });
        signal.addEventListener("abort", resolve, { signal: changed.signal });
      });
      changed.abort();
    }
    this.#waiters -= 1;
  }

  #take(view) {
    const now = Date.now();
    for (const model of view.models) {
      for (const node of model.nodes) this.#lastSeen.set(node.peer_id, { node, model: model.name, at: now });
    }
    for (const [peerId, seen] of this.#lastSeen) {
      if (now - seen.at > GONE_SHOWN_MS) this.#lastSeen.delete(peerId);
    }
    const gone = [...this.#lastSeen.values()].filter((seen) => seen.at !== now);
    this.models = view.models.map((model) => {
      const itsOwn = gone.filter((seen) => seen.model === model.name);
      return { ...model, gone: itsOwn.map((seen) => ({ ...seen.node, state: "gone" })) };
    });
    this.chatModels = view.chat_models;
    this.#bases = new Map(Object.entries(view.bases));
    this.inviteUrl = view.invite_url;
    this.heardAt = now;
    this.#enter("live");
  }

  #enter(state, problem = "") {
    this.state = state;
    this.problem = problem;
    this.dispatchEvent(new Event("change"));
  }
}
