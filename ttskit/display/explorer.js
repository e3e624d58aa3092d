// The explorer's controls. `make`, `clamp` and `Timeline` come from timeline.js, `ClipMap` from
// map.js, and `keyOf` from keys.js.
//
// An action shows at once and goes to the kernel with the key of the clip on show. Until the reply
// comes it is `pending`, and is laid over the decision that the kernel last reported.

const AHEAD = 3; // clips whose sound is fetched before they are reached
const NUDGE = 0.05; // seconds; a fifth of it with Shift
const PATIENCE = 1500; // milliseconds after which a silent kernel is reported
const UNDECIDED = { verdict: null, text: null, start: null, end: null, speaker: null };

const cutOf = (decision) => (decision.start == null ? null : [decision.start, decision.end]);
const isField = (element) => element.matches("input, select, textarea");
/** Return a note's parts. Each quotation is set apart, so that Arabic keeps its own order. */
const isolate = (note) =>
  note.split(/((?<!\S)(?:'.*?'|".*?")(?!\p{L}))/u).map((part) => make("bdi", {}, part));

class Explorer {
  constructor(model) {
    this.model = model;
    this.view = Math.random().toString(36); // replies reach every view of the widget
    this.sent = 0;
    this.heard = 0; // when the kernel last said something
    this.pending = new Map(); // requests, by number
    this.trail = []; // the actions that can be undone
    this.media = new Map(); // by key
    this.page = { first: 0, count: 0, entries: [], tally: "" };
    this.entry = null; // on show
    this.at = 0; // its place in the list
    this.aside = false; // whether it is from an earlier list, so that the clip at `at` comes next
    this.typing = false; // whether letters go to the text box
    this.transcribing = true; // whether a clip with no text starts that way
    this.wanted = null; // a place to go to once the kernel has sent it
    this.closing = new AbortController();
    this.timeline = new Timeline((side) => this.finishCut(side));
    this.map = new ClipMap(this);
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
      e: ["Edit text", () => this.edit()],
      c: ["Clear decisions", () => this.clear()],
      "+": ["Zoom in", () => timeline.zoom(2)],
      "-": ["Zoom out", () => timeline.zoom(0.5)],
      m: ["Map", () => this.map.toggle()],
      "=": ["", () => timeline.zoom(2)],
      a: ["", nudge(0, -1)],
      s: ["", nudge(0, 1)],
      d: ["", nudge(1, -1)],
      f: ["", nudge(1, 1)],
      arrowleft: ["", skip(-1)],
      arrowright: ["", skip(1)],
      arrowup: ["", () => this.step(-1)],
      arrowdown: ["", () => this.step(1)],
      pageup: ["", () => this.step(-25)],
      pagedown: ["", () => this.step(25)],
      "/": ["", () => this.controls.search.select()],
    };
  }

  build() {
    const menus = this.model.get("menus");
    const part = (name, ...children) => make("div", { className: `tk-${name}` }, ...children);
    const menu = (ariaLabel, none, options, label = String) =>
      make(
        "select",
        { ariaLabel },
        new Option(none, ""),
        ...options.map((o) => new Option(label(o), o)),
      );
    const placeholder = `Search, or set a limit: ${menus.sort.includes("snr") ? "snr<15" : "seconds>10"}`;
    this.controls = {
      search: make("input", { ariaLabel: "Search", placeholder, dir: "auto" }),
      show: menu("Show", "all clips", menus.show),
      speaker: menu("Speaker", "all speakers", []),
      sort: menu("Sort", "corpus order", menus.sort, (name) => `by ${name}`),
    };
    this.listSpeakers();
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
    this.box = make("textarea", { rows: 2, dir: "auto", ariaLabel: "Text" });
    this.box.onfocus = this.box.oninput = () => {
      this.wanted = null;
      this.setTyping(Boolean(this.entry?.decision));
    };
    this.box.onblur = ({ relatedTarget }) => {
      this.saveDrafts();
      const away = this.box === document.activeElement; // in another window, and still typing
      if (!away && !(this.typing && this.root.contains(relatedTarget))) this.showText();
    };

    for (const name of ["status", "heading", "notes", "waiting", "problem"])
      this[name] = part(name);
    this.problem.role = this.waiting.role = "alert";
    const options = [make("label", {}, this.autoplay, "autoplay"), speed];
    const help = [
      "↑ ↓ clip · ← → playhead · A S move the start · D F the end · / search",
      "Typing · Ctrl+Enter replays · Enter saves, and returns to the keys",
    ].map((words) => make("span", {}, words));
    // All that varies in height comes after the buttons, so that they stay under the pointer.
    const main = part(
      "main",
      filters,
      this.list,
      part("row", "Clip", this.place, this.status, ...options),
      part("row", ...buttons),
      part("help", ...help, make("b", {}, "Click here to use the keys")),
      this.problem,
      this.waiting,
      this.box,
      this.heading,
      this.notes,
      this.timeline.element,
    );
    this.root = part("explorer", main, this.map.element);
    this.root.classList.add("tex2jax_ignore", "mathjax_ignore");
    Object.assign(this.root, { tabIndex: 0, role: "application", ariaLabel: "Explorer" });
    this.listen();
  }

  listSpeakers() {
    const { speaker: menu } = this.controls;
    const { value, options } = menu;
    this.speakers = new Map(this.model.get("menus").speaker); // each name's label
    // A chosen speaker stays in the menu, even if all of their clips have been named anew.
    const names = value && !this.speakers.has(value) ? [[value, value]] : [];
    menu.replaceChildren(options[0]);
    for (const [name, label] of [...this.speakers, ...names]) menu.add(new Option(label, name));
    Object.assign(menu, { value, hidden: menu.length < 2 });
  }

  listen() {
    const { root, box } = this;
    const { signal } = this.closing;
    let byPointer = false;
    // JupyterLab would take X and D to cut and delete the cell. It is left only the keys to save.
    const shield = ({ key, ctrlKey, metaKey }) =>
      root.toggleAttribute("data-lm-suppress-shortcuts", !(key === "s" && (ctrlKey || metaKey)));
    window.addEventListener("keydown", shield, { capture: true, signal });
    window.addEventListener("beforeunload", () => this.saveDrafts(), { capture: true, signal });
    root.onmousedown = (event) => {
      byPointer = true;
      if (event.target.closest("button, .tk-stage, .tk-plot")) event.preventDefault();
      if (!isField(event.target)) this.focus();
    };
    root.onchange = ({ target }) => {
      if (byPointer && target.matches("select, [type=checkbox]")) this.focus();
    };
    root.addEventListener("focusin", (event) => {
      if (!root.contains(event.relatedTarget)) this.send({}); // a script may have decided meanwhile
    });
    root.onkeydown = (event) => {
      byPointer = false;
      const { target, ctrlKey, metaKey, altKey } = event;
      const key = keyOf(event);
      // Safari ends a composition before it sends the Enter that ended it, but marks that key 229.
      if (isField(target) && (event.isComposing || event.keyCode === 229)) return;
      const replay = target === box && key === "enter" && (ctrlKey || metaKey);
      if (((ctrlKey || metaKey || altKey) && !replay) || key === "tab") return;
      if (target.matches("button") && (key === "enter" || key === " ")) return;
      event.stopPropagation();
      const moves = /^( |arrow|page)/.test(key);
      if (replay) {
        this.timeline.play();
      } else if (target === box && !box.value && (moves || event.repeat)) {
        // A blank box has no use for these keys, or for a K that is still held down.
        if (moves && !(event.repeat && key === " ")) this.keys[key]?.[1](event);
      } else if (isField(target)) {
        if (key !== "enter" && key !== "escape") return;
        if (target === box && !box.value && key === "escape") this.transcribing = false;
        if (target === this.map.name && key === "enter") this.map.nameSpeaker();
        this.focus(false);
      } else if (key === "escape") {
        root.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
      } else if (this.typing && (box.value || !moves)) {
        if (key !== "enter") return this.focus(); // and the box gets the letter
        this.focus(false);
      } else if (!(event.repeat && "kxuem ".includes(key))) {
        this.keys[key]?.[1](event);
      }
      event.preventDefault();
    };
    root.onkeyup = (event) => {
      const nudged = ["a", "s", "d", "f"].indexOf(keyOf(event));
      if (nudged >= 0 && this.timeline.moved) this.finishCut(nudged >> 1);
    };
  }

  setTyping(typing) {
    this.typing = this.root.classList.toggle("tk-typing", typing);
    this.box.placeholder = typing
      ? "No text. Type what is said, or press Esc to review such clips without typing."
      : "No text. Press E, and type what is said.";
  }

  /** Give the keys to the text box, or to the commands. */
  focus(typing = this.typing) {
    this.setTyping(typing);
    (typing ? this.box : this.root).focus({ preventScroll: true });
  }

  edit() {
    this.transcribing = true;
    if (this.entry?.decision) this.focus(true);
  }

  // Talking to the kernel

  send(request) {
    const around = this.wanted ?? (this.asked("query") ? 0 : this.at);
    this.pending.set(++this.sent, { ...request, time: performance.now() });
    try {
      const shown = this.entry?.key;
      this.model.send({ ...request, view: this.view, number: this.sent, around, shown });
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
    this.setTyping(false);
    this.listing = this.send({ query: { ...query, descending: this.descending.checked } });
    this.map.fetch(true);
    this.render();
  }

  async receive(reply, buffers) {
    if (reply.view !== this.view) return;
    const request = this.pending.get(reply.number);
    buffers = buffers?.map((b) => b.buffer.slice(b.byteOffset, b.byteOffset + b.byteLength));
    [this.progress, this.heard] = [reply.progress, performance.now()];
    if (request?.listen !== undefined) await this.takeMedia(request.listen, reply, buffers);
    this.pending.delete(reply.number);
    if (request?.map) this.map.take(reply, buffers);
    if (reply.entries) this.takePage(request, reply);
    this.fetchAhead();
    this.render();
  }

  async takeMedia(key, { media, problem }, buffers) {
    const [sound, png] = media ? buffers : [];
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
      const id = request.key !== undefined && page.decided[0].id;
      const what = [id, request.change?.text].filter(Boolean).join(", ");
      this.problem.textContent = `Not done${what && ` (${what})`}: ${page.problem}`;
    }
    if (!page.undoable) this.trail = this.trail.filter(({ number }) => number !== page.number);
    if (request.change) this.map.fetch(false);
    // The clip on show may stay, but the next one is from the top of the new list.
    if (request.query) [this.at, this.aside] = [0, page.entries[0]?.key !== this.entry?.key];
    if (this.wanted !== null && !this.asked("query")) {
      const at = clamp(this.wanted, 0, page.count - 1);
      if (this.entryAt(at) || !page.count) this.show(this.entryAt(at) ?? null, at);
    }
    this.refreshDrafts();
  }

  /** Ask for the sound that is needed soonest, one clip at a time, and for more of the list. */
  fetchAhead() {
    if (this.asked("query")) return;
    const coming = Array.from({ length: AHEAD }, (_, i) => this.entryAt(this.at + !this.aside + i));
    const next = [this.entry, ...coming].find((entry) => entry && !this.media.has(entry.key));
    if (next && !this.asked("listen")) this.send({ listen: next.key });
    const around = this.wanted ?? this.at;
    const near = [around - 25, around + 25].map((at) => clamp(at, 0, this.page.count - 1));
    const listing = [...this.pending.values()].some((r) => !("listen" in r || "map" in r));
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
    else if (at !== this.at || this.aside) this.show(this.entryAt(at), at);
    else if (!this.asked("query")) this.wanted = null;
    this.fetchAhead();
    this.render();
  }

  /** Move by some clips, from the place that is still awaited if there is one. */
  step(count) {
    if (this.wanted !== null && !this.asked("query")) this.go(this.wanted + count);
    else this.go(this.at + count - (this.aside && count > 0));
  }

  show(entry, at, aside = false) {
    const active = document.activeElement;
    const hasKeys = this.root.contains(active) && (active === this.box || !isField(active));
    if (hasKeys) this.focus(false); // which ends an input method's word in the old clip's text
    this.saveDrafts();
    this.playOnArrival =
      this.root.contains(active) && (this.autoplay.checked || at === this.picked);
    Object.assign(this, { entry, at, aside, wanted: null, picked: null, scrolled: false });
    // Someone who meets a clip with no text starts to type, and letters must not be commands then.
    this.setTyping(Boolean(this.transcribing && entry?.decision && !this.textOf(entry)));
    if (hasKeys) this.focus();
    this.showText();
    this.showMedia();
  }

  /** Go to a clip that was clicked on the map, and play it. */
  pick(at) {
    if (at === this.at && !this.aside) return this.timeline.play();
    this.picked = at;
    this.go(at);
  }

  /** Show the text that is stored. */
  showText() {
    this.box.value = this.entry ? this.textOf(this.entry) : "";
    this.shownText = this.box.value; // which may have other line ends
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

  /** Change the decision on the clip on show, or on many clips at once. */
  decide(change, keys) {
    const { entry, at, aside, listing } = this;
    const before = { ...UNDECIDED, ...(entry && this.decisionOf(entry)) };
    const back = Object.fromEntries(Object.keys(change).map((part) => [part, before[part]]));
    const again = !keys && this.trail.at(-1)?.entry?.key === entry.key;
    if (again && Object.keys(change).every((part) => change[part] === back[part])) return;
    this.wanted = null; // a list that comes late must not take the clip away
    this.problem.textContent = "";
    const number = this.send(keys ? { keys, change } : { key: entry.key, change });
    // While a new list is on its way, `at` is still a place in the old one.
    const placed = !aside && !this.asked("query") && listing;
    this.trail.push({ entry: keys ? null : entry, at, placed, back, number });
    this.render();
  }

  /** Save the text box and the cut, if the reviewer has changed them. A blank box saves nothing. */
  saveDrafts() {
    const { entry, timeline, box } = this;
    if (!entry?.decision) return;
    if (box.value.trim() && box.value !== this.shownText) {
      this.shownText = box.value;
      // Only what a paste brings along is tidied: a no-break space, for one, is part of the text.
      const line = /[\n\t]/.test(entry.text) ? box.value : box.value.replace(/ *[\n\t]+ */g, " ");
      const text = line.replace(/^ +| +$/g, "");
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
    const busy = this.typing && this.root.contains(document.activeElement);
    if (box.value === this.shownText && !busy) this.showText();
    if (!timeline.moved) timeline.setCut(cutOf(this.decisionOf(entry)));
  }

  judge(verdict) {
    if (!this.entry) return;
    this.saveDrafts();
    if (this.entry.decision) this.decide({ verdict });
    this.step(1);
  }

  clear() {
    if (!this.entry?.decision) return;
    this.saveDrafts();
    this.decide(UNDECIDED);
    this.show(this.entry, this.at, this.aside);
    this.render();
  }

  undo() {
    this.saveDrafts();
    if (!this.trail.length) return;
    const { entry, at, placed, back, number } = this.trail.pop();
    this.problem.textContent = "";
    this.send({ key: entry?.key, change: back, undo: number });
    // A clip from an earlier list is shown aside, so that no clip of this one is passed over.
    if (entry && placed === this.listing) this.show(entry, at);
    else if (entry) this.show(entry, this.at, this.aside || entry.key !== this.entry?.key);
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
    const pending = [...this.pending.values()];
    const overdue = (time) => performance.now() - time > PATIENCE;
    const unsaved = pending.filter(({ change, time }) => change && overdue(time));
    const late = unsaved.length || (overdue(pending[0]?.time) && overdue(this.heard));
    const limits = `A limit can name ${this.model.get("menus").sort.join(", ")}.`;
    this.unsaved = new Set(unsaved.map((request) => request.key));
    clearTimeout(this.timer);
    if (pending.length && !this.closing.signal.aborted)
      this.timer = setTimeout(() => this.render(), PATIENCE / 3);
    this.renderList();
    this.map.mark();
    if (this.place !== document.activeElement)
      this.place.value = entry && !this.aside ? this.at + 1 : "";
    const count = `of ${page.count.toLocaleString("en")} · ${page.tally}`;
    this.status.textContent = this.progress || (searching ? "Searching…" : count);
    this.root.ariaBusy = pending.length > 0;
    this.waiting.hidden = !late;
    this.waiting.classList.toggle("tk-unsaved", unsaved.length > 0);
    const lost = unsaved.length ? `, with ${unsaved.length} not saved` : "";
    const waiting = `Waiting for the kernel${lost}. After a restart, run the notebook's cells again.`;
    if (this.waiting.textContent !== waiting) this.waiting.textContent = waiting; // said aloud once
    this.root.classList.toggle("tk-empty", !entry);
    this.box.readOnly = !entry?.decision;
    this.box.classList.toggle("tk-line", Boolean(entry && !entry.decision));
    if (!entry) {
      this.heading.textContent = searching ? "" : `No clip matches. ${limits}`;
      return this.notes.replaceChildren();
    }
    const decision = this.decisionOf(entry);
    const { media, cut } = this.timeline;
    const verdict = this.unsaved.has(entry.key) ? "unsaved" : decision.verdict;
    const states = { keep: "kept", reject: "rejected", unsaved: "not saved" };
    const state = entry.decision ? (states[verdict] ?? "undecided") : "not in the corpus";
    const segment = media?.movable && (cutOf(decision) || cut[1] - cut[0] < media.length - 0.01);
    const seconds = media?.samples.length && { seconds: (cut[1] - cut[0]).toFixed(2) };
    const values = Object.entries({ ...entry.values, ...seconds });
    const facts = [
      this.speakers.get(entry.speaker),
      segment && `${cut[0].toFixed(3)} to ${cut[1].toFixed(3)} s`,
      ...values.map((pair) => pair.join(" ")),
    ];
    const line = facts.filter(Boolean).map((fact) => make("bdi", {}, fact));
    this.heading.replaceChildren(
      make("b", {}, entry.id),
      make("span", { className: `tk-${verdict}` }, state),
      ...line,
    );
    if (!entry.decision) this.box.value = this.shownText = media?.line ?? "";
    const said = (problem) => entry.notes.some((note) => note.includes(problem));
    const notes = [
      ...entry.notes,
      media?.problem && !said(media.problem) && media.problem,
      ...this.markNeighbours(),
    ];
    const lines = notes.filter(Boolean).map(isolate);
    if (decision.text && entry.text) lines.push(["Original text: ", make("bdi", {}, entry.text)]);
    this.notes.replaceChildren(...lines.map((parts) => make("p", {}, ...parts)));
  }

  /** Give the timeline the segments beside this one. Return a note for each that a cut overlaps. */
  markNeighbours() {
    const { timeline } = this;
    timeline.neighbours = (timeline.media?.neighbours ?? []).flatMap((other) => {
      const decision = this.decisionOf(this.page.entries.find((e) => e.key === other.key) ?? other);
      const moved = cutOf(decision) ?? cutOf(this.decisionOf(this.entry));
      return decision.verdict === "reject"
        ? []
        : { ...other, cut: cutOf(decision) ?? other.cut, moved };
    });
    timeline.place();
    return timeline.neighbours.map(({ id, cut, moved }) => {
      const [from, to] = timeline.shared(cut);
      return moved && to - from > 0.005 && `Overlaps '${id}' by ${(to - from).toFixed(2)} s.`;
    });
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
      const unsaved = this.unsaved.has(entry.key);
      const marks = [
        { keep: "✓", reject: "✗" }[verdict],
        text && "✎",
        start != null && "✂",
        entry.notes.length && "⚠",
      ];
      const cells = [
        unsaved ? "not saved" : marks.filter(Boolean).join(""),
        entry.id,
        (text ?? entry.text).slice(0, 200),
        entry.values[sort] ?? "",
      ];
      cells.forEach((cell, column) => {
        if (row.children[column].textContent !== cell) row.children[column].textContent = cell;
      });
      row.className = `tk-${unsaved ? "unsaved" : verdict}`;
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
    const listSpeakers = () => explorer.listSpeakers();
    model.on("msg:custom", receive);
    model.on("change:menus", listSpeakers);
    el.append(explorer.root);
    return () => {
      model.off("msg:custom", receive);
      model.off("change:menus", listSpeakers);
      explorer.closing.abort();
      explorer.map.resizing.disconnect();
      explorer.timeline.close();
    };
  },
};
