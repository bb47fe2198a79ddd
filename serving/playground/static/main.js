import { clearAnswers, showAnswers } from "./answers.js";
import { byId, element } from "./dom.js";
import { FieldError, clearError, showError } from "./errors.js";
import { EXAMPLES } from "./examples.js";
import { addQuestion, controlAt, fillForm, readRequest } from "./form.js";
import { listenForImages } from "./images.js";
import { JSON_NOTATION, write } from "./notation.js";
import { SNIPPETS } from "./snippets.js";

// Relative to the page, so that it works behind a proxy's path prefix.
const BASE_URL = new URL(".", location.href).href.slice(0, -1);
const form = byId("request");
let pending = null;

async function call(route, options = {}) {
  const key = byId("key").value.trim();
  if (/[^!-~]/.test(key)) throw new FieldError(byId("key"), "A key is printable ASCII without spaces");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE_URL + route, { ...options, headers });
  if (response.ok) return response.json();
  if (response.status === 401) {
    byId("key-field").hidden = false;
    throw new FieldError(byId("key"), key ? "The server does not know this key" : "This server needs an API key");
  }
  const { detail } = await response.json().catch(() => ({}));
  const fault = Array.isArray(detail) ? detail[0] : detail;
  throw new FieldError(controlAt(fault?.loc), fault?.msg ?? fault?.message ?? `The server answered ${response.status}`);
}

async function showModel() {
  try {
    const [model] = (await call("/v1/models")).models;
    Object.assign(byId("model"), { textContent: model.name, title: model.description });
  } catch (error) {
    byId("model").textContent = error instanceof FieldError ? error.message : "The server cannot be reached";
    if (error.control !== byId("key")) setTimeout(showModel, 2000);
  }
}

function setProgress(text, { stale }) {
  byId("progress").textContent = text;
  byId("result").classList.toggle("stale", stale);
}

async function decide() {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  clearError();
  try {
    const request = readRequest();
    const body = write(request, JSON_NOTATION);
    setProgress("Deciding…", { stale: true });
    const sent = performance.now();
    const response = await call("/v1/systemone", { method: "POST", body, signal });
    showAnswers(request.get("questions"), response, performance.now() - sent);
    setProgress(`Answered by ${response.model}`, { stale: false });
    byId("result").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (signal.aborted) return;
    clearAnswers();
    setProgress("No answer: see the message in the form.", { stale: false });
    showError(error instanceof FieldError ? error : new FieldError(byId("decide"), "The server cannot be reached"));
  }
}

function snippet(request) {
  const language = document.querySelector("[name=language]:checked").value;
  return SNIPPETS[language](request, BASE_URL, !byId("key-field").hidden);
}

function showSnippet() {
  byId("copied").textContent = "";
  if (!byId("code").open) return;
  try {
    const request = readRequest();
    // Only what is shown is shortened. Copy takes each image whole.
    if (request.has("images")) request.set("images", request.get("images").map((url) => `${url.slice(0, 40)}…`));
    byId("snippet").textContent = snippet(request);
  } catch (error) {
    byId("snippet").textContent = error.message;
  }
}

function copySnippet() {
  clearError();
  try {
    const text = snippet(readRequest());
    const put = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    // navigator.clipboard is missing over plain HTTP to another machine, which is how a GPU box is often reached.
    document.addEventListener("copy", put);
    byId("copied").textContent = document.execCommand("copy") ? "Copied" : "The browser refused: select the text";
    document.removeEventListener("copy", put);
  } catch (error) {
    showError(error);
  }
}

function edited() {
  pending?.abort();
  clearError();
  const changed = byId("answers").hasChildNodes();
  setProgress(changed ? "The request has changed since these answers." : "Press Decide to ask the model.", { stale: true });
  showSnippet();
}

function loadExample(example) {
  fillForm(example);
  clearAnswers();
  edited();
}

for (const [name, example] of Object.entries(EXAMPLES)) {
  byId("examples").append(element("button", { type: "button", onclick: () => loadExample(example) }, name));
}
form.addEventListener("input", edited);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  decide();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  decide();
});
byId("add-question").addEventListener("click", () => {
  addQuestion().elements.name.select();
  edited();
});
byId("key").addEventListener("change", showModel);
byId("code").addEventListener("toggle", showSnippet);
byId("code").addEventListener("change", showSnippet);
byId("copy").addEventListener("click", copySnippet);
listenForImages();
loadExample(Object.values(EXAMPLES)[0]);
showModel();
