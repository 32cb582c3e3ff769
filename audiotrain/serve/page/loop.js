// Playing a loop round and round. An <audio loop> element leaves a gap at each turn, and Web Audio leaves none.

const TICK_MS = 100;

// It has the part of an <audio> element's interface that `player` uses.
export class LoopingAudio {
  paused = true;
  #position = 0; // In seconds, when the context's clock was at 0.
  #context = null; // Only while it plays.

  // At any other rate than the sound's own, the browser would resample it, and the seam would no longer fit.
  constructor(rate) {
    this.rate = rate;
  }

  async load(blob) {
    this.buffer ??= await decoded(blob, this.rate);
    this.duration = this.buffer.duration;
  }

  get currentTime() {
    return (this.#position + (this.#context?.currentTime ?? 0)) % this.duration;
  }

  set currentTime(seconds) {
    const wasPlaying = !this.paused;
    this.pause();
    this.#position = seconds;
    if (wasPlaying) this.play();
    this.ontimeupdate();
  }

  play() {
    const offset = this.currentTime;
    this.#context = new AudioContext({ sampleRate: this.rate });
    const source = new AudioBufferSourceNode(this.#context, { buffer: this.buffer, loop: true });
    source.connect(this.#context.destination);
    source.start(0, offset);
    this.ticker = setInterval(this.ontimeupdate, TICK_MS);
    this.paused = false;
    this.onplay();
  }

  pause() {
    if (this.paused) return;
    this.#position = this.currentTime;
    this.#context.close();
    this.#context = null;
    clearInterval(this.ticker);
    this.paused = true;
    this.onpause();
  }
}

export async function decoded(blob, rate) {
  return new OfflineAudioContext(1, 1, rate).decodeAudioData(await blob.arrayBuffer());
}
