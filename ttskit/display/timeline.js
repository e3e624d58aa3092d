// A clip against time: its waveform, mel and symbols, a playhead, and the two ends of its cut.
// All times are seconds into the recording. widgets.py joins the explorer's scripts into one.

const SHORTEST = 0.05; // seconds of a cut, and of the span on show
const LANES = 5; // lines over which crowded symbols are spread

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Return a new element. Children that are strings stay text, whatever markup they hold. */
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Return round numbers between two values, each with its label, at least 70 pixels apart. */
function ticksOf(from, to, pixels) {
  const least = ((to - from) * 70) / pixels;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((n) => n * power).find((each) => each >= least);
  const digits = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
  const first = Math.ceil(from / step);
  const ticks = Array.from({ length: to / step - first + 1 }, (_, n) => (first + n) * step);
  return ticks.map((value) => [value, value.toFixed(digits)]);
}

/** Return a WAV file of mono 16-bit samples. */
function toWav(samples, rate) {
  const size = samples.byteLength;
  const words = (...values) => new Uint32Array(values);
  const format = words(16, 0x10001, rate, 2 * rate, 0x100002); // PCM, 1 channel; 2 bytes, 16 bits
  const parts = ["RIFF", words(36 + size), "WAVEfmt ", format, "data", words(size), samples];
  return new Blob(parts, { type: "audio/wav" });
}

class Timeline {
  /** `onCut` is called when a drag of either end is over. */
  constructor(onCut) {
    this.audio = make("audio");
    this.canvas = make("canvas");
    this.symbols = make("div", { className: "tk-symbols" });
    this.ticks = make("div", { className: "tk-ticks" });
    this.playhead = make("div", { className: "tk-playhead" });
    this.shades = [0, 1].map(() => make("div", { className: "tk-shade" }));
    this.handles = ["start", "end"].map((name) =>
      make("div", { className: "tk-handle", title: `Drag to move the ${name}` }),
    );
    this.bands = make("span");
    this.neighbours = []; // the recording's other segments, each with an `id` and a `cut`
    const overlays = [...this.shades, this.bands, this.playhead, ...this.handles];
    this.stage = make("div", { className: "tk-stage" }, this.canvas, ...overlays);
    this.element = make(
      "div",
      { className: "tk-timeline" },
      this.symbols,
      this.stage,
      this.ticks,
      this.audio,
    );

    this.handles.forEach((handle, side) => {
      handle.onpointerdown = (event) => handle.setPointerCapture(event.pointerId);
      handle.onpointermove = (event) => {
        if (handle.hasPointerCapture(event.pointerId)) this.move(side, this.timeAt(event));
      };
      handle.onpointerup = () => onCut(side);
    });
    this.canvas.onclick = (event) => {
      const time = this.timeAt(event);
      this.play(time, time < this.cut[1] ? this.cut[1] : Infinity);
    };
    this.stage.onwheel = (event) => {
      const [from, to] = this.span;
      const slide = (event.shiftKey ? event.deltaX || event.deltaY : event.deltaX) / 1000;
      if (event.ctrlKey)
        this.zoom(Math.exp(-clamp(event.deltaY, -30, 30) / 100), this.timeAt(event));
      else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY))
        this.look(from + slide * (to - from), to - from);
      else return;
      event.preventDefault();
    };
    this.audio.onplay = this.audio.onended = () => this.follow();
    this.resizing = new ResizeObserver(() => this.draw());
    this.resizing.observe(this.stage);
    this.show(null);
  }

  /** Show the kernel's media for a clip, or nothing. `cut` is its start and end, if moved. */
  show(media, cut) {
    this.audio.pause();
    this.media = media;
    this.range = media?.samples.length ? media.wave : media?.picture ? media.mel : null;
    this.span = this.range ?? [0, 1];
    this.playing = null;
    this.lanes = 0;
    this.setCut(cut);
    this.time = this.cut[0];
    this.draw();
  }

  setCut(cut) {
    const times = cut ?? (this.media?.samples.length ? this.media.cut : this.span);
    this.cut = times.map((time) => clamp(time, ...(this.range ?? [0, 1])));
    this.moved = false;
    this.place();
  }

  /** Move the start (side 0) or the end (side 1), to the millisecond. */
  move(side, time) {
    const [first, last] = this.range;
    const limits = side ? [this.cut[0] + SHORTEST, last] : [first, this.cut[1] - SHORTEST];
    const before = this.cut[side];
    this.cut[side] = clamp(Math.round(time * 1000) / 1000, ...limits);
    this.moved ||= this.cut[side] !== before;
    this.reveal(this.cut[side]);
  }

  /** Play from one time to another. The player gets just those samples, so a cut is heard exactly. */
  play(from = this.cut[0], to = this.cut[1]) {
    if (!this.media?.samples.length) return;
    const { samples, rate, wave } = this.media;
    const [first, last] = [from, to].map((t) => Math.round((clamp(t, ...wave) - wave[0]) * rate));
    if (last <= first) return;
    this.playing = from = Math.max(from, wave[0]);
    URL.revokeObjectURL(this.audio.src);
    this.audio.src = URL.createObjectURL(toWav(samples.subarray(first, last), rate));
    this.audio.play().catch(() => {}); // refused only when the next clip cuts it short
  }

  /** Pause, or play on from the playhead to the end of the cut. */
  toggle() {
    const [start, end] = this.cut;
    if (this.audio.paused) return this.play(this.time < end - SHORTEST ? this.time : start);
    this.audio.pause();
    this.follow(); // on a busy machine, the last frame that was drawn can be far behind
  }

  follow() {
    if (this.playing === null) return;
    cancelAnimationFrame(this.frame);
    this.time = this.audio.ended ? this.cut[0] : this.playing + this.audio.currentTime;
    if (this.audio.paused) return this.place();
    this.reveal(this.time);
    this.frame = requestAnimationFrame(() => this.follow());
  }

  seek(time) {
    if (!this.range) return;
    this.time = clamp(time, ...this.range);
    if (!this.audio.paused) this.play(this.time, this.time < this.cut[1] ? this.cut[1] : Infinity);
    else this.playing = null;
    this.reveal(this.time);
  }

  zoom(factor, around = clamp(this.time, ...this.span)) {
    const [from, to] = this.span;
    const width = Math.max((to - from) / factor, SHORTEST);
    this.look(around - ((around - from) / (to - from)) * width, width);
  }

  reveal(time) {
    const [from, to] = this.span;
    if (time < from || time > to) this.look(time - (to - from) / 8, to - from);
    this.place();
  }

  look(from, width) {
    if (!this.range) return;
    const [first, last] = this.range;
    width = Math.min(width, last - first);
    from = clamp(from, first, last - width);
    this.span = [from, from + width];
    this.draw();
  }

  timeAt(event) {
    const box = this.canvas.getBoundingClientRect();
    return this.span[0] + ((event.clientX - box.left) / box.width) * (this.span[1] - this.span[0]);
  }

  /** Return how far across the picture a time lies, from 0 to 1. */
  across(time) {
    return (time - this.span[0]) / (this.span[1] - this.span[0]);
  }

  place() {
    const percent = (time) => `${100 * this.across(time)}%`;
    this.element.hidden = this.media && !this.range;
    this.playhead.style.left = percent(this.time);
    this.playhead.hidden = !this.media?.samples.length;
    this.shades[0].style.cssText = `left: 0; width: ${percent(Math.max(this.cut[0], this.span[0]))}`;
    this.shades[1].style.cssText = `right: 0; left: ${percent(this.cut[1])}`;
    this.handles.forEach((handle, side) => {
      handle.style.left = percent(this.cut[side]);
      handle.hidden = !this.media?.movable;
    });
    const band = (className, [from, to], ...label) => {
      const [left, right] = [from, to].map((time) => 100 * clamp(this.across(time), 0, 1));
      const style = `left: ${left}%; width: ${right - left}%`;
      return make("div", { className, style, hidden: right <= left }, ...label);
    };
    this.bands.replaceChildren(
      ...this.neighbours.map(({ id, cut }) => band("tk-neighbour", cut, id)),
      ...this.neighbours.map(({ cut }) => band("tk-overlap", this.shared(cut))),
    );
  }

  /** Return the part of a span that lies in the cut. If there is none, it ends before it starts. */
  shared([start, end]) {
    return [Math.max(start, this.cut[0]), Math.min(end, this.cut[1])];
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.stage;
    Object.assign(this.canvas, {
      width: width * devicePixelRatio,
      height: height * devicePixelRatio,
    });
    this.symbols.replaceChildren();
    this.ticks.replaceChildren();
    this.place();
    if (!this.range || !width) return;
    const pen = this.canvas.getContext("2d");
    const { picture, mel, edges, symbols } = this.media;
    const top = 0.34 * height; // of the mel
    const x = (time) => this.across(time) * width;
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.drawWave(pen, width, top);
    if (picture) pen.drawImage(picture, x(mel[0]), top, x(mel[1]) - x(mel[0]), height - top);
    pen.fillStyle = "#fff8";
    if (symbols.length) for (const edge of edges) pen.fillRect(x(edge), top, 0.7, height - top);
    this.writeSymbols(pen, width);
    this.writeTicks(width);
  }

  /** Draw each column's lowest and highest sample, so that a single click still shows. */
  drawWave(pen, width, height) {
    const { samples, rate, wave } = this.media;
    const first = (this.span[0] - wave[0]) * rate;
    const step = ((this.span[1] - this.span[0]) * rate) / width;
    pen.fillStyle = "#2f8fd0";
    for (let x = 0; x < width && samples.length; x++) {
      let [low, high] = [32767, -32767];
      for (const sample of samples.subarray(first + x * step, first + (x + 1) * step + 2)) {
        low = Math.min(low, sample);
        high = Math.max(high, sample);
      }
      pen.fillRect(x, ((1 - high / 32767) * height) / 2, 1, ((high - low) / 65534) * height + 0.6);
    }
  }

  /** Put each symbol on the lowest line with room for it. The rest appear on zooming in. */
  writeSymbols(pen, width) {
    const { symbols, edges } = this.media;
    pen.font = getComputedStyle(this.symbols).font;
    const label = (first, count) => {
      const text = symbols.slice(first, first + count).join("");
      const centre = this.across((edges[first] + edges[first + count]) / 2) * width;
      return { text, centre, half: pen.measureText(text).width / 2 + 1 };
    };
    const onShow = ({ centre }) => centre >= 0 && centre <= width;
    let labels = symbols.map((_, i) => label(i, 1)).filter(onShow);
    const collide = (a, b) => b && a.centre + a.half > b.centre - b.half;
    if (symbols.includes(" ") && labels.some((each, i) => collide(each, labels[i + 1]))) {
      // Letters spread over several lines cannot be read, so they are joined into words.
      const words = symbols
        .map((symbol) => (symbol === " " ? " " : "x"))
        .join("")
        .matchAll(/x+/g);
      labels = [...words].map((word) => label(word.index, word[0].length)).filter(onShow);
    }
    const free = Array(LANES).fill(-Infinity);
    for (const { text, centre, half } of labels) {
      const lane = free.findIndex((end) => end <= centre - half);
      if (lane < 0) continue;
      free[lane] = centre + half;
      this.lanes = Math.max(this.lanes, lane + 1); // never fewer, or zooming would move the picture
      this.symbols.append(
        make("span", { style: `left: ${centre}px; bottom: ${lane * 1.1}em` }, text),
      );
    }
    this.symbols.style.height = `${this.lanes * 1.1}em`;
  }

  writeTicks(width) {
    for (const [time, label] of ticksOf(...this.span, width)) {
      const style = `left: ${100 * this.across(time)}%`;
      if (this.across(time) < 1 - 40 / width)
        this.ticks.append(make("span", { style }, `${label} s`));
    }
  }

  close() {
    this.show(null);
    this.resizing.disconnect();
    URL.revokeObjectURL(this.audio.src);
  }
}
