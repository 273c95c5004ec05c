"use strict";
// The form and the requests that every task shares. A task's view script defines `makeView(model)`, where `model` is the
// entry of /v1/models. It returns:
//   about, action          what the model does, and the button's text
//   examples               rows to click, each with a text for every field; by default, everyday sentences
//   show(answer, texts)    the nodes that show an answer of /predict
//   refuse(texts)          optional: why these texts cannot be sent
//   generates              optional: whether to offer Stop and a limit on new tokens
//   chat                   optional, in place of `show`: {send(text, signal), clear()}, which keep a transcript
//   accept                 optional: the types of file to choose from, whose data URI then comes before any texts
//   fields, ask(texts, signal)   optional: the names of the text boxes, and what sends them in place of /predict
// Texts reach the page only through `element`, so they are never read as HTML.

const SENTENCES = [
  "I love how easy this was to use.",
  "It stopped working after two days and nobody answers my emails.",
  "Can you tell me when the next payment is due?",
];
const UNREACHABLE = "The server does not answer. Check that snugfit serve is still running, then try again.";
const find = (selector) => document.querySelector(selector);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const paragraph = (className, ...children) => element("p", {className, dir: "auto"}, ...children);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** Each row has a label, a score from 0 to 1, and whether it is chosen. */
function bars(rows) {
  return rows.map(({label, score, chosen}) => {
    const fill = element("div", {className: "fill"});
    fill.style.width = percent(score);
    const name = element("span", {className: "name", dir: "auto"}, label);
    const track = element("div", {className: "track"}, fill);
    return element("div", {className: chosen ? "bar chosen" : "bar"}, name, element("span", {}, percent(score)), track);
  });
}

/** The server's offsets count code points, and JavaScript's count UTF-16 units. */
function marked(text, spans) {
  const points = Array.from(text), parts = [], labels = [...new Set(spans.map((span) => span.label))].sort();
  let at = 0;
  for (const {start, end, label, score} of spans) {
    const mark = element("mark", {title: percent(score)}, points.slice(Math.max(at, start), end).join(""));
    mark.style.setProperty("--hue", 210 + 137 * labels.indexOf(label));
    if (label) mark.dataset.label = label;
    parts.push(points.slice(at, start).join(""), mark);
    at = Math.max(at, end);
  }
  return paragraph("text marked", ...parts, points.slice(at).join(""));
}

async function call(path, body, signal) {
  const key = find("#key").value;
  if (/[^ -~]/.test(key)) throw new Error("An API key has only ASCII characters. Check what you entered.");
  const headers = {"Content-Type": "application/json", ...(key && {Authorization: `Bearer ${key}`})};
  const request = {method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal};
  const response = await fetch(path, request).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    find("#lock").hidden = false;
    throw new Error(key ? "The API key is wrong." : "This server needs its API key.");
  }
  const {error} = await response.json().catch(() => ({error: `The server failed with status ${response.status}.`}));
  throw new Error(error?.message ?? error);
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

/** The key is left out, since the page may be on a shared screen. */
function showRaw(path, body, answer) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = find("#key").value ? ' -H "Authorization: Bearer $SNUGFIT_API_KEY"' : "";
  const shown = JSON.stringify(body).replace(/(;base64,)[\w+/=]{100,}/g, "$1...");
  const url = quoted(new URL(path, location.href).href);
  find("#curl").textContent = `curl ${url}${key} -H 'Content-Type: application/json' -d ${quoted(shown)}`;
  find("#json").textContent = JSON.stringify(answer, null, 2);
  find("#raw").hidden = false;
}

function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {onload: () => resolve(reader.result), onerror: () => reject(reader.error)});
    reader.readAsDataURL(file);
  });
}

function complain(message) {
  Object.assign(find("#error"), {textContent: message ?? "", hidden: !message});
}

const maxNewTokens = () => find("#length input").value ? Number(find("#length input").value) : undefined;

async function predict(view, texts, signal) {
  const parameters = maxNewTokens() === undefined ? undefined : {max_new_tokens: maxNewTokens()};
  const body = {inputs: [texts.length > 1 ? texts : texts[0]], parameters};
  find("#result").replaceChildren(paragraph("quiet", "Running the model…"));
  try {
    const response = await call("predict", body, signal), answer = await response.json().catch(unreachable);
    signal.throwIfAborted();
    find("#result").replaceChildren(...view.show(answer[0], texts));
    if (response.headers.has("X-Truncated-Inputs")) {
      find("#result").prepend(paragraph("notice", `The ${view.accept ? "clip" : "text"} was truncated: the model read only part of it.`));
    }
    showRaw("predict", body, answer);
  } catch (error) {
    if (!signal.aborted) find("#result").replaceChildren();
    throw error;
  }
}

function mount(model, view) {
  document.title = find("h1").textContent = model.id;
  find("#about").textContent = view.about;
  find("#send").textContent = view.action;
  find("#length").hidden = !view.generates;
  find("#reset").hidden = !view.chat;
  const names = view.chat ? ["Message"] : view.fields ?? model.inputs;
  const boxes = names.map(() => element("textarea", {rows: view.chat ? 2 : 3, dir: "auto"}));
  const picker = view.accept && element("input", {type: "file", accept: view.accept});
  find("#fields").replaceChildren(...boxes.map((box, place) => element("label", {}, names[place], box)));
  if (picker) find("#fields").prepend(element("label", {}, "File", picker));
  let running = null;

  function become(request) {
    running?.abort();
    running = request;
    find("#stop").hidden = !(request && view.generates);
    find("#send").disabled = Boolean(request && view.chat);
  }

  function clear() {
    become(null);
    complain(null);
    find("#result").replaceChildren();
    find("#raw").hidden = true;
  }

  async function submit() {
    if (running && view.chat) return;
    clear();
    const texts = boxes.map((box) => box.value), request = new AbortController();
    const lacking = picker ? !picker.files.length && "Choose a file first." : !texts.some((text) => text.trim()) && "Type some text first.";
    const refusal = lacking || view.refuse?.(texts);
    if (refusal) return complain(refusal);
    become(request);
    find("#examples").hidden = Boolean(view.chat || picker);
    try {
      if (picker) texts.unshift(await dataUri(picker.files[0]));
      if (view.ask) await view.ask(texts, request.signal);
      else await (view.chat ? view.chat.send(texts[0], request.signal) : predict(view, texts, request.signal));
    } catch (error) {
      if (!request.signal.aborted) complain(error.message);
    }
    if (running === request) become(null);
  }

  const rows = view.examples ?? SENTENCES.map((_, row) => boxes.map((_, place) => SENTENCES[(row + place) % 3]));
  find("#examples").replaceChildren(element("span", {className: "quiet"}, "Try:"), ...rows.map((texts) => {
    const onclick = () => { boxes.forEach((box, place) => { box.value = texts[place]; }); submit(); };
    return element("button", {type: "button", onclick}, texts[0]);
  }));
  find("#examples").hidden = Boolean(picker);
  find("#stop").onclick = clear;
  find("#reset").onclick = () => { view.chat.clear(); clear(); find("#examples").hidden = false; boxes[0].focus(); };
  find("#ask").onsubmit = (event) => { event.preventDefault(); submit(); };
  find("#ask").onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.isComposing) find("#ask").onsubmit(event);
  };
  find("#ask").hidden = false;
}

function start(makeView) {
  async function connect(event) {
    event?.preventDefault();
    try {
      const [model] = (await (await call("v1/models")).json()).data;
      if (find("#ask").hidden) mount(model, makeView(model));
      find("#lock").hidden = find("#retry").hidden = true;
      complain(null);
    } catch (error) {
      complain(error.message);
      find("#retry").hidden = !find("#lock").hidden;
    }
  }
  find("#lock").onsubmit = find("#retry").onclick = connect;
  connect();
}
