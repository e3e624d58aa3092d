// The recording booth's microphone and controls. A take shows as saved only when the kernel says so.
// `keyOf` comes from keys.js.

const HEAD = 0.3; // seconds dropped from a take's start, which hold the key's press and release
const TAIL = 0.15; // and from its end
const MOST = 2.4e6; // samples, or 50 s at 48 kHz: Jupyter drops a message of over 10 MB
const PATIENCE = 8000; // milliseconds after which a silent kernel is reported
const RAW = { autoGainControl: false, noiseSuppression: false, echoCancellation: false };
const TAP = `registerProcessor("tap", class extends AudioWorkletProcessor {
  process([channels]) { if (channels.length) this.port.postMessage(channels); return true; }
});`;
const REFUSALS = {
  NotAllowedError:
    "The microphone was refused. Allow it with the icon in the address bar, and in your system's " +
    "privacy settings. Then press Space again.",
  NotFoundError: "No microphone was found. Plug one in, and press Space again.",
  NotReadableError: "The microphone cannot be opened. Close other programs that use it.",
};
const NO_KERNEL = "The kernel is busy or was restarted. After a restart, run this cell again.";
const INSECURE = "A browser gives the microphone only to pages at localhost or https. Use either.";

/** Call `hear(channels, rate)` with each block of a track's samples, until the track is stopped. */
async function capture(track, hear, signal) {
  if (window.MediaStreamTrackProcessor) {
    // Chromium's own blocks. Web Audio runs on the loudspeaker's clock, and can drop some.
    const reader = new MediaStreamTrackProcessor({
      track,
      maxBufferSize: 1000,
    }).readable.getReader();
    for (let block; (block = (await reader.read()).value); block.close()) {
      const channels = Array.from({ length: block.numberOfChannels }, (_, planeIndex) => {
        const samples = new Float32Array(block.numberOfFrames);
        block.copyTo(samples, { planeIndex, format: "f32-planar" });
        return samples;
      });
      hear(channels, block.sampleRate);
    }
    return;
  }
  const context = new AudioContext({ latencyHint: "playback" });
  signal.onabort = () => context.close();
  await context.audioWorklet.addModule(`data:text/javascript,${encodeURIComponent(TAP)}`);
  const tap = new AudioWorkletNode(context, "tap"); // its output is silence
  tap.port.onmessage = ({ data }) => hear(data, context.sampleRate);
  context
    .createMediaStreamSource(new MediaStream([track]))
    .connect(tap)
    .connect(context.destination);
}

class Booth {
  constructor(model, el) {
    this.model = model;
    this.view = Math.random().toString(36); // replies reach every view of the widget
    this.sentences = model.get("sentences");
    this.takes = model.get("takes");
    this.last = model.get("start"); // the sentence that was recorded last
    this.at = this.nextMissing();
    this.state = "idle"; // then "opening", "starting", "recording" and "saving"
    this.microphone = null; // while it is on, its AbortController
    this.peak = this.sinceMeter = 0;
    this.keys = {
      " ": ["Record", "Space", () => (this.isTaking ? this.stop() : this.start())],
      p: ["Play", "P", () => this.play()],
      r: ["Redo", "R", () => this.start(this.target)],
      arrowleft: ["Back", "←", () => this.go(this.at - 1)],
      arrowright: ["Skip", "→", () => this.go(this.at + 1)],
      escape: ["Cancel", "Esc", () => this.isTaking && this.rest("Cancelled.")],
      m: ["Microphone", "M", () => (this.microphone ? this.close() : this.open())],
    };
    this.build(el);
    this.rest("Press Space to record, or M to try the microphone first.");
  }

  get isTaking() {
    return this.state === "starting" || this.state === "recording";
  }

  /** The sentence that Play and Redo mean: the one on show, or the last one if it has no take. */
  get target() {
    return this.takes[this.at] == null && this.last >= 0 ? this.last : this.at;
  }

  nextMissing() {
    const later = this.takes.indexOf(null, this.last + 1);
    return [later, this.takes.indexOf(null), this.last].find((number) => number >= 0);
  }

  build(el) {
    el.innerHTML = `
      <div class="tk-booth tex2jax_ignore mathjax_ignore" tabindex="0" role="application"
          aria-label="Recording booth. Space starts and stops a take.">
        <div class="tk-top"><b data-part="place"></b><span data-part="tally"></span></div>
        <p data-part="sentence" dir="auto" tabindex="0" aria-live="polite"></p>
        <div class="tk-top">
          <meter data-part="meter" aria-label="Level in dB" min="-60" max="0" value="-60"
            low="-12" high="-3" optimum="-30"></meter>
          <span data-part="device"></span><span data-part="clock" role="timer"></span>
        </div>
        <div data-part="buttons"></div><audio data-part="audio"></audio>
        <div data-part="status" role="status"></div>
        <div data-part="problem" role="alert"></div>
        <div class="tk-hint">Click here, or press Tab, to use the keys</div>
      </div>`;
    const root = (this.root = el.firstElementChild);
    for (const part of root.querySelectorAll("[data-part]")) this[part.dataset.part] = part;
    this.sentence.lang = this.model.get("language");
    for (const [label, key, act] of Object.values(this.keys)) {
      const button = this.buttons.appendChild(document.createElement("button"));
      button.innerHTML = `<span>${label}</span> <kbd>${key}</kbd>`;
      button.onclick = act;
    }
    // JupyterLab would take M and R for the cell. It is left the keys with Ctrl, as to save.
    this.shield = ({ ctrlKey, metaKey }) =>
      root.toggleAttribute("data-lm-suppress-shortcuts", !ctrlKey && !metaKey);
    window.addEventListener("keydown", this.shield, true);
    root.onmousedown = (event) => {
      event.preventDefault(); // a button that kept the focus would take the space bar
      root.focus({ preventScroll: true });
    };
    root.onkeydown = (event) => {
      const key = keyOf(event);
      if (event.ctrlKey || event.metaKey || event.altKey || !this.keys[key]) return;
      if (key === " " && event.target.matches("button")) return;
      event.preventDefault();
      event.stopPropagation();
      if (!event.repeat || key.startsWith("arrow")) this.keys[key][2]();
    };
  }

  /** Turn the microphone on, and return whether that worked. */
  async open() {
    if (this.state !== "idle") return false;
    if (this.microphone) return true;
    const microphone = (this.microphone = new AbortController());
    const { signal } = microphone;
    const fail = (problem) => signal.aborted || this.close(problem);
    this.show("opening", "Allow the microphone if the browser asks.");
    try {
      if (!navigator.mediaDevices) throw new Error(INSECURE);
      const [track] = (await navigator.mediaDevices.getUserMedia({ audio: RAW })).getTracks();
      if (signal.aborted) return track.stop();
      signal.addEventListener("abort", () => track.stop());
      track.onended = () => fail("The microphone was disconnected. Plug it in, and press Space.");
      const hear = (channels, rate) => signal.aborted || this.hear(channels, rate);
      capture(track, hear, signal).catch((error) => fail(error.message));
      this.device.textContent = track.label;
      this.rest("The microphone is on. Set its gain so that the meter never turns red.");
    } catch (error) {
      fail(REFUSALS[error.name] ?? error.message);
    }
    return !signal.aborted;
  }

  close(problem) {
    this.microphone?.abort();
    this.microphone = null;
    this.meter.value = -60;
    this.device.textContent = "";
    if (this.state !== "saving") this.rest("The microphone is off.", problem);
  }

  hear(channels, rate) {
    const mono = channels[0].map(
      (_, i) => channels.reduce((sum, c) => sum + c[i], 0) / channels.length,
    );
    for (const samples of channels)
      for (const value of samples) this.peak = Math.max(this.peak, Math.abs(value));
    if (this.isTaking) {
      this.samples.set(mono, this.length);
      Object.assign(this, { rate, length: this.length + mono.length });
      if (this.state === "starting" && this.length >= HEAD * rate)
        this.show("recording", "Speak now.");
      if (this.length >= MOST) this.stop();
    }
    if ((this.sinceMeter += mono.length) < rate / 10) return;
    this.meter.value = Math.max(-60, 20 * Math.log10(this.peak));
    this.clock.textContent = this.isTaking ? `${(this.length / rate).toFixed(1)} s` : "";
    this.peak = this.sinceMeter = 0;
  }

  async start(number = this.at) {
    if (!(await this.open())) return;
    this.audio.pause();
    this.samples ??= new Float32Array(MOST + 2 ** 16); // with room for the last block
    Object.assign(this, { at: number, length: 0 });
    this.show("starting", "");
  }

  stop() {
    if (this.state === "starting") return this.rest("Cancelled."); // a double press
    const { rate, length } = this;
    const take = this.samples.slice(Math.round(HEAD * rate), length - Math.round(TAIL * rate));
    this.show("saving", "Saving…");
    this.timer = setTimeout(() => this.show("saving", "Not saved yet.", NO_KERNEL), PATIENCE);
    this.send({ number: this.at, rate }, take.buffer);
  }

  send(request, ...buffers) {
    try {
      this.model.send({ view: this.view, ...request }, undefined, buffers);
    } catch {
      this.show("saving", request.rate ? "Not saved." : "", NO_KERNEL); // and no more takes
    }
  }

  play() {
    if (this.state !== "idle") return;
    if (this.takes[this.target] == null) return this.rest("There is no take to play yet.");
    this.send({ number: this.target });
  }

  receive({ view, number, rate, takes, problem }, buffers) {
    if (view !== this.view) return;
    if (rate) {
      clearTimeout(this.timer);
      if (problem) return this.rest("Not saved.", problem);
      Object.assign(this, { takes, last: number });
      if (takes[number])
        return this.rest("Saved with a warning. Space records it again; → keeps it.");
      this.at = this.nextMissing();
      this.rest(
        takes.includes(null) ? `Saved sentence ${number + 1}.` : "Saved. All are recorded.",
      );
    } else if (this.state === "idle") {
      if (problem) return this.rest("It cannot be played.", problem);
      URL.revokeObjectURL(this.audio.src);
      this.audio.src = URL.createObjectURL(new Blob(buffers, { type: "audio/wav" }));
      this.audio.play().catch(() => {}); // a new take may interrupt it
      this.rest(`Playing sentence ${number + 1}.`);
    }
  }

  go(number) {
    if (this.state !== "idle" || !(number in this.sentences)) return;
    this.audio.pause();
    this.at = number;
    this.rest(
      this.takes[number] == null ? "Not recorded yet." : "Recorded. Space records it again.",
    );
  }

  /** Wait for a key, with a problem or else the warnings of the take on show. */
  rest(status, problem = this.takes[this.at]) {
    this.show("idle", status, problem);
  }

  show(state, status, problem) {
    const { at, takes } = this;
    this.state = this.root.dataset.state = state;
    const texts = [
      [this.place, `Sentence ${at + 1} of ${takes.length}${takes[at] == null ? "" : " ✓"}`],
      [this.tally, `${takes.filter((take) => take != null).length} recorded`],
      [this.buttons.querySelector("span"), this.isTaking ? "Stop" : "Record"],
      [this.status, status],
      [this.sentence, this.sentences[at]],
      [this.problem, problem ?? ""],
    ];
    // A screen reader would read an unchanged sentence again, into the take.
    for (const [part, text] of texts) if (part.textContent !== text) part.textContent = text;
    if (!this.isTaking) this.clock.textContent = "";
    this.buttons.lastChild.ariaPressed = Boolean(this.microphone);
  }
}

export default {
  render({ model, el }) {
    const booth = new Booth(model, el);
    const receive = (reply, buffers) => booth.receive(reply, buffers);
    model.on("msg:custom", receive);
    return () => {
      model.off("msg:custom", receive);
      window.removeEventListener("keydown", booth.shield, true);
      booth.audio.pause();
      booth.close();
    };
  },
};
