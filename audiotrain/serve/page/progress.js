// Making a sound while it plays, with its status and a Stop button for the place that asked for it.

import { button, el, message } from "./dom.js";
import { LivePlayback, peaksOf, Sound } from "./sound.js";

let stopCurrent = () => {};

export class Progress {
  // `onActive` is told when the work begins, and when it has ended and its sound has played.
  constructor(onActive = () => {}) {
    this.onActive = onActive;
    this.stop = button("Stop", () => this.halt(), { "aria-disabled": "true" });
    this.status = el("span", { class: "quiet", role: "status" });
    this.problem = message();
  }

  // `request` is a promise of the body. `onResult` gets what was made, even if that is only a part.
  async perform(makes, request, limits, onResult) {
    stopCurrent();
    const aborter = new AbortController();
    let body;
    let isMaking = true;
    const showStatus = () => {
      if (this.halt !== halt) return;
      const isActive = isMaking || playback.isPlaying;
      this.status.textContent = aborter.signal.aborted ? "Stopped." : statusOf(isMaking, playback.isPlaying, sound.seconds);
      this.stop.ariaDisabled = !isActive;
      this.onActive(isActive);
      if (!isActive) playback.stop();
    };
    const playback = new LivePlayback(showStatus);
    const sound = new Sound((...stretch) => playback.add(...stretch, body.loop));
    const halt = () => {
      if (isMaking || playback.isPlaying) aborter.abort();
      playback.stop();
    };
    this.halt = stopCurrent = halt;
    this.problem.show();
    showStatus();

    let isPartial = false;
    try {
      body = await request;
      await sound.make(makes, body, limits, aborter.signal);
    } catch (error) {
      isPartial = true;
      if (!aborter.signal.aborted) this.report(error.message, "bad");
    }
    isMaking = false;
    if (sound.length) {
      const { seed, seconds, rate, notes } = sound;
      onResult({ makes, body: { ...body, seed }, seconds, rate, notes, isPartial, peaks: peaksOf(sound.parts), blob: sound.blob() });
    }
    showStatus();
  }

  report(text, kind) {
    this.problem.show(text, kind);
    this.problem.scrollIntoView({ block: "nearest" });
  }
}

function statusOf(isMaking, isPlaying, seconds) {
  if (!isMaking) return isPlaying ? "Playing…" : "";
  if (!seconds) return "Waiting for the first sound…";
  return `${isPlaying ? "Playing as it is made" : "Making"}: ${seconds.toFixed(0)} s`;
}
