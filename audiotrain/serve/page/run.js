// The Run view: curves, and checkpoints side by side. It follows a run that is training.

import { json, path } from "./api.js";
import { comparisonForm, sampleAddress, tile } from "./compare.js";
import { command, el, empty, field, fill, handOverFocus, message, number, select, setOptions, svg } from "./dom.js";
import { player } from "./sound.js";

const LIVE_SECONDS = 60; // A run that logged this recently is taken to be training.
const WIDTH = 800; // Of the server's chart coordinates.
const HEIGHT = 260;

export function runView() {
  const chooser = select([], { onchange: showRun });
  const chooserField = field("Run", chooser);
  const nothing = empty("No run is being served", "To see a run's curves and hear its checkpoints, start ", command("serve RUN_DIR"));
  const slot = el("div", {});
  const view = el("div", { class: "stack" }, chooserField, slot);
  const panels = new Map(); // Each run has its own, so a late answer cannot appear under another run's name.
  let limits;

  view.refresh = (contents) => {
    limits = contents.limits;
    setOptions(chooser, contents.runs);
    chooserField.hidden = chooser.length < 2;
    return showRun();
  };

  async function showRun() {
    const name = chooser.value;
    if (!name) return fill(slot, nothing);
    if (!panels.has(name)) panels.set(name, runPanel(name));
    if (slot.firstChild !== panels.get(name)) fill(slot, panels.get(name));
    await panels.get(name).refresh(limits);
  }

  return view;
}

function runPanel(name) {
  const heading = el("div", { class: "row" }, el("h1", {}, name));
  const status = message();
  const losses = el("section", { class: "card stack tight" });
  const comparison = comparisonForm(name);
  const scores = el("section", { class: "card stack tight", "aria-label": "Metrics" });
  const aboutRoundTrips = el("p", { class: "quiet" }, "Each real clip, and then that clip encoded and decoded by the codec at each step.");
  const prompts = el("div", { class: "stack" });
  const samples = el("section", { class: "card stack", "aria-label": "Samples", tabindex: -1 }, el("h2", {}, "Samples made in training"), aboutRoundTrips, prompts);
  const cards = el("div", { class: "stack", hidden: true }, losses, scores, comparison, samples);
  const panel = el("div", { class: "stack" }, heading, status, cards);
  const tiles = new Map(); // So that a refresh leaves a playing sample alone.
  let shownPrompts;

  panel.refresh = async (limits) => {
    try {
      const run = await json(path("api", "runs", name));
      status.show();
      cards.hidden = false;
      fill(heading, headingOf(name, run));
      fill(losses, lossesOf(run));
      scores.hidden = !run.evaluation;
      if (run.evaluation) fill(scores, scoresOf(run.evaluation));
      comparison.hidden = run.is_codec; // It generates from each checkpoint.
      aboutRoundTrips.hidden = !run.is_codec;
      comparison.update(run, limits);
      if (JSON.stringify(run.prompts) !== JSON.stringify(shownPrompts)) showPrompts(run);
    } catch (error) {
      status.show(error.message, "bad");
    }
  };

  function showPrompts({ prompts: newPrompts, is_codec }) {
    shownPrompts = newPrompts;
    const focused = document.activeElement;
    handOverFocus(prompts, samples);
    const nothing = empty("No samples yet", "A run makes them at its first checkpoint, every generate.every_steps steps, and at its end.");
    fill(prompts, newPrompts.length ? newPrompts.map((prompt) => promptRow(prompt, is_codec)) : nothing);
    focused.focus({ preventScroll: true });
  }

  function promptRow(prompt, isCodec) {
    const sampleTile = (title, step, kind) => {
      const address = sampleAddress(name, step, prompt, kind);
      if (!tiles.has(address)) tiles.set(address, tile(title, player(`${title}, prompt ${prompt.number + 1}`, address)));
      return tiles.get(address);
    };
    const [first] = prompt.steps;
    const real = prompt.has_real ? [sampleTile("Real audio", first, "real")] : [];
    if (prompt.has_real && !isCodec) real.push(sampleTile("Codec alone", first, "round_trip"));
    const generated = prompt.steps.map((step) => sampleTile(`Step ${number(step)}`, step, "generated"));
    return el("div", { class: "stack tight" }, el("p", { class: "clamped", dir: "auto" }, prompt.text), el("div", { class: "tiles" }, real, generated));
  }

  return panel;
}

function headingOf(name, run) {
  const isLive = run.idle_seconds !== null && run.idle_seconds < LIVE_SECONDS;
  return [
    el("h1", {}, name),
    el("span", { class: "badge" }, `Step ${number(run.step)}`),
    isLive && el("span", { class: "badge good" }, "Logged within the last minute"),
  ];
}

function lossesOf(run) {
  const title = el("h2", { class: "grow" }, "Loss");
  if (!run.chart) return [title, empty("No steps logged yet", "The curves appear here as the run trains.")];
  const legend = [el("span", { class: "badge" }, "training"), el("span", { class: "badge warn" }, "validation")];
  const verdict = el("p", { class: run.worrying ? "message warn" : "quiet" }, run.verdict);
  return [el("div", { class: "row" }, title, legend), el("div", { class: "chart-frame" }, chart(run.chart)), verdict];
}

function scoresOf({ heading, table: [titles, ...rows], not_measured }) {
  const header = el("tr", {}, el("td", {}), titles.slice(1).map((title) => el("th", { scope: "col" }, title)));
  const lines = rows.map(([title, ...values]) => el("tr", {}, el("th", { scope: "row" }, title), values.map((value) => el("td", {}, value))));
  const reasons = not_measured.map((reason) => el("p", { class: "quiet" }, `Not measured. ${reason}`));
  return [el("h2", {}, "Metrics"), el("p", { class: "quiet" }, `${heading}.`), el("table", { class: "scores" }, header, lines), ...reasons];
}

// Only the curves are stretched, so that the labels keep their size at any width.
function chart({ lines, x_ticks, y_ticks }) {
  const across = (x) => `${(100 * x) / WIDTH}%`;
  const down = (y) => `${(100 * y) / HEIGHT}%`;
  const curves = Object.entries(lines).map(([name, points]) => svg("polyline", { class: name, points: points.join(" ") }));
  return svg(
    "svg",
    { class: "chart", role: "img", "aria-label": "Training and validation loss by step" },
    y_ticks.map(([y]) => svg("line", { x2: "100%", y1: down(y), y2: down(y) })),
    y_ticks.map(([y, label]) => svg("text", { x: -8, y: down(y), dy: 4, "text-anchor": "end" }, label)),
    x_ticks.map(([x, label]) => svg("text", { x: across(x), y: "100%", dy: 20, "text-anchor": "middle" }, label)),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", overflow: "visible" }, curves),
    lines.validation.map(([x, y]) => svg("circle", { cx: across(x), cy: down(y), r: 3 })),
  );
}
