// The explorer's controls. `make`, `clamp` and `Timeline` come from timeline.js.
//
// An action shows at once and goes to the kernel with the key of the clip on show. Until the reply
// comes it is `pending`, and is laid over the decision that the kernel last reported.

const AHEAD = 3; // clips whose sound is fetched before they are reached
const NUDGE = 0.05; // seconds; a fifth of it with Shift
const UNDECIDED = { verdict: null, text: null, start: null, end: null };

const cutOf = (decision) => (decision.start == null ? null : [decision.start, decision.end]);
const shorten = (text) => (text.length > 24 ? `${text.slice(0, 23)}…` : text);

class Explorer {
  constructor(model) {
    this.model = model;
    this.view = Math.random().toString(36); // replies reach every view of the widget
    this.sent = 0;
    this.pending = new Map(); // requests, by number
    this.trail = []; // the actions that can be undone
    this.media = new Map(); // by key
    this.page = { first: 0, count: 0, entries: [], tally: "" };
    this.entry = null; // on show
    this.at = -1; // its place in the list, or -1 if the list has changed under it
    this.wanted = null; // a place to go to once the kernel has sent it
    this.closing = new AbortController();
    this.timeline = new Timeline((side) => this.finishCut(side));
    this.build();
    this.query();
  }

  /** Return each key with its button's label, if it has one, and its action. */
  commands() {
    const { timeline } = this;
    const nudge = (side, sign) => (event) =>
      this.nudge(side, sign * NUDGE * (event.shiftKey ? 0.2 : 1));
    const skip = (sign) => () =>
      timeline.seek(timeline.time + (sign * (timeline.span[1] - timeline.span[0])) / 10);
    return {
      " ": ["Play", () => timeline.toggle()],
      k: ["Keep", () => this.judge("keep")],
      x: ["Reject", () => this.judge("reject")],
      u: ["Undo", () => this.undo()],
      e: ["Edit text", () => this.entry?.decision && this.box.focus()],
      c: ["Clear decisions", () => this.clear()],
      "+": ["Zoom in", () => timeline.zoom(2)],
      "-": ["Zoom out", () => timeline.zoom(0.5)],
      "=": ["", () => timeline.zoom(2)],
      a: ["", nudge(0, -1)],
      s: ["", nudge(0, 1)],
      d: ["", nudge(1, -1)],
      f: ["", nudge(1, 1)],
      arrowleft: ["", skip(-1)],
      arrowright: ["", skip(1)],
      arrowup: ["", () => this.go(this.at - 1)],
      arrowdown: ["", () => this.go(this.at + 1)],
      pageup: ["", () => this.go(this.at - 25)],
      pagedown: ["", () => this.go(this.at + 25)],
      "/": ["", () => this.controls.search.select()],
    };
  }

  build() {
    const menus = this.model.get("menus");
    const part = (name, ...children) => make("div", { className: `tk-${name}` }, ...children);
    const menu = (ariaLabel, none, options, label) =>
      make(
        "select",
        { ariaLabel },
        new Option(none, ""),
        ...options.map((o) => new Option(label(o), o)),
      );
    const placeholder = `Search, or set a limit: ${menus.sort.includes("snr") ? "snr<15" : "seconds>10"}`;
    this.controls = {
      search: make("input", { ariaLabel: "Search", placeholder, dir: "auto" }),
      show: menu("Show", "all clips", menus.show, String),
      speaker: menu("Speaker", "all speakers", menus.speaker, shorten),
      sort: menu("Sort", "corpus order", menus.sort, (name) => `by ${name}`),
    };
    this.controls.speaker.hidden = !menus.speaker.length;
    this.descending = make("input", { type: "checkbox" });
    const filters = part(
      "row",
      ...Object.values(this.controls),
      make("label", {}, this.descending, "highest first"),
    );
    filters.onchange = () => this.query();

    this.list = Object.assign(part("list"), { role: "listbox", ariaLabel: "Clips", tabIndex: -1 });
    this.place = make("input", { type: "number", min: 1, ariaLabel: "Clip number" });
    this.place.onchange = () => this.place.value && this.go(Math.round(this.place.value) - 1);
    this.autoplay = make("input", { type: "checkbox", checked: true });
    const speeds = [1, 1.25, 1.5, 2].map((speed) => new Option(`${speed}× speed`, speed));
    const speed = make("select", { ariaLabel: "Speed" }, ...speeds);
    const { audio } = this.timeline;
    speed.onchange = () => (audio.playbackRate = audio.defaultPlaybackRate = Number(speed.value));

    this.keys = this.commands();
    const buttons = Object.entries(this.keys)
      .filter(([, [label]]) => label)
      .map(([key, [label, act]]) => {
        const button = make(
          "button",
          { ariaLabel: label, tabIndex: -1 },
          label,
          make("kbd", {}, key.trim().toUpperCase() || "Space"),
        );
        // A double click's second half would judge the next clip, unheard.
        button.onclick = (event) => (event.detail > 1 && "kx".includes(key)) || act(event);
        return button;
      });
    this.box = make("textarea", {
      rows: 2,
      dir: "auto",
      ariaLabel: "Text",
      placeholder: "No text. Press E, and type what is said.",
    });
    this.box.onfocus = this.box.oninput = () => (this.wanted = null);
    this.box.onblur = () => this.saveDrafts();

    for (const name of ["status", "heading", "notes", "waiting", "problem"])
      this[name] = part(name);
    this.problem.role = "alert";
    const options = [make("label", {}, this.autoplay, "autoplay"), speed];
    const help =
      "↑ ↓ clip · ← → playhead · A S move the start · D F the end · Enter saves the text · / search";
    // All that varies in height comes last, so that the buttons stay under the pointer.
    this.root = part(
      "explorer",
      filters,
      this.list,
      part("row", "Clip", this.place, this.status, ...options),
      part("row", ...buttons),
      part("help", help, make("b", {}, "Click here to use the keys")),
      this.box,
      this.heading,
      this.timeline.element,
      this.problem,
      this.waiting,
      this.notes,
    );
    this.root.classList.add("tex2jax_ignore", "mathjax_ignore");
    Object.assign(this.root, { tabIndex: 0, role: "application", ariaLabel: "Explorer" });
    this.listen();
  }

  listen() {
    const { root } = this;
    const isField = (element) => element.matches("input, select, textarea");
    let byPointer = false;
    // JupyterLab would take X and D to cut and delete the cell. It is left only the keys to save.
    const shield = ({ key, ctrlKey, metaKey }) =>
      root.toggleAttribute("data-lm-suppress-shortcuts", !(key === "s" && (ctrlKey || metaKey)));
    window.addEventListener("keydown", shield, { capture: true, signal: this.closing.signal });
    root.onmousedown = (event) => {
      byPointer = true;
      if (event.target.closest("button, .tk-stage")) event.preventDefault();
      if (!isField(event.target)) root.focus({ preventScroll: true });
    };
    root.onchange = ({ target }) => {
      if (byPointer && target.matches("select, [type=checkbox]"))
        root.focus({ preventScroll: true });
    };
    root.addEventListener("focusin", (event) => {
      if (!root.contains(event.relatedTarget)) this.send({}); // a script may have decided meanwhile
    });
    root.onkeydown = (event) => {
      byPointer = false;
      if (
        event.isComposing ||
        event.ctrlKey ||
        event.metaKey ||
        event.altKey ||
        event.key === "Tab"
      )
        return;
      event.stopPropagation();
      const key = this.keyOf(event);
      if (isField(event.target)) {
        if (key !== "enter" && key !== "escape") return;
        root.focus({ preventScroll: true });
      } else if (key === "escape") {
        root.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
      } else if (!(event.repeat && "kxue ".includes(key))) {
        this.keys[key]?.[1](event);
      }
      event.preventDefault();
    };
    root.onkeyup = (event) => {
      const nudged = ["a", "s", "d", "f"].indexOf(this.keyOf(event));
      if (nudged >= 0 && this.timeline.moved) this.finishCut(nudged >> 1);
    };
  }

  /** On a keyboard without Latin letters, a key goes by its position. */
  keyOf({ key, code }) {
    return (/^[ -~]+$/.test(key) ? key : code.replace("Key", "")).toLowerCase();
  }

  // Talking to the kernel

  send(request) {
    const around = this.wanted ?? (this.asked("query") ? 0 : this.at);
    this.pending.set(++this.sent, request);
    try {
      this.model.send({ ...request, view: this.view, number: this.sent, around });
    } catch {} // the kernel is gone: the request stays pending, and the reviewer is told
    return this.sent;
  }

  asked(kind) {
    return [...this.pending.values()].some((request) => kind in request);
  }

  query() {
    const query = Object.fromEntries(
      Object.entries(this.controls).map(([name, { value }]) => [name, value]),
    );
    this.wanted = 0;
    this.progress = "";
    this.send({ query: { ...query, descending: this.descending.checked } });
    this.render();
  }

  async receive(reply, buffers) {
    if (reply.view !== this.view) return;
    const request = this.pending.get(reply.number);
    if (!request) this.progress = reply.progress;
    else if ("listen" in request) await this.takeMedia(request.listen, reply, buffers);
    this.pending.delete(reply.number);
    if (reply.entries) this.takePage(request, reply);
    this.fetchAhead();
    this.render();
  }

  async takeMedia(key, { media, problem }, buffers) {
    const [sound, png] = media
      ? buffers.map((b) => b.buffer.slice(b.byteOffset, b.byteOffset + b.byteLength))
      : [];
    const picture = png?.byteLength ? await createImageBitmap(new Blob([png])) : null;
    this.media.set(key, { problem, ...media, samples: new Int16Array(sound ?? 0), picture });
    if (this.media.size > 4 * AHEAD) this.media.delete(this.media.keys().next().value);
    if (key === this.entry?.key && !this.timeline.moved && !this.timeline.media) this.showMedia();
    else if (key === this.entry?.key) this.widen();
  }

  takePage(request, page) {
    this.page = page;
    const known = [this.entry, ...this.trail.map((action) => action.entry)];
    for (const fresh of [...page.decided, ...page.entries]) {
      for (const entry of known) if (entry?.key === fresh.key) entry.decision = fresh.decision;
    }
    if (page.problem) {
      const what = [page.decided[0]?.id, request.change?.text].filter(Boolean).join(", ");
      this.problem.textContent = `Not done${what && ` (${what})`}: ${page.problem}`;
    }
    // The clip on show may stay, but the next one is from the top of the new list.
    if (request.query) this.at = page.entries[0]?.key === this.entry?.key ? 0 : -1;
    if (this.wanted !== null && !this.asked("query")) {
      const at = clamp(this.wanted, 0, page.count - 1);
      if (this.entryAt(at) || !page.count) this.show(this.entryAt(at) ?? null, at);
    }
    this.refreshDrafts();
  }

  /** Ask for the sound that is needed soonest, one clip at a time, and for more of the list. */
  fetchAhead() {
    if (this.asked("query")) return;
    const coming = Array.from({ length: AHEAD }, (_, i) => this.entryAt(this.at + 1 + i));
    const next = [this.entry, ...coming].find((entry) => entry && !this.media.has(entry.key));
    if (next && !this.asked("listen")) this.send({ listen: next.key });
    const around = this.wanted ?? this.at;
    const near = [around - 25, around + 25].map((at) => clamp(at, 0, this.page.count - 1));
    const listing = [...this.pending.values()].some((request) => !("listen" in request));
    if (this.page.count && !listing && !near.every((at) => this.entryAt(at))) this.send({});
  }

  // Moving

  entryAt(at) {
    return this.page.entries[at - this.page.first];
  }

  go(at) {
    this.saveDrafts();
    at = clamp(at, 0, this.page.count - 1);
    if (!this.entryAt(at)) this.wanted = this.asked("query") ? 0 : at;
    else if (at !== this.at) this.show(this.entryAt(at), at);
    this.fetchAhead();
    this.render();
  }

  show(entry, at) {
    this.saveDrafts();
    this.playOnArrival = this.root.contains(document.activeElement) && this.autoplay.checked;
    Object.assign(this, { entry, at, wanted: null, scrolled: false });
    this.box.value = this.shownText = entry ? this.textOf(entry) : "";
    this.showMedia();
  }

  showMedia() {
    const media = this.media.get(this.entry?.key) ?? null;
    if (media) media.movable = Boolean(media.length && this.entry.decision);
    this.timeline.show(media, media && cutOf(this.decisionOf(this.entry)));
    if (this.playOnArrival) this.timeline.play();
  }

  /** Take in more of the recording around the clip on show, without disturbing the reviewer. */
  widen() {
    const { timeline } = this;
    const media = Object.assign(this.media.get(this.entry.key), {
      movable: timeline.media?.movable,
    });
    if (!media.samples.length) return;
    const whole =
      timeline.span[1] - timeline.span[0] > timeline.range[1] - timeline.range[0] - 1e-6;
    Object.assign(timeline, { media, range: media.wave, span: whole ? media.wave : timeline.span });
    timeline.draw();
  }

  // Deciding

  decisionOf(entry) {
    const changes = [...this.pending.values()].filter((request) => request.key === entry.key);
    return Object.assign({}, entry.decision, ...changes.map((request) => request.change));
  }

  textOf(entry) {
    return entry.decision ? (this.decisionOf(entry).text ?? entry.text) : "";
  }

  decide(change) {
    const { entry } = this;
    const before = { ...UNDECIDED, ...this.decisionOf(entry) };
    const back = Object.fromEntries(Object.keys(change).map((part) => [part, before[part]]));
    this.wanted = null; // a list that comes late must not take the clip away
    this.problem.textContent = "";
    this.trail.push({ entry, at: this.at, back, number: this.send({ key: entry.key, change }) });
    this.render();
  }

  /** Save the text box and the cut, if the reviewer has changed them. A blank box saves nothing. */
  saveDrafts() {
    const { entry, timeline, box } = this;
    if (!entry?.decision) return;
    const text = box.value.trim().replace(/\s+/g, " ");
    if (text && box.value !== this.shownText) {
      this.shownText = box.value;
      if (text !== this.textOf(entry)) this.decide({ text: text === entry.text ? null : text });
    }
    if (timeline.moved) {
      timeline.moved = false;
      this.decide({ start: timeline.cut[0], end: timeline.cut[1] });
    }
  }

  /** Show the saved text and cut, unless the reviewer is changing them. */
  refreshDrafts() {
    const { entry, timeline, box } = this;
    if (!entry) return;
    if (box.value === this.shownText && box !== document.activeElement) {
      box.value = this.textOf(entry);
      this.shownText = box.value;
    }
    if (!timeline.moved) timeline.setCut(cutOf(this.decisionOf(entry)));
  }

  judge(verdict) {
    if (!this.entry) return;
    this.saveDrafts();
    if (this.entry.decision) this.decide({ verdict });
    this.go(this.at + 1);
  }

  clear() {
    if (!this.entry?.decision) return;
    this.decide(UNDECIDED);
    this.show(this.entry, this.at);
    this.render();
  }

  undo() {
    this.saveDrafts();
    if (!this.trail.length) return;
    const { entry, at, back, number } = this.trail.pop();
    const found = this.page.entries.findIndex(({ key }) => key === entry.key);
    this.problem.textContent = "";
    this.send({ key: entry.key, change: back, undo: number });
    this.show(entry, found < 0 ? Math.min(at, this.page.count - 1) : this.page.first + found);
    this.fetchAhead();
    this.render();
  }

  nudge(side, seconds) {
    if (this.timeline.media?.movable) this.timeline.move(side, this.timeline.cut[side] + seconds);
  }

  /** Save a moved start or end, and play the second beside it. */
  finishCut(side) {
    const { cut, media, range } = this.timeline;
    this.saveDrafts();
    if (side) this.timeline.play(Math.max(cut[0], cut[1] - 1), cut[1]);
    else this.timeline.play(cut[0], Math.min(cut[1], cut[0] + 1));
    const more = side ? range[1] < media.length - 0.01 : range[0] > 0;
    if (more && Math.abs(range[side] - cut[side]) < 1) this.send({ listen: this.entry.key });
  }

  // Drawing

  render() {
    const { entry, page } = this;
    const searching = this.asked("query");
    const unsaved = [...this.pending.values()].filter((request) => request.change).length;
    const limits = `A limit can name ${this.model.get("menus").sort.join(", ")}.`;
    this.renderList();
    if (this.place !== document.activeElement)
      this.place.value = entry && this.at >= 0 ? this.at + 1 : "";
    this.status.textContent = searching
      ? this.progress || "Searching…"
      : `of ${page.count.toLocaleString("en")} · ${page.tally}`;
    this.root.ariaBusy = this.pending.size > 0;
    this.waiting.hidden = !this.pending.size || Boolean(searching && this.progress && !unsaved);
    this.waiting.textContent = `Waiting for the kernel${unsaved ? `, with ${unsaved} not saved` : ""}. If it has been restarted, run this cell again.`;
    this.root.classList.toggle("tk-empty", !entry);
    this.box.readOnly = !entry?.decision;
    this.box.classList.toggle("tk-line", Boolean(entry && !entry.decision));
    if (!entry) {
      this.heading.textContent = searching ? "" : `No clip matches. ${limits}`;
      return this.notes.replaceChildren();
    }
    const decision = this.decisionOf(entry);
    const { media, cut } = this.timeline;
    const state = entry.decision
      ? ({ keep: "kept", reject: "rejected" }[decision.verdict] ?? "undecided")
      : "not in the corpus";
    const segment = media?.movable && (cutOf(decision) || cut[1] - cut[0] < media.length - 0.01);
    const seconds = media?.samples.length && { seconds: (cut[1] - cut[0]).toFixed(2) };
    const values = Object.entries({ ...entry.values, ...seconds });
    const facts = [
      shorten(entry.speaker),
      segment && `${cut[0].toFixed(3)} to ${cut[1].toFixed(3)} s`,
      ...values.map((pair) => pair.join(" ")),
    ];
    const line = facts.filter(Boolean).map((fact) => make("bdi", {}, fact));
    this.heading.replaceChildren(
      make("b", {}, entry.id),
      make("span", { className: `tk-${decision.verdict}` }, state),
      ...line,
    );
    if (!entry.decision) this.box.value = this.shownText = media?.line ?? "";
    const said = (problem) => entry.notes.some((note) => note.includes(problem));
    const notes = [
      ...entry.notes,
      media?.problem && !said(media.problem) && media.problem,
      decision.text && entry.text && `Original text: ${entry.text}`,
    ];
    this.notes.replaceChildren(...notes.filter(Boolean).map((note) => make("p", {}, note)));
  }

  renderList() {
    const { list, page } = this;
    const sort = this.controls.sort.value;
    // Rows are reused, since one that is replaced between press and release loses its click.
    while (list.children.length > page.entries.length) list.lastChild.remove();
    page.entries.forEach((entry, i) => {
      const row =
        list.children[i] ??
        list.appendChild(make("div", { role: "option" }, ...[0, 1, 2, 3].map(() => make("bdi"))));
      const { verdict, text, start } = this.decisionOf(entry);
      const marks = [
        { keep: "✓", reject: "✗" }[verdict],
        text && "✎",
        start != null && "✂",
        entry.notes.length && "⚠",
      ];
      const cells = [
        marks.filter(Boolean).join(""),
        entry.id,
        (text ?? entry.text).slice(0, 200),
        entry.values[sort] ?? "",
      ];
      cells.forEach((cell, column) => {
        if (row.children[column].textContent !== cell) row.children[column].textContent = cell;
      });
      row.className = `tk-${verdict}`;
      row.ariaSelected = entry.key === this.entry?.key;
      row.onclick = () => this.go(page.first + i);
    });
    const row = list.children[this.at - page.first];
    if (row && !(this.scrolled && this.listed === page.first)) {
      list.scrollTop = row.offsetTop - 2 * row.offsetHeight;
      Object.assign(this, { scrolled: true, listed: page.first });
    }
  }
}

export default {
  render({ model, el }) {
    const explorer = new Explorer(model);
    const receive = (reply, buffers) => explorer.receive(reply, buffers);
    model.on("msg:custom", receive);
    el.append(explorer.root);
    return () => {
      model.off("msg:custom", receive);
      explorer.closing.abort();
      explorer.timeline.close();
    };
  },
};
