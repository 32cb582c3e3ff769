// Which view is shown, and asking for the key where the server has one.

import { hasKey, json, models, useKey } from "./api.js";
import { dataView } from "./data.js";
import { button, el, empty, field, fill } from "./dom.js";
import { makeView } from "./make.js";
import { recordView } from "./record.js";
import { runView } from "./run.js";
import { silenceAll } from "./sound.js";

const VIEWS = new Map([["make", makeView], ["run", runView], ["data", dataView], ["record", recordView]]);
const NEEDS_KEY = 401;

const main = document.querySelector("main");
const kept = new Map();
let latest = 0;
let lastContents;

async function show() {
  const asked = ++latest;
  silenceAll();
  fill(main, el("p", { class: "empty busy", role: "status" }, "Loading…"));
  const view = await currentView().catch(failureView);
  if (asked === latest) fill(main, view);
}

async function currentView() {
  const asked = location.hash.slice(1);
  const contents = kept.has(asked) ? lastContents : await json("api/contents");
  lastContents = contents;
  const offered = contents.records ? ["record"] : ["make", "run", "data"];
  const name = offered.includes(asked) ? asked : await firstWithContent(contents);
  for (const link of document.querySelectorAll("nav a")) {
    link.hidden = !offered.includes(link.hash.slice(1));
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  const view = kept.get(name) ?? (await VIEWS.get(name)(contents));
  if (view.isKept) kept.set(name, view);
  return view;
}

async function firstWithContent({ records, runs }) {
  if (records) return "record";
  if ((await models()).length) return "make";
  return runs.length ? "run" : "data";
}

function failureView(error) {
  if (error.status === NEEDS_KEY) return keyForm();
  return empty("This view cannot be shown", el("div", { class: "stack tight" }, el("p", { role: "alert" }, error.message), el("p", {}, button("Try again", show))));
}

function keyForm() {
  const key = el("input", { type: "password", required: true, pattern: "[!-~]+", autofocus: true });
  const onsubmit = (event) => {
    event.preventDefault();
    useKey(key.value);
    show();
  };
  return el(
    "form",
    { class: "card stack", onsubmit },
    el("h1", {}, "This server needs its key"),
    field("API key", key),
    hasKey() && el("p", { class: "message bad", role: "alert" }, "That key was not accepted."),
    el("p", {}, el("button", { class: "primary" }, "Continue")),
  );
}

addEventListener("hashchange", show);
show();
