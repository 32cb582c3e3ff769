// The Make view: type, and listen.

import { json } from "./api.js";
import { putBack, requestFrom, setFile, showControls } from "./controls.js";
import { choose, command, el, empty, field, fill, handOverFocus, message, number, select, setOptions } from "./dom.js";
import { History } from "./history.js";
import { Progress } from "./progress.js";

export function makeView() {
  const chooser = select([], { onchange: changeModel });
  const text = el("textarea", { name: "input", rows: 6, dir: "auto", oninput: showCount, onkeydown: submitOnControlEnter });
  const textField = field("Text", text);
  const count = el("p", { class: "quiet" });
  const controls = el("div", { class: "fields" });
  const notice = message();
  const progress = new Progress();
  const form = el(
    "form",
    { class: "card stack", onsubmit: submit, onchange: () => showNotice() },
    el("h1", {}, "Make"),
    field("Model", chooser),
    notice,
    el("div", {}, textField, count),
    controls,
    el("div", { class: "row actions" }, el("button", { class: "primary" }, "Make"), progress.stop, progress.status),
    progress.problem,
  );
  const noModel = empty("No model is being served", "To type and listen, start ", command("serve MODEL"));
  const unheard = message();
  const history = new History({ onAgain: makeAgain, onEdit: edit, onInpaint: inpaint });
  const view = el("div", { class: "columns" }, el("div", { class: "stack" }, noModel, form, unheard), history.element);
  let served = [];
  let limits;
  let lostSettings = []; // Those of the last edited result that the form could not take.

  view.refresh = async (contents) => {
    const { data, unavailable } = await json("v1/models");
    served = data;
    limits = contents.limits;
    setOptions(chooser, served.map((model) => model.id));
    history.element.classList.toggle("can-inpaint", served.some(canInpaint));
    showModel();
    showNotice(lostSettings);
    const reasons = unavailable.map(({ id, reason }) => `${id} cannot be heard. ${reason}`).join("\n");
    unheard.show(reasons, "warn");
    noModel.hidden ||= unavailable.length > 0;
  };

  function chosen() {
    return served.find((model) => model.id === chooser.value);
  }

  function changeModel() {
    handOverFocus(controls, chooser);
    fill(controls);
    showModel();
  }

  function showModel() {
    form.hidden = chooser.length === 0;
    noModel.hidden = !form.hidden;
    const model = chosen();
    if (!model) return;
    const isSpeech = model.makes === "speech";
    textField.firstChild.textContent = isSpeech ? "Text to say" : "Text that describes the music";
    text.placeholder = isSpeech ? "Is it raining? Then take a coat." : model.default_caption || "calm piano, 90 bpm";
    text.required = isSpeech;
    showControls(controls, model, limits);
  }

  // Says which of the user's choices the server no longer has.
  function showNotice(lost = []) {
    lostSettings = lost;
    const gone = [...form.querySelectorAll("select:invalid")].map((menu) => menu.validationMessage);
    const unset = lost.length && `Not put back from that result: ${lost.join(", ")}.`;
    notice.show([...gone, unset].filter(Boolean).join("\n"), "warn");
  }

  function showCount() {
    count.textContent = `${number(text.value.length)} ${text.value.length === 1 ? "character" : "characters"}`;
  }

  function submitOnControlEnter(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  }

  function submit(event) {
    event.preventDefault();
    progress.perform(chosen().makes, requestFrom(form, chosen(), limits), limits, (result) => history.add(result));
  }

  function makeAgain({ makes, body }, cardProgress, onResult) {
    cardProgress.perform(makes, body, limits, onResult);
  }

  function edit({ body }) {
    const isServed = served.some((model) => model.id === body.model); // A model's own name may end in @ and digits.
    const [, name, step] = (!isServed && body.model.match(/^(.+)@(\d+)$/)) || [null, body.model];
    choose(chooser, name);
    changeModel();
    text.value = "";
    showNotice(putBack(form, body, step));
    showCount();
    text.focus();
    notice.scrollIntoView({ block: "nearest" });
  }

  function inpaint({ body, blob }, fileName) {
    if (!canInpaint(chosen())) {
      choose(chooser, served.find(canInpaint).id);
      changeModel();
    }
    text.value = body.input ?? "";
    form.elements.loop.checked = Boolean(body.loop);
    showCount();
    showNotice();
    setFile(form.elements.recording, blob, fileName);
    form.elements.from.focus();
  }

  showCount();
  return view;
}

function canInpaint(model) {
  return Boolean(model?.controls.includes("recording"));
}
