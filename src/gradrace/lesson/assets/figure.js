// A chapter's live figure: its state, its controls and its runs. The Trainer of runs.js takes every step.

// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288"];
const SECONDS_TO_PLAY = 6;
// A rate's slider reaches so many powers of ten to each side of the scene's own rate.
const RATE_DECADES = 1.5;
const ROUND_NUMBERS = [1, 1.1, 1.2, 1.3, 1.5, 1.6, 1.8, 2, 2.2, 2.5, 2.8, 3, 3.3, 3.6, 4, 4.5, 5, 5.5, 6, 7, 8, 9];
// An arrow key moves the start by this share of the frame.
const KEY_SHARE = 0.025;
const KEY_MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] };
const MOVABLE = ["map", "normal", "curve"];

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const filled = (template, values) => template.replace(/\{(\w+)\}/g, (_, name) => values[name]);
const slider = (ariaLabel, min, max, step, value, onChange) =>
  element("input", { type: "range", ariaLabel, min, max, step, value, oninput: (event) => onChange(+event.target.value) });

// Returns the rates that a slider offers: a scene's own, and round ones on each side of it.
function ratesAround(usual) {
  const powers = [-2, -1, 0, 1, 2].map((offset) => Math.floor(Math.log10(usual)) + offset);
  const round = powers.flatMap((power) => ROUND_NUMBERS.map((number) => Number(`${number}e${power}`)));
  const near = round.filter((rate) => Math.abs(Math.log10(rate / usual)) <= RATE_DECADES);
  return [...new Set([usual, ...near])].sort((a, b) => a - b);
}

class Figure {
  constructor(scenes) {
    this.scenes = scenes;
    this.load(Object.keys(scenes)[0]);
  }

  // Sets a scene to the state that the text describes.
  load(name) {
    const scene = this.scenes[name], { entrants, start } = scene.live;
    Object.assign(this, { name, scene, start, trainer: new Trainer(scene.live), hidden: new Set(), settings: {}, playing: null });
    this.rates = new Map(entrants.map((entrant) => [entrant, entrant.scalars.lr]));
    // The clock ticks once for each step of the run that takes the most.
    this.ticksPerEpoch = Math.max(...entrants.map((entrant) => this.trainer.stepsPerEpoch(entrant)));
    this.countsEpochs = this.ticksPerEpoch > 1;
    this.lastTick = scene.length * this.ticksPerEpoch;
    this.tick = scene.opensAt ?? this.lastTick;
    this.train();
  }

  runOf(entrant, until) {
    const settings = Object.entries(this.settings).filter(([name]) => name in entrant.scalars);
    const values = { lr: this.rates.get(entrant), ...Object.fromEntries(settings) };
    return this.trainer.run(entrant, values, { start: this.start, length: this.scene.length, noise: 0 }, until);
  }

  train() {
    const trained = this.scene.live.entrants.map((entrant) => {
      const { taken, budget, at } = this.runOf(entrant);
      const path = Array.from({ length: taken + 1 }, (_, step) => [...at(step)]);
      return { name: entrant.name, entrant, path, overflowed: taken < budget, stepsPerEpoch: this.trainer.stepsPerEpoch(entrant) };
    });
    this.runs = [...trained, ...this.scene.solved.map((run) => ({ ...run, stepsPerEpoch: 1 }))].map((run, at) => (
      { ...run, colour: COLOURS[at], losses: run.path.map((point) => this.trainer.loss(point)) }
    ));
  }

  // Returns the ends of a run's latest step, where its gradient was taken, and that gradient's own push.
  latestStep({ entrant, path, now }) {
    const step = Math.max(now, 1), { from: takenAt, grad } = this.runOf(entrant, step).last;
    const push = [...grad].map((part) => -this.rates.get(entrant) * part);
    return { from: path[step - 1], to: path[step], takenAt: [...takenAt], push };
  }

  // Builds the figure within an element, in the language of `words`.
  show(host = this.host, words = this.words) {
    Object.assign(this, { host, words });
    this.panels = this.scene.panels.map((panel) => this.buildPanel(panel));
    this.readouts = new Map();
    host.replaceChildren(
      this.buildScenes(),
      element("div", { className: "panels" }, ...this.panels.map(({ box }) => box)),
      this.buildClock(),
      ...this.runs.map((run) => this.buildRunner(run)),
      ...Object.entries(this.scene.sliders).map(([name, symbol]) => this.buildSetting(name, symbol)),
    );
    this.draw();
  }

  // Loads a scene, and gives the focus back to the control that the rebuilding replaced.
  choose(name, focused) {
    this.load(name);
    this.show();
    this.host.querySelector(focused).focus({ preventScroll: true });
  }

  buildScenes() {
    const names = Object.keys(this.scenes);
    const button = (name) => element(
      "button", { ariaPressed: String(name === this.name), onclick: () => this.choose(name, "[aria-pressed=true]") }, this.words.scenes[name],
    );
    return names.length > 1 ? element("div", { className: "scenes" }, ...names.map(button)) : "";
  }

  buildPanel({ kind, only }) {
    const title = only ? this.words.runners[only] : this.words.panels[kind];
    const canvas = element("canvas", { role: "img", ariaLabel: title });
    const panel = { kind, only, canvas, box: element("div", { className: `panel ${kind}` }, element("div", {}, title), canvas) };
    // A solver's path was found when the page was written, so its start cannot move.
    if (!MOVABLE.includes(kind) || this.scene.solved.length) return panel;
    Object.assign(canvas, { tabIndex: 0, role: "application", ariaLabel: filled(this.words.labels.movable, { title }) });
    // The focus can jump here before the figure has been drawn.
    canvas.onfocus = () => this.drawPanels();
    canvas.onclick = (event) => this.moveStart(panel.plot.pointAt(event.offsetX, event.offsetY), panel.plot);
    canvas.onkeydown = (event) => {
      if (!(event.key in KEY_MOVES)) return;
      event.preventDefault();
      const { plot } = panel;
      this.moveStart(plus(this.start, KEY_MOVES[event.key], KEY_SHARE * (plot.x[1] - plot.x[0])), plot);
    };
    return panel;
  }

  moveStart(point, { x, y }) {
    this.start = [x, y].slice(0, this.start.length).map(([low, high], i) => Math.min(Math.max(point[i], low), high));
    this.retrain();
  }

  retrain() {
    this.train();
    this.draw();
  }

  buildClock() {
    const { labels } = this.words;
    this.playButton = element("button", { className: "play", onclick: () => this.playOrPause() });
    this.timeSlider = slider(labels[this.countsEpochs ? "epoch" : "step"], 0, this.lastTick, 1, this.tick, (tick) => {
      Object.assign(this, { tick, playing: null });
      this.draw();
    });
    this.timeText = element("output", { ariaLive: "off" });
    const reset = element("button", { className: "reset", onclick: () => this.choose(this.name, ".reset") }, labels.reset);
    return element("div", { className: "clock" }, this.playButton, this.timeSlider, this.timeText, reset);
  }

  buildRunner({ name, entrant, colour }) {
    const title = this.words.runners[name], [rate, loss] = [0, 1].map(() => element("output", { ariaLive: "off" }));
    const tickBox = element("input", { type: "checkbox", checked: !this.hidden.has(name) });
    tickBox.onchange = () => {
      this.hidden[tickBox.checked ? "delete" : "add"](name);
      this.draw();
    };
    const rateSlider = entrant ? this.buildRateSlider(entrant, title) : element("span");
    this.readouts.set(name, { rate, loss, rateSlider });
    const row = element("div", { className: "runner" }, element("label", {}, tickBox, title), rateSlider, rate, loss);
    row.style.setProperty("--colour", colour);
    return row;
  }

  buildRateSlider(entrant, name) {
    const rates = ratesAround(entrant.scalars.lr), label = filled(this.words.labels.rateOf, { name });
    return slider(label, 0, rates.length - 1, 1, rates.indexOf(this.rates.get(entrant)), (chosen) => {
      this.rates.set(entrant, rates[chosen]);
      this.retrain();
    });
  }

  buildSetting(name, symbol) {
    const value = this.settings[name] ?? this.scene.live.entrants.find(({ scalars }) => name in scalars).scalars[name];
    const readout = element("output", { ariaLive: "off" }, `${symbol} = ${value}`);
    const control = slider(symbol, 0, 0.99, 0.01, value, (chosen) => {
      this.settings[name] = chosen;
      readout.value = `${symbol} = ${chosen}`;
      this.retrain();
    });
    return element("div", { className: "runner" }, element("span"), control, readout);
  }

  // The clock starts slowly and speeds up, since most happens in the first steps.
  playOrPause() {
    const done = this.tick < this.lastTick ? Math.sqrt(this.tick / this.lastTick) : 0;
    const playing = this.playing ? null : { began: performance.now() - 1000 * SECONDS_TO_PLAY * done };
    const frame = () => {
      if (this.playing !== playing) return;
      const share = Math.min((performance.now() - playing.began) / (1000 * SECONDS_TO_PLAY), 1);
      this.tick = Math.round(this.lastTick * share ** 2);
      if (share === 1) this.playing = null;
      this.draw();
      requestAnimationFrame(frame);
    };
    this.playing = playing;
    playing ? frame() : this.draw();
  }

  draw() {
    const { labels } = this.words, time = this.tick / this.ticksPerEpoch;
    this.playButton.textContent = this.playing ? labels.pause : labels.play;
    this.timeSlider.value = this.tick;
    this.timeText.value = filled(this.countsEpochs ? labels.atEpoch : labels.atStep, { time: +time.toFixed(1) });
    for (const run of this.runs) {
      const reached = Math.floor((this.tick * run.stepsPerEpoch) / this.ticksPerEpoch);
      run.now = Math.min(reached, run.path.length - 1);
      const { rate, loss, rateSlider } = this.readouts.get(run.name), value = run.losses[run.now];
      const isLost = !Number.isFinite(value) || (run.overflowed && reached > run.now);
      rateSlider.ariaValueText = rate.value = run.entrant ? `η = ${numberText(this.rates.get(run.entrant))}` : "";
      loss.value = isLost ? labels.diverged : filled(labels.loss, { loss: numberText(value) });
    }
    if (this.isInSight) this.drawPanels();
  }

  drawPanels() {
    for (const panel of this.panels) {
      if (panel.canvas.clientWidth <= MARGIN.left + MARGIN.right) continue;
      const runs = this.runs.filter(({ name }) => !this.hidden.has(name) && (panel.only ?? name) === name);
      panel.plot = PANELS[panel.kind](panel.canvas, this, runs);
    }
  }
}
