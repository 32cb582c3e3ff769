// What was made. The browser keeps each request, but only this page's life keeps its sound and its uploads.

import { inWords, UPLOADS } from "./controls.js";
import { button, el, empty, fill, handOverFocus } from "./dom.js";
import { Progress } from "./progress.js";
import { player, silenceIn, waveform } from "./sound.js";

// Each key that starts with this holds a list of results. A new result gets a new key, so no tab overwrites another's.
const STORE = "audiotrain-history";
const KEPT = 30;

export class History {
  // `onAgain` is given a result, its card's `Progress`, and a callback for the new result. `onEdit` is given a result,
  // and `onInpaint` a result and its file's name.
  constructor({ onAgain, onEdit, onInpaint }) {
    this.onAgain = onAgain;
    this.onEdit = onEdit;
    this.onInpaint = onInpaint;
    this.cards = new Map(); // By key. They outlast a Clear, so that Undo brings the sounds back too.
    this.cleared = new Map(); // The stored values that Undo restores.
    this.list = el("ol", { class: "stack tight" });
    this.nothing = empty("Nothing made yet", "What you make is listed here, to hear, download or make again.");
    this.undoButton = button("Undo", () => this.undo());
    this.clearButton = button("Clear", () => this.clear());
    const heading = el("div", { class: "row" }, el("h2", { class: "grow" }, "History"), el("div", { class: "row" }, this.undoButton, this.clearButton));
    this.element = el("section", { class: "stack tight", "aria-label": "History", tabindex: -1 }, heading, this.nothing, this.list);
    addEventListener("storage", () => this.show());
    this.show();
  }

  add(result) {
    const key = `${STORE}:${Date.now()}:${Math.random()}`;
    this.cards.set(key, [this.card(result, key, 0)]);
    for (const old of storedKeys().slice(KEPT - 1)) {
      localStorage.removeItem(old);
      this.cards.delete(old);
    }
    store(key, 0, result);
    this.show();
  }

  clear() {
    for (const key of storedKeys()) {
      this.cleared.set(key, localStorage.getItem(key));
      localStorage.removeItem(key);
    }
    this.show();
  }

  undo() {
    for (const [key, value] of this.cleared) localStorage.setItem(key, value);
    this.cleared.clear();
    handOverFocus(this.undoButton, this.clearButton);
    this.show();
  }

  show() {
    const keys = storedKeys();
    for (const key of keys.filter((key) => !this.cards.has(key))) {
      this.cards.set(key, resultsAt(key).map((result, index) => this.card(result, key, index)));
    }
    const cards = keys.flatMap((key) => this.cards.get(key));
    // Cards that stay are not moved, since that would take away their focus and stop their sound.
    for (const card of [...this.list.children].filter((card) => !cards.includes(card))) {
      handOverFocus(card, this.element);
      card.progress.halt?.();
      silenceIn(card);
      card.remove();
    }
    cards.forEach((card, index) => this.list.children[index] === card || this.list.insertBefore(card, this.list.children[index] ?? null));
    this.nothing.hidden = cards.length > 0;
    this.clearButton.ariaDisabled = cards.length === 0;
    this.undoButton.hidden = this.cleared.size === 0;
  }

  card(result, key, index) {
    const progress = new Progress((isActive) => {
      if (!isActive) handOverFocus(remaking, again);
      remaking.hidden = !isActive;
    });
    const remaking = el("div", { class: "remaking row actions", hidden: true }, progress.stop, progress.status);
    const again = button("Make again", () => this.onAgain(result, progress, onRemade));
    const download = el("a", { class: "button", download: fileName(result.body) }, "Download");
    const inpaint = button("In-paint or vary", () => this.onInpaint(result, download.download), { class: "inpaint" });
    const details = el("p", { class: "quiet" });
    const sound = el("div", {});
    const notes = el("div", { class: "stack tight" });
    let wave = waveform([]);
    const actions = el("div", { class: "row close" }, again, button("Edit", () => this.onEdit(result)), download, inpaint);
    const text = el("p", { class: "clamped", dir: "auto" }, result.body.input?.trim() || "(no text)");
    const card = el("li", { class: "card stack tight" }, text, details, remaking, wave, sound, actions, progress.problem, notes);
    card.progress = progress;

    // The same request and seed give the same sound, so it fills this card instead of making another.
    function onRemade(remade) {
      if (remade.isPartial && result.blob && remade.seconds < result.seconds) return;
      result = remade;
      if (resultsAt(key).length) store(key, index, result);
      showResult();
    }

    function showResult() {
      const { body, blob, seconds, isPartial } = result;
      const lostUpload = UPLOADS.find((name) => body[name] === null);
      const advice = lostUpload ? `To remake it, Edit it and choose its ${lostUpload}.` : "To hear it, make it again.";
      details.textContent = `${seconds.toFixed(1)} s · ${inWords(body)}`;
      wave.replaceWith((wave = waveform(result.peaks)));
      handOverFocus(sound, again);
      silenceIn(sound);
      fill(sound, blob ? player("this result", blob, body.loop && result.rate) : el("p", { class: "player quiet" }, advice));
      const warnings = [isPartial && "This is only the first part. Make again makes all of it.", ...result.notes.map((note) => `Note: ${note}`)];
      fill(notes, warnings.filter(Boolean).map((warning) => el("p", { class: "message warn" }, warning)));
      notes.hidden = !notes.firstChild;
      again.hidden = Boolean(lostUpload);
      inpaint.hidden = !blob || result.makes !== "music";
      download.hidden = !blob;
      URL.revokeObjectURL(download.href);
      if (blob) download.href = URL.createObjectURL(blob);
    }

    showResult();
    return card;
  }
}

// The newest first.
function storedKeys() {
  return Object.keys(localStorage).filter((key) => key.startsWith(STORE)).sort().reverse();
}

function resultsAt(key) {
  return JSON.parse(localStorage.getItem(key) ?? "[]");
}

function store(key, index, { blob, body, ...rest }) {
  const results = resultsAt(key);
  const withoutUploads = Object.entries(body).map(([name, value]) => [name, UPLOADS.includes(name) ? null : value]);
  results[index] = { ...rest, body: Object.fromEntries(withoutUploads) };
  try {
    localStorage.setItem(key, JSON.stringify(results));
  } catch (error) {
    // Long texts have filled the storage, so the oldest result makes room.
    const oldest = storedKeys().findLast((other) => other !== key);
    if (!oldest) throw error;
    localStorage.removeItem(oldest);
    store(key, index, { body, ...rest });
  }
}

function fileName({ input, seed, bpm }) {
  const words = (input || "no text").toLowerCase().replace(/[^\p{L}\p{M}\p{N}]+/gu, "-");
  return `${words.slice(0, 40).replace(/^-|-$/g, "")}-${bpm ? `${bpm}bpm-` : ""}${seed}.wav`;
}
