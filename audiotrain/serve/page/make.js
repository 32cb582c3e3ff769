// The Make view: type, and listen.

import { models } from "./api.js";
import { controlsFor, putBack, requestFrom } from "./controls.js";
import { button, command, el, empty, field, fill, message, number, select } from "./dom.js";
import { History } from "./history.js";
import { LivePlayback, make } from "./sound.js";

export async function makeView({ limits, runs }) {
  const all = await models();
  if (!all.length && runs.length) {
    return empty("No checkpoint yet", "This run can be heard once it has saved one. Come back then.");
  }
  if (!all.length) {
    return empty("No model is being served", "To type and listen, start ", command("serve MODEL"));
  }

  const chooser = select(all.map((model) => model.id), { name: "model", onchange: showControls });
  const text = el("textarea", { name: "input", rows: 6, maxlength: limits.characters, oninput: showCount, onkeydown: submitOnControlEnter });
  const textField = field("Text", text);
  const count = el("span", { class: "quiet grow" });
  const controls = el("div", { class: "fields" });
  const status = message();
  const submit = el("button", { class: "primary" }, "Make");
  const stop = button("Stop", () => current?.(), { hidden: true });
  const form = el(
    "form",
    { class: "card stack", onsubmit: submitForm },
    el("h1", {}, "Make"),
    field("Model", chooser),
    textField,
    controls,
    el("div", { class: "row" }, count, stop, submit),
    status,
  );
  const history = new History({ onAgain: (result) => perform(result.makes, result.body), onEdit: edit });
  let current = null; // Stops what is being made or played.

  function chosen() {
    return all.find((model) => model.id === chooser.value);
  }

  function showControls() {
    const model = chosen();
    const isSpeech = model.makes === "speech";
    textField.firstChild.textContent = isSpeech ? "Text to say" : "Text that describes the music";
    text.placeholder = isSpeech ? "Is it raining? Then take a coat." : model.default_caption || "calm piano, 90 bpm";
    text.required = isSpeech;
    fill(controls, controlsFor(model, limits));
  }

  function showCount() {
    count.textContent = `${number(text.value.length)} of ${number(limits.characters)} characters`;
  }

  function submitOnControlEnter(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  }

  function submitForm(event) {
    event.preventDefault();
    perform(chosen().makes, requestFrom(form, limits));
  }

  function edit({ body }) {
    const model = all.find(({ id }) => id === body.model || id === body.model.replace(/@\d+$/, ""));
    if (model) chooser.value = model.id;
    showControls();
    putBack(form, body);
    showCount();
    text.focus();
  }

  async function perform(makes, request) {
    current?.();
    const playback = new LivePlayback();
    const aborter = new AbortController();
    const halt = () => {
      aborter.abort();
      playback.stop();
    };
    current = halt;
    stop.hidden = false;
    status.show("Waiting for the first sound…", "busy");

    let seconds = 0;
    const onSamples = (samples, rate, channels) => {
      playback.add(samples, rate, channels);
      seconds += samples.length / channels / rate;
      status.show(`Playing as it is made: ${seconds.toFixed(0)} s so far`, "busy");
    };
    let outcome = [];
    try {
      const body = await request;
      const { seed, ...sound } = await make(makes, body, { signal: aborter.signal, onSamples });
      history.add({ makes, body: { ...body, seed }, ...sound });
      status.show("Playing…");
      await playback.ended;
    } catch (error) {
      outcome = aborter.signal.aborted ? ["Stopped."] : [error.message, "bad"];
    }
    playback.stop();
    if (current !== halt) return;
    current = null;
    status.show(...outcome);
    if (document.activeElement === stop) submit.focus();
    stop.hidden = true;
  }

  showControls();
  showCount();
  const view = el("div", { class: "columns" }, form, history.element);
  view.isKept = true; // With its sounds, while another view is shown.
  return view;
}
