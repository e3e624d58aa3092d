// The explorer's list as points. A point's index is its clip's place in the list.

// Grey for "the rest", then colours that show on light and on dark paper.
const COLOURS =
  "999999 2f8fd0 e69f00 1fa84a f0392f 9a66d6 17becf e377c2 a0603c b5b520 4450e6".split(" ");
const REJECTED = 128; // is added to a point's group
const MARGIN = 28; // pixels around the points

/** Tell whether a point is inside a loop: a ray from it then crosses an odd number of sides. */
function encloses(loop, x, y) {
  let inside = false;
  for (let i = 0, a = loop.at(-1); i < loop.length; a = loop[i++]) {
    const b = loop[i];
    if (a[1] > y !== b[1] > y && x < a[0] + ((b[0] - a[0]) * (y - a[1])) / (b[1] - a[1]))
      inside = !inside;
  }
  return inside;
}

function dot(pen, x, y, radius) {
  if (radius <= 1) return pen.fillRect(Math.round(x) - 1, Math.round(y) - 1, 2, 2); // far quicker
  pen.beginPath();
  pen.arc(x, y, radius, 0, 7);
  pen.fill();
}

class ClipMap {
  constructor(explorer) {
    this.explorer = explorer;
    this.keys = this.groups = this.points = this.legend = this.selected = this.loop = [];
    this.slots = new Map(Object.entries({ kept: 3, rejected: 4 })); // each label's lasting colour
    const { sort, speaker, clips } = explorer.model.get("menus");
    const menu = (ariaLabel, word, names, onchange) =>
      make("select", { ariaLabel, onchange }, ...names.map((n) => new Option(word + n, n)));
    this.across = menu("Across", "→ ", sort, () => this.fetch(true));
    this.across.add(new Option("by voice", ""), 0);
    // Placing by voice decodes every clip, so a large corpus waits until that is chosen.
    this.across.value = clips > 2000 ? "seconds" : "";
    this.up = menu("Up", "↑ ", sort, () => this.fetch(true));
    this.up.value = sort.includes("snr") ? "snr" : "pace";
    const colours = ["speaker", "finding", "decision"];
    this.colour = menu("Colour", "● ", colours, () => this.fetch(false));
    this.colour.value = speaker.length ? "speaker" : "finding";

    const button = (label, onclick) => make("button", { ariaLabel: label, onclick }, label);
    const placeholder = "Speaker's name";
    this.name = make("input", { ariaLabel: placeholder, placeholder, dir: "auto" });
    this.actions = [
      button("Keep these", () => this.decide({ verdict: "keep" })),
      button("Reject these", () => this.decide({ verdict: "reject" })),
      this.name,
      button("Name these", () => this.nameSpeaker()),
    ];
    [this.canvas, this.overlay] = [make("canvas"), make("canvas")];
    this.plot = make("div", { className: "tk-plot" }, this.canvas, this.overlay);
    this.labels = make("div", { className: "tk-legend" });
    this.hint = make("div", { role: "status" });
    const row = (...children) => make("div", { className: "tk-row" }, ...children);
    this.element = make("div", { className: "tk-map", hidden: true });
    this.element.append(row(this.across, this.up, this.colour), this.plot, this.hint);
    this.element.append(row(...this.actions), this.labels);
    this.resizing = new ResizeObserver(() => this.draw());
    this.resizing.observe(this.plot);
    this.listen();
  }

  listen() {
    const { plot } = this;
    const at = ({ offsetX, offsetY }) => [offsetX, offsetY];
    plot.onpointerdown = (event) => {
      if (event.button) return;
      plot.setPointerCapture(event.pointerId);
      this.loop = [at(event)];
    };
    plot.onpointermove = (event) => {
      if (!this.loop.length) return;
      this.loop.push(at(event));
      this.mark();
    };
    plot.onpointercancel = () => (this.loop = []);
    plot.onpointerup = ({ shiftKey }) => {
      const { loop, pixels } = this;
      const far = ([x, y]) => Math.hypot(x - loop[0][0], y - loop[0][1]) > 5;
      const before = new Set(shiftKey ? this.selected : []);
      this.loop = [];
      if (loop.some(far))
        this.select((i) => before.has(i) || encloses(loop, pixels[2 * i], pixels[2 * i + 1]));
      else if (loop.length) this.click(...loop[0]);
    };
    plot.onwheel = (event) => {
      if (!event.ctrlKey || !this.keys.length) return;
      event.preventDefault();
      const factor = Math.exp(clamp(event.deltaY, -30, 30) / 100);
      this.view = this.view.map(([from, to], axis) => {
        const [low, high] = [from, to].map((value) => this.toPixel(value, axis));
        const around = from + ((at(event)[axis] - low) / (high - low)) * (to - from);
        return [from, to].map((end) =>
          clamp(around + (end - around) * factor, ...this.whole[axis]),
        );
      });
      this.draw();
    };
  }

  toggle() {
    this.element.hidden = !this.element.hidden;
    this.fetch(true);
  }

  /** Ask for the points' colours, and for their places too if those have `moved`. */
  fetch(moved) {
    if (this.element.hidden) return;
    this.up.hidden = !this.across.value;
    if (moved) this.keys = this.groups = this.legend = this.selected = [];
    const map = { colour: this.colour.value };
    if (moved) map.axes = this.across.value ? [this.across.value, this.up.value] : [];
    const number = this.explorer.send({ map });
    if (moved) {
      this.request = number;
      this.draw();
    }
    this.explorer.render();
  }

  take({ number, legend, problem }, buffers) {
    if (number < this.request) return; // of another list, or other axes
    if (number === this.request) this.problem = problem;
    if (number === this.request && !problem) {
      [this.keys, this.points] = [new Int32Array(buffers[1]), new Float32Array(buffers[2])];
      this.view = this.whole = [0, 1].map((axis) => {
        const values = this.points.filter((value, i) => i % 2 === axis && isFinite(value));
        const [low, high] = [Math.min, Math.max].map((f) =>
          values.reduce((a, b) => f(a, b), values[0]),
        );
        return low < high ? [low, high] : [(low || 0) - 1, (low || 0) + 1];
      });
    }
    if (!problem) [this.groups, this.legend] = [new Uint8Array(buffers[0]), legend];
    this.draw();
  }

  select(test) {
    this.selected = [...this.keys.keys()].filter(test);
    this.draw();
  }

  /** Play the nearest clip. A click beside all of them clears the selection. */
  click(x, y) {
    let [nearest, least] = [null, 12];
    for (let i = 0; i < this.keys.length; i++) {
      const distance = Math.hypot(this.pixels[2 * i] - x, this.pixels[2 * i + 1] - y);
      if (distance < least) [nearest, least] = [i, distance];
    }
    if (nearest === null) this.select(() => false);
    else this.explorer.pick(nearest);
  }

  decide(change) {
    if (!this.selected.length) return;
    this.explorer.focus(false);
    const keys = this.selected.map((i) => this.keys[i]);
    this.explorer.decide(change, keys);
    this.select(() => false);
  }

  nameSpeaker() {
    const speaker = this.name.value.trim();
    if (!speaker) return this.name.focus();
    this.name.value = "";
    this.decide({ speaker });
  }

  toPixel(value, axis) {
    const [from, to] = this.view[axis];
    const along = MARGIN + ((value - from) / (to - from)) * (this.size[axis] - 2 * MARGIN);
    return axis ? this.size[1] - along : along;
  }

  /** Clear a canvas, and return a pen for it in the colour of the text. */
  penOf(canvas) {
    [canvas.width, canvas.height] = this.size.map((length) => length * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.strokeStyle = getComputedStyle(canvas).color;
    return pen;
  }

  draw() {
    const { keys, groups, selected } = this;
    this.size = [this.plot.clientWidth, this.plot.clientHeight];
    const pixels = keys.length ? this.points.map((value, i) => this.toPixel(value, i % 2)) : [];
    const [pen, colours, all] = [this.penOf(this.canvas), this.writeLegend(), [...keys.keys()]];
    const radius = clamp(80 / Math.sqrt(keys.length), 1, 4.5);
    // Each layer fades those under it. In each, the smaller groups lie on top.
    const paint = (layer) => {
      if (!layer.length) return;
      Object.assign(pen, { globalCompositeOperation: "destination-out", fillStyle: "#000b" });
      pen.fillRect(0, 0, ...this.size);
      pen.globalCompositeOperation = "source-over";
      colours.forEach((colour, group) => {
        pen.fillStyle = colour;
        for (const i of layer)
          if (groups[i] % REJECTED === group) dot(pen, pixels[2 * i], pixels[2 * i + 1], radius);
      });
    };
    paint(all.filter((i) => groups[i] >= REJECTED));
    paint(all.filter((i) => groups[i] < REJECTED));
    paint(selected);
    this.pixels = pixels;
    if (keys.length && this.size[0] && this.across.value) this.drawAxes(pen);
    const absent = keys.filter((_, i) => !isFinite(pixels[2 * i] + pixels[2 * i + 1])).length;
    const help = selected.length
      ? `${selected.length.toLocaleString("en")} selected. Shift adds more.`
      : "Click a point to play it. Draw a loop to select many.";
    const lack = absent ? ` Not drawn, for lack of a value: ${absent.toLocaleString("en")}.` : "";
    this.hint.textContent = this.explorer.pending.has(this.request)
      ? "Drawing…"
      : (this.problem ?? help + lack);
    for (const action of this.actions) action.disabled = !selected.length;
    this.mark();
  }

  drawAxes(pen) {
    const [width, height] = this.size;
    pen.fillStyle = pen.strokeStyle;
    for (const [value, label] of ticksOf(...this.view[0], width))
      pen.fillText(label, this.toPixel(value, 0) - pen.measureText(label).width / 2, height - 5);
    for (const [value, label] of ticksOf(...this.view[1], 2 * height))
      pen.fillText(label, 3, this.toPixel(value, 1) + 3);
  }

  /** Write the legend, and return each group's colour. */
  writeLegend() {
    const known = this.legend.slice(1).map(([label]) => this.slots.get(label));
    const free = [...COLOURS.keys()].filter((slot) => slot && !known.includes(slot));
    const colours = this.legend.map(([label], group) => {
      const own = known[group - 1] && known.indexOf(known[group - 1]) === group - 1;
      if (group && !own) this.slots.set(label, free.shift());
      return `#${COLOURS[group && this.slots.get(label)]}`;
    });
    const buttons = this.legend.map(([label, count], group) => {
      const onclick = () => this.select((i) => this.groups[i] % REJECTED === group);
      const mark = make("span", { style: `color: ${colours[group]}` }, "● ");
      const words = [make("bdi", {}, label), ` ${count.toLocaleString("en")}`];
      return make("button", { onclick, hidden: !count, title: "Select these" }, mark, ...words);
    });
    const focused = [...this.labels.children].indexOf(document.activeElement);
    this.labels.replaceChildren(...buttons);
    if (focused >= 0) (buttons[focused] ?? this.plot.closest("[tabindex]")).focus();
    return colours;
  }

  /** Draw the loop in hand, and a ring around the clip on show. */
  mark() {
    if (this.element.hidden || !this.size) return;
    const pen = this.penOf(this.overlay);
    const i = this.keys.indexOf(this.explorer.entry?.key);
    for (const point of this.loop) pen.lineTo(...point);
    pen.closePath();
    pen.stroke();
    pen.beginPath();
    pen.lineWidth = 2;
    pen.arc(this.pixels[2 * i], this.pixels[2 * i + 1], 9, 0, 7);
    pen.stroke();
  }
}
