// What was made. The browser keeps each request, but only this page's life keeps its sound and its melody.

import { inWords } from "./controls.js";
import { button, el, empty, fill } from "./dom.js";
import { player, waveform } from "./sound.js";

const STORE = "audiotrain-history";
const KEPT = 30;

export class History {
  // Both callbacks are given a result: its `makes` and its request's `body`.
  constructor({ onAgain, onEdit }) {
    this.onAgain = onAgain;
    this.onEdit = onEdit;
    this.results = JSON.parse(localStorage.getItem(STORE) ?? "[]");
    this.list = el("ol", { class: "stack tight" }, this.results.map((result) => this.card(result)));
    this.nothing = empty("Nothing made yet", "What you make is listed here, to hear, download or make again.");
    this.clear = button("Clear", () => this.keep([]));
    const heading = el("div", { class: "row" }, el("h2", { class: "grow" }, "History"), this.clear);
    this.element = el("section", { class: "stack tight", "aria-label": "History" }, heading, this.nothing, this.list);
    this.keep(this.results);
  }

  add(result) {
    this.list.prepend(this.card(result));
    this.keep([result, ...this.results].slice(0, KEPT));
  }

  keep(results) {
    this.results = results;
    fill(this.list, [...this.list.children].slice(0, results.length));
    this.nothing.hidden = results.length > 0;
    this.clear.hidden = results.length === 0;
    const stored = results.map(({ blob, body, ...rest }) => ({ ...rest, body: "melody" in body ? { ...body, melody: null } : body }));
    localStorage.setItem(STORE, JSON.stringify(stored));
  }

  card(result) {
    const { body, blob } = result;
    const text = body.input || "(no text)";
    const name = `${text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 40).replace(/^-|-$/g, "")}-${body.seed}.wav`;
    const lostItsMelody = body.melody === null;
    const actions = el(
      "div",
      { class: "row" },
      blob && el("a", { class: "button", href: URL.createObjectURL(blob), download: name }, "Download"),
      !lostItsMelody && button("Make again", () => this.onAgain(result)),
      button("Edit", () => this.onEdit(result)),
      lostItsMelody && el("span", { class: "quiet" }, "Choose its melody again to remake it."),
    );
    return el(
      "li",
      { class: "card stack tight" },
      el("p", { class: "clamped" }, text),
      el("p", { class: "quiet" }, `${result.seconds.toFixed(1)} s · ${inWords(body)}`),
      waveform(result.peaks),
      blob && player("this result", blob),
      result.notes.map((note) => el("p", { class: "message warn" }, `Note: ${note}`)),
      actions,
    );
  }
}
