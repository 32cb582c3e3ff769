// The Data view: hear clips beside their text, and correct a table of labels.

import { json, path } from "./api.js";
import { button, clock, command, el, empty, field, fill, message, number, select } from "./dom.js";
import { player } from "./sound.js";

const PAGE = 25;
const TYPING_MS = 200;
const READING_MS = 1000;
const LOW_CONFIDENCE = 0.6;
const CONFLICT = 409;

export async function dataView({ datasets, limits }) {
  if (!datasets.length) {
    return empty("No data is being served", "To hear clips and correct their text, start ", command("serve FOLDER"));
  }
  const chooser = select(datasets, { onchange: () => show(0) });
  const search = el("input", { type: "search", maxlength: 200, placeholder: "Search text, files and problems", "aria-label": "Search", oninput: soon });
  const onlyProblems = el("input", { type: "checkbox", onchange: () => show(0) });
  const heading = el("div", { class: "row" });
  const status = message();
  const list = el("ol", { class: "stack tight", "aria-label": "Clips", tabindex: -1 });
  const pager = el("div", { class: "row" });
  const filters = el("div", { class: "row" }, el("div", { class: "grow" }, search), el("label", { class: "check" }, onlyProblems, "Only with problems"));
  const view = el("div", { class: "stack" }, datasets.length > 1 && field("Dataset", chooser), heading, filters, status, list, pager);
  const drafts = new Map(); // Text that is typed and not saved, which outlasts a search or a turn of the page.
  let timer;
  let latest = 0;

  function soon() {
    clearTimeout(timer);
    timer = setTimeout(() => show(0), TYPING_MS);
  }

  async function show(offset) {
    const asked = ++latest;
    const name = chooser.value;
    const address = path("api", "data", name, "clips");
    const query = new URLSearchParams({ search: search.value, problems: onlyProblems.checked, offset, limit: PAGE });
    const page = await json(`${address}?${query}`).catch((error) => ({ ready: true, failure: error.message }));
    if (asked !== latest) return;
    const access = el("span", { class: "badge" }, page.editable ? "Corrections are saved to its table" : "Read-only");
    fill(heading, el("h1", {}, name), "editable" in page && access);
    fill(list);
    fill(pager);
    if (!page.ready) {
      status.show("Reading the clips. The first time, a large folder takes minutes…", "busy");
      timer = setTimeout(() => show(offset), READING_MS);
      return;
    }
    status.show(page.failure, "bad");
    if (page.failure) return;
    const isFiltered = search.value || onlyProblems.checked;
    const nothing = isFiltered ? empty("No clip matches", "Try fewer words, or all clips.") : empty("No clips", "No audio was found here.");
    fill(list, page.total ? page.clips.map((clip) => clipCard(clip, address, page.editable, drafts, limits)) : el("li", {}, nothing));
    if (page.total) showPager(offset, page.total);
  }

  function showPager(offset, total) {
    const turn = async (to) => {
      await show(to);
      list.focus();
      scrollTo(0, 0);
    };
    const range = `${number(offset + 1)} to ${number(Math.min(offset + PAGE, total))} of ${number(total)}, the most doubtful first`;
    fill(
      pager,
      el("span", { class: "quiet grow" }, range),
      button("Previous", () => turn(offset - PAGE), { disabled: offset === 0 }),
      button("Next", () => turn(offset + PAGE), { disabled: offset + PAGE >= total }),
    );
  }

  addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
  await show(0);
  view.isKept = true;
  return view;
}

function clipCard(clip, listAddress, isEditable, drafts, limits) {
  const address = `${listAddress}/${path(clip.id)}`;
  const badges = el("div", { class: "row" });
  const card = el("li", { class: "card stack tight" }, badges, clip.has_audio && player(clip.name, `${address}/audio`));
  fill(badges, badgesOf(clip));
  if (!isEditable) {
    card.append(el("p", {}, clip.text));
    return card;
  }

  const text = el("textarea", { class: "line", rows: 1, maxlength: limits.characters, "aria-label": "Text", oninput: showState, onkeydown: saveOnEnter });
  const save = button("Save", () => send({ text: text.value }), { class: "primary" });
  const leave = button("", () => send({ left_out: !clip.left_out }));
  const status = message();
  // A draft keeps the revision that it was begun on, or it could replace an edit that its writer never saw.
  clip = { ...clip, revision: drafts.get(address)?.revision ?? clip.revision };
  text.value = drafts.get(address)?.text ?? clip.text;
  card.append(el("div", { class: "row" }, el("div", { class: "grow" }, text), save, leave), status);

  function showState() {
    save.disabled = text.value === clip.text;
    if (save.disabled) {
      drafts.delete(address);
    } else {
      drafts.set(address, { text: text.value, revision: clip.revision });
    }
    leave.textContent = clip.left_out ? "Put back" : "Leave out";
    card.classList.toggle("left-out", clip.left_out);
    fill(badges, badgesOf(clip, !save.disabled));
  }

  function saveOnEnter(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    save.click();
  }

  async function send(change) {
    status.show("Saving…", "busy");
    try {
      clip = await json(address, { method: "PATCH", body: { revision: clip.revision, ...change } });
      if (change.text === text.value) text.value = clip.text;
      status.show("Saved.", "good");
    } catch (error) {
      const isConflict = error.status === CONFLICT;
      if (isConflict) clip = await json(address).catch(() => clip);
      status.show(isConflict ? `${error.message}\nYours is not saved. Do it again to replace theirs.` : error.message, "bad");
    }
    showState();
  }

  showState();
  return card;
}

function badgesOf(clip, isDraft = false) {
  const place = [clip.name, clip.start > 0 && `at ${clock(clip.start)}`, clip.seconds && `${clip.seconds.toFixed(1)} s`, clip.details];
  const isDoubtful = clip.confidence < LOW_CONFIDENCE && !clip.corrected;
  return [
    el("span", { class: "quiet grow" }, place.filter(Boolean).join(" · ")),
    ...clip.problems.map((problem) => el("span", { class: "badge bad" }, problem)),
    clip.left_out && el("span", { class: "badge warn" }, "left out"),
    clip.corrected && !isDraft && el("span", { class: "badge good" }, "corrected"),
    clip.confidence !== null && el("span", { class: isDoubtful ? "badge warn" : "badge" }, `confidence ${clip.confidence.toFixed(2)}`),
  ];
}
