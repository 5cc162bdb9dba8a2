// What both halves of the page share. Text from peers and models only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);
export const short = (peerId) => peerId.slice(0, 8);
export const range = ([start, stop]) => `${start}:${stop}`;
export const milliseconds = (value) => `${value.toFixed(value < 10 ? 1 : 0)}\u00a0ms`;

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Calls the gateway, and throws its message if it refuses.
export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  byId("key-form").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.replace(/[^!-~]/g, ""));
  byId("key").value = "";
});
