// The Run view: curves, and checkpoints side by side. It follows a run that is training.

import { json, models, path } from "./api.js";
import { command, el, empty, field, fill, message, number, select, svg } from "./dom.js";
import { make, player } from "./sound.js";

const REFRESH_MS = 3000;
const LIVE_SECONDS = 60; // A run that logged this recently is taken to be training.
const WIDTH = 800; // Of the server's chart coordinates.
const HEIGHT = 260;
const COMPARED = 5;

export async function runView({ runs, limits }) {
  if (!runs.length) {
    return empty("No run is being served", "To see a run's curves and hear its checkpoints, start ", command("serve RUN_DIR"));
  }
  const chooser = select(runs, { onchange: changeRun });
  const heading = el("div", { class: "row" });
  const status = message();
  const losses = el("section", { class: "card stack tight" });
  const prompts = el("div", { class: "stack" });
  const comparison = comparisonForm(() => ({ name: chooser.value, checkpoints: run.checkpoints }), limits);
  const samples = el("section", { class: "card stack" }, el("h2", {}, "Samples made in training"), prompts);
  const view = el("div", { class: "stack" }, runs.length > 1 && field("Run", chooser), heading, status, losses, samples, comparison);
  const tiles = new Map(); // So that a refresh leaves a playing sample alone.
  let run = null;

  function changeRun() {
    comparison.clear();
    refresh();
  }

  async function refresh() {
    const name = chooser.value;
    try {
      const previous = run;
      run = { name, ...(await json(path("api", "runs", name))) };
      status.show();
      fill(heading, headingOf(run));
      fill(losses, lossesOf(run));
      if (previous?.name !== name || JSON.stringify(previous.prompts) !== JSON.stringify(run.prompts)) showPrompts();
    } catch (error) {
      status.show(error.message, "bad");
    }
  }

  function showPrompts() {
    const nothing = empty("No samples yet", "A run makes them every generate.every_steps steps, and at its end.");
    fill(prompts, run.prompts.length ? run.prompts.map(promptRow) : nothing);
  }

  function promptRow(prompt) {
    const sampleTile = (title, step, kind) => {
      const address = path("api", "runs", run.name, "samples", step, prompt.number, kind);
      if (!tiles.has(address)) tiles.set(address, tile(title, player(`${title}, prompt ${prompt.number + 1}`, address)));
      return tiles.get(address);
    };
    const [first] = prompt.steps;
    const real = prompt.has_real ? [sampleTile("Real audio", first, "real"), sampleTile("Codec alone", first, "round_trip")] : [];
    const generated = prompt.steps.map((step) => sampleTile(`Step ${number(step)}`, step, "generated"));
    return el("div", { class: "stack tight" }, el("p", { class: "clamped" }, prompt.text), el("div", { class: "tiles" }, real, generated));
  }

  async function follow() {
    if (!view.isConnected) return;
    if (!document.hidden) await refresh();
    setTimeout(follow, REFRESH_MS);
  }

  await refresh();
  setTimeout(follow, REFRESH_MS);
  return view;
}

function headingOf(run) {
  const isLive = run.idle_seconds !== null && run.idle_seconds < LIVE_SECONDS;
  return [
    el("h1", {}, run.name),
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

function tile(title, ...content) {
  return el("div", { class: "tile" }, el("span", { class: "quiet" }, title), ...content);
}

function comparisonForm(currentRun, limits) {
  const text = el("input", { maxlength: limits.characters, placeholder: "Your own text", "aria-label": "Text to compare on" });
  const submit = el("button", { class: "primary" }, "Compare");
  const results = el("div", { class: "tiles" });
  const status = message();
  const form = el(
    "form",
    { class: "card stack tight", onsubmit: compare },
    el("h2", {}, "Compare checkpoints"),
    el("p", { class: "quiet" }, "The best and the latest are given one text and one seed. To use one, give --checkpoint its step."),
    el("div", { class: "row" }, el("div", { class: "grow" }, text), submit),
    status,
    results,
  );
  form.clear = () => fill(results);

  async function compare(event) {
    event.preventDefault();
    const { name, checkpoints } = currentRun();
    if (!checkpoints.length) return status.show("This run has saved no checkpoint yet.", "warn");
    form.clear();
    submit.disabled = true;
    try {
      const { makes } = (await models()).find((model) => model.id === name);
      const chosen = checkpoints.filter((checkpoint, index) => checkpoint.best || index >= checkpoints.length - COMPARED);
      let seed;
      for (const { step, loss, best } of chosen) {
        const title = `Step ${number(step)}`;
        status.show(`Making ${title.toLowerCase()}…`, "busy");
        const sound = await make(makes, { model: `${name}@${step}`, input: text.value, seed });
        seed = sound.seed;
        const score = loss !== null && el("span", { class: best ? "badge good" : "quiet" }, `${best ? "best, " : ""}loss ${loss.toFixed(3)}`);
        results.append(tile(title, player(`${title} on your text`, sound.blob), score));
      }
      status.show();
    } catch (error) {
      status.show(error.message, "bad");
    }
    submit.disabled = false;
  }

  return form;
}
