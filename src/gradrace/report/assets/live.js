// The live section, in which the reader moves the start, the rates and the settings.
const GRADIENT = "#b3400a";
const MOST_DRAWN = 1200, MOST_DOTTED = 60, LOSSES_DRAWN = 150;
// The race's own limit is for its own start. From a higher one, a loss may grow by this factor.
const BLOW_UP = 100;
// One press of a zoom button changes the window by this factor.
const ZOOM = 2;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const tableRow = (cells, tag = "td") => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
const counted = (count) => count.toLocaleString("en");
const ruleOf = (entrant) => entrant.spec.split(":")[0];
const times = (matrix, vector) => matrix.map((row) => row.reduce((sum, value, at) => sum + value * vector[at], 0));
const plus = (a, b, factor = 1) => Array.from(a, (value, at) => value + factor * b[at]);

// Every step at first, and then ever fewer.
function thinned(last, most) {
  const steps = [], growth = Math.log(last + 2) / most;
  for (let step = 0; step < last; step += last <= most ? 1 : Math.max(1, Math.floor(step * growth))) steps.push(step);
  return [...steps, last];
}

class Playground {
  constructor(live, extras = {}) {
    Object.assign(this, { live, extras, trainer: new Trainer(live), runs: new Map() });
    [this.map, this.over, this.losses] = ["live-map", "live-over", "live-loss"].map((id) => new Board(id));
    this.addLine = live.over && Function("p", "x", "out", live.over.line);
    const bounds = [...live.map.x.limits, ...(live.plane ? live.map.y.limits : [])];
    // While `same` is set, all run at `sharedRate`, and each keeps its own rate for later.
    this.usual = { start: live.start, length: live.length, noise: live.noise ?? 0, chosen: 0, step: Infinity, same: 0, sharedRate: 0, bounds };
    live.entrants.forEach((entrant, at) => {
      for (const name of ["lr", ...entrant.sliders]) this.usual[`${at}.${name}`] = entrant.scalars[name];
    });
    byId("live").hidden = false;
    this.over.element.hidden = !live.over;
    byId("live-note").textContent = paragraph(
      live.plane?.caveat,
      live.box && say("beyond_bounds"),
      live.raced > live.length && say(`fewer_${this.unit}`, { count: live.length, raced: live.raced }),
      live.allRows > live.rows.length && say("fewer_rows", { count: live.rows.length, rows: live.allRows }),
    );
    this.listen();
    this.restore();
  }

  get unit() {
    return this.live.allRows ? "epochs" : "steps";
  }

  get chosen() {
    return this.live.entrants[this.now.chosen];
  }

  backdrops() {
    this.map.show(this.mapChart());
    if (this.live.over) this.over.show(this.live.over.chart);
    this.drawnBounds = String(this.now.bounds);
  }

  mapChart() {
    const { live: { map, plane }, now: { bounds }, trainer } = this, limits = limitsOf(bounds);
    if (String(bounds) === String(this.usual.bounds)) return map;
    const lossAt = (coordinates) => {
      const point = plane ? plus(plane.origin, times(plane.directions, plus(coordinates, plane.centre, -1))) : coordinates;
      return trainer.confine([...point]).every((value, at) => value === point[at]) ? trainer.loss(point) : NaN;
    };
    return plane ? planeIn(map, limits, lossAt, trainer.rows.length) : curveIn(map, limits[0], lossAt);
  }

  // Zooms about the end of the chosen path if that is in view, so that the place of interest stays there.
  zoom(factor) {
    const limits = limitsOf(this.now.bounds), end = this.pathOf(this.chosen, this.runOf(this.chosen).taken).at(-1);
    const aboutEnd = factor < 1 && limits.every((each, at) => isWithin(end[at], each));
    const bounds = limits.flatMap((each, at) => widened(each, factor, aboutEnd ? end[at] : undefined));
    if (isWindow(bounds)) this.change({ bounds });
  }

  pathOf(entrant, last) {
    return thinned(last, MOST_DRAWN).map((step) => this.onMap(this.runOf(entrant).at(step)));
  }

  // The address holds whatever differs from the race.
  restore(given = new URLSearchParams(location.hash.slice(1))) {
    const { live } = this, now = (this.now = { ...this.usual });
    for (const [key, text] of given) {
      const numbers = text.split(",").map(Number), usual = this.usual[key];
      const fits = usual !== undefined && numbers.length === (usual.length ?? 1) && numbers.every(Number.isFinite);
      if (fits) now[key] = usual.length ? numbers : Math.abs(numbers[0]);
    }
    now.length = Math.min(Math.ceil(now.length) || 1, live.longest);
    now.chosen = Math.min(Math.floor(now.chosen), live.entrants.length - 1);
    now.step = Math.floor(now.step);
    if (!isWindow(now.bounds)) now.bounds = this.usual.bounds;
    this.backdrops();
    this.build();
    setHidden(given.getAll("hide"));
  }

  // What was chosen, by the rules' names, since another race of the same problem has another order.
  choices() {
    const { live, now } = this, { same, sharedRate, step, bounds, start } = now;
    const moved = Object.entries({ same, sharedRate, step, bounds, start }).filter(([key, value]) => String(value) !== String(this.usual[key]));
    return {
      ...Object.fromEntries(moved),
      chosen: ruleOf(this.chosen),
      hidden: live.entrants.filter(({ label }) => state.hidden.has(label)).map(ruleOf),
      rates: Object.fromEntries(live.entrants.map((entrant, at) => [ruleOf(entrant), now[`${at}.lr`]])),
    };
  }

  adopt({ chosen, hidden = [], rates = {}, ...others }) {
    const given = new URLSearchParams(others);
    this.live.entrants.forEach((entrant, at) => {
      const rule = ruleOf(entrant);
      if (rule === chosen) given.set("chosen", at);
      if (rule in rates) given.set(`${at}.lr`, rates[rule]);
      if (hidden.includes(rule)) given.append("hide", entrant.label);
    });
    this.restore(given);
  }

  remember() {
    const changed = Object.entries(this.now).filter(([key, value]) => String(value) !== String(this.usual[key]));
    const pairs = [...Object.entries(this.extras), ...changed, ...[...state.hidden].map((label) => ["hide", label])];
    try {
      history.replaceState(null, "", `#${new URLSearchParams(pairs)}`);
    } catch {
      // A notebook's frame has no address.
    }
  }

  change(changes) {
    Object.assign(this.now, changes);
    byId("verdicts").replaceChildren();
    this.drawSoon();
    clearTimeout(this.timer);
    this.timer = setTimeout(() => playground === this && this.remember(), 150);
  }

  drawSoon() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (playground === this) this.draw();
    });
  }

  values(entrant) {
    const at = this.live.entrants.indexOf(entrant), { now } = this;
    const values = Object.fromEntries(entrant.sliders.map((name) => [name, now[`${at}.${name}`]]));
    return { ...values, lr: now.same ? now.sharedRate : now[`${at}.lr`] };
  }

  // A run is taken again only when something that it depends on has changed.
  runOf(entrant) {
    const { now, trainer } = this, values = this.values(entrant);
    const key = JSON.stringify([values, now.start, now.length, now.noise]);
    if (this.runs.get(entrant)?.key !== key) {
      const run = trainer.run(entrant, values, now), most = Math.min(LOSSES_DRAWN, 15000 / trainer.rows.length);
      const losses = thinned(run.taken, most).map((step) => [step, trainer.loss(run.at(step))]);
      this.runs.set(entrant, { ...run, key, losses });
    }
    return this.runs.get(entrant);
  }

  inUserUnits = (point) => plus(times(this.live.units.matrix, point), this.live.units.shift);

  onMap(point) {
    const { plane } = this.live;
    return plane ? plus(times(plane.readings, plus(point, plane.origin, -1)), plane.centre) : [point[0], this.trainer.loss(point)];
  }

  // The start never leaves the map. Off the map's plane, it stays where it is.
  startAt(coordinates) {
    const { plane } = this.live, { start } = this.now, { x, y } = this.map.chart;
    const tidy = [x, y].map(({ limits: [low, high] }, at) => {
      const unit = 10 ** (Math.floor(Math.log10(high - low)) - 3);
      return unit * Math.min(Math.max(Math.round(coordinates[at] / unit), Math.ceil(low / unit)), Math.floor(high / unit));
    });
    const moved = plane ? plus(start, times(plane.directions, plus(tidy, this.onMap(start), -1))) : tidy.slice(0, 1);
    this.change({ start: this.trainer.confine(moved.map((value) => Number(value.toPrecision(12)))) });
  }

  slider(label, key, low, high, { log = false, whole = false } = {}) {
    const [bend, unbend] = log ? [Math.log10, (value) => 10 ** value] : [Number, Number];
    const range = make("input", { type: "range", min: bend(low), max: bend(high), step: (bend(high) - bend(low)) / 300, ariaLabel: label });
    const box = make("input", { type: "number", step: "any", min: 0, value: this.now[key], ariaLabel: say("as_a_number", { label }) });
    const set = (value) => this.change({ [key]: whole ? Math.min(Math.max(Math.round(value), 1), high) : value });
    range.value = bend(this.now[key]);
    range.oninput = () => {
      set(Number(unbend(range.value).toPrecision(3)));
      box.value = this.now[key];
    };
    box.oninput = () => {
      if (box.valueAsNumber >= 0) set(box.valueAsNumber);
      range.value = bend(this.now[key]);
    };
    box.onchange = () => (box.value = this.now[key]);
    return make("div", {}, label, range, box);
  }

  build() {
    const { live, now } = this;
    byId("runners").replaceChildren(...live.entrants.map(({ label, style }, at) => {
      const swatch = make("i");
      swatch.style.cssText = `width: 22px; border-top: 3px ${style.dash === "solid" ? "solid" : "dashed"} ${style.colour}`;
      const button = make("button", { type: "button" }, swatch, make("div", {}, label), make("span"));
      button.onclick = () => {
        this.change({ chosen: at });
        this.buildSliders();
      };
      return make("div", {}, make("input", { type: "checkbox", ariaLabel: say("show_runner", { label }), onchange: () => toggle(label) }), button);
    }));
    byId("starts").replaceChildren(say("start"), ...live.names.map((name, at) => {
      const box = make("input", { type: "number", step: "any" });
      box.oninput = () => {
        if (!Number.isFinite(box.valueAsNumber)) return;
        const gap = box.valueAsNumber - this.inUserUnits(now.start)[at];
        this.change({ start: live.scaled ? plus(now.start, live.plane.directions.map((row) => row[at]), gap) : now.start.with(at, box.valueAsNumber) });
      };
      box.disabled = live.scaled && (live.names.length !== 2 || !live.plane);
      return make("label", {}, `${name} `, box);
    }));
    byId("same").checked = Boolean(now.same);
    this.buildSliders();
  }

  buildSliders() {
    const { live, now, usual, chosen } = this, at = now.chosen, rate = usual[`${at}.lr`], rateKey = now.same ? "sharedRate" : `${at}.lr`;
    const settings = chosen.sliders.map((name) => {
      const key = `${at}.${name}`, value = usual[key], label = name.slice("rule.".length);
      return value >= 0.05 && value < 1 ? this.slider(label, key, 0, 0.999) : this.slider(label, key, value / 1e4, value * 1e4, { log: true });
    });
    const slopes = new Float64Array(live.start.length);
    this.trainer.gradient(chosen, 1, live.start, 0, slopes);
    const loudest = Number(Math.max(Math.hypot(...slopes) || 1, 2 * usual.noise).toPrecision(1));
    byId("sliders").replaceChildren(
      this.slider(say("rate"), rateKey, Math.min(rate / 1e4, now[rateKey] || Infinity), Math.max(rate * 100, now[rateKey]), { log: true }),
      ...settings,
      ...(live.allRows ? [] : [this.slider(say("noise"), "noise", 0, loudest)]),
      this.slider(say(this.unit), "length", 1, live.longest, { log: true, whole: true }),
    );
  }

  listen() {
    this.listenToMap();
    this.listenToStepper();
    byId("same").onchange = (event) => {
      this.change({ same: +event.target.checked, sharedRate: event.target.checked ? this.values(this.chosen).lr : 0 });
      this.buildSliders();
    };
    byId("reset").onclick = () => this.restore(new URLSearchParams());
  }

  listenToMap() {
    const map = this.map.element, place = (event) => this.startAt(this.map.coordinates(event));
    // A finger on the map scrolls the page, so it starts a run by a tap, or by the handle.
    map.onpointerdown = (event) => {
      if (event.button || (event.pointerType !== "mouse" && event.target.id !== "handle")) return;
      map.setPointerCapture(event.pointerId);
      place(event);
    };
    map.onpointermove = (event) => map.hasPointerCapture(event.pointerId) && place(event);
    map.onclick = place;
    map.onkeydown = (event) => {
      const way = ARROW_KEYS[event.key], factor = { "+": 1 / ZOOM, "=": 1 / ZOOM, "-": ZOOM }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (factor) this.zoom(factor);
      if (!way) return;
      event.preventDefault();
      const moves = [this.map.chart.x, this.map.chart.y].map(({ limits: [low, high] }, at) => (way[at] * (high - low)) / 50);
      this.startAt(plus(this.onMap(this.now.start), moves));
    };
    byId("zoom-in").onclick = () => this.zoom(1 / ZOOM);
    byId("zoom-out").onclick = () => this.zoom(ZOOM);
    byId("whole-path").onclick = () => this.change({ bounds: windowAround(this.usual.bounds, this.pathOf(this.chosen, this.runOf(this.chosen).taken)) });
  }

  listenToStepper() {
    const budget = () => this.runOf(this.chosen).budget, step = () => Math.min(this.now.step, budget());
    const goTo = (wanted) => this.change({ step: wanted >= budget() ? Infinity : Math.max(wanted, 0) });
    byId("first").onclick = () => goTo(0);
    byId("back").onclick = () => goTo(step() - 1);
    byId("forth").onclick = () => goTo(this.now.step === Infinity ? 1 : step() + 1);
    byId("at").oninput = (event) => goTo(Math.round((budget() + 1) ** event.target.value - 1));
    byId("at").onkeydown = (event) => {
      const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (way) goTo(step() + way);
      return !way;
    };
  }

  draw() {
    const { live, now, trainer, map, chosen } = this, budget = this.runOf(chosen).budget, step = Math.min(now.step, budget);
    const epoch = step / trainer.stepsPerEpoch(chosen), boards = [map, ...(live.over ? [this.over] : [])];
    const shown = live.entrants.filter((entrant) => !state.hidden.has(entrant.label)).sort((a, b) => (a === chosen) - (b === chosen));
    const reached = (entrant) => Math.min(Math.floor(epoch * trainer.stepsPerEpoch(entrant) + 1e-9), this.runOf(entrant).taken);
    if (this.drawnBounds !== String(now.bounds)) this.backdrops();
    boards.forEach((board) => board.begin());
    for (const entrant of shown) {
      const run = this.runOf(entrant), last = reached(entrant), width = entrant === chosen ? 2.4 : 1.3;
      const path = this.pathOf(entrant, last);
      boards.forEach((board) => (board.pen.globalAlpha = entrant === chosen ? 1 : 0.55));
      map.line(path, entrant.style, width, last <= MOST_DOTTED || !live.plane ? path.slice(-200) : path.slice(-1));
      if (live.over) this.over.line(this.curve(run.at(last)), entrant.style, width);
    }
    const [left, top] = map.pixel(this.onMap(now.start)), [x, y, wide, high] = map.area;
    const within = (value, low, size) => `${Math.min(Math.max(value || low, low), low + size)}px`;
    Object.assign(byId("handle").style, { left: within(left, x, wide), top: within(top, y, high) });
    this.drawLosses(shown, reached);
    this.drawStep(step);
    live.entrants.forEach((entrant, at) => {
      const [box, button] = byId("runners").children[at].children, isShown = shown.includes(entrant);
      box.checked = isShown;
      button.ariaPressed = entrant === chosen;
      button.lastChild.textContent = isShown ? this.standing(entrant, reached(entrant)) : "";
    });
    byId("starts").querySelectorAll("input").forEach((box, at) => {
      if (box !== document.activeElement) box.value = Number(this.inUserUnits(now.start)[at].toPrecision(6));
    });
    byId("at").value = Math.log(step + 1) / Math.log(budget + 1);
    byId("live-clock").value = say("step_of", { count: counted(step), budget: counted(budget) });
  }

  // A run's rate, and its loss after a step. As in a race, it has diverged once that is far above the start's.
  standing(entrant, step) {
    const { live, trainer } = this, run = this.runOf(entrant);
    const first = trainer.loss(run.at(0)), loss = trainer.loss(run.at(step)), rate = short(this.values(entrant).lr, 3);
    const headroom = Math.max(live.headroom ?? 0, BLOW_UP * Math.abs(first));
    if (!Number.isFinite(loss) || (run.taken < run.budget && step === run.taken)) {
      const lastFinite = run.losses.findLast(([, value]) => Number.isFinite(value))?.[1];
      return say(lastFinite < first - headroom ? "runner_unbounded" : "runner_diverged", { rate });
    }
    return say(loss > first + headroom ? "runner_diverged" : "runner_loss", { rate, loss: short(loss, 3) });
  }

  curve(point) {
    const params = this.inUserUnits(point);
    return this.live.over.along.map((x) => {
      const out = [0, 0];
      this.addLine(params, [x], out);
      return out;
    });
  }

  drawLosses(shown, reached) {
    const { live, losses: board, trainer } = this, first = trainer.loss(this.now.start);
    const all = shown.flatMap((entrant) => this.runOf(entrant).losses.map(([, loss]) => loss)).filter(Number.isFinite);
    const least = Math.min(first, ...all), known = live.floor !== null && least >= live.floor - 1e-9 * Math.abs(first - live.floor);
    const floor = known ? live.floor : 0, log = first > floor && (known || (least > 0 && first > 100 * least));
    const top = Math.ceil(Math.log10(first - floor) + 0.3), bottom = Math.floor(Math.log10(Math.max(least - floor, 10 ** (top - 12))) / 2) * 2;
    const unit = 2 ** Math.ceil(Math.log2((first - least) / 4 || 1));
    const limits = log ? [10 ** bottom, 10 ** top] : [Math.floor(least / unit - 0.2) * unit, Math.ceil(first / unit + 0.5) * unit];
    const y = { title: log && floor ? say("loss_above", { floor: short(floor, 6) }) : say("loss"), limits: limits.every(Number.isFinite) ? limits : [0, 1], log };
    const x = { title: say(this.unit), limits: [0, this.now.length], log: false };
    if (this.now.length > 100) Object.assign(x, { limits: [0.7, this.now.length * 1.1], log: true });
    const chart = { title: "", x, y, lines: [], points: [], arrows: [], height_map: null };
    if (JSON.stringify(chart) !== JSON.stringify(board.chart)) board.show(chart);
    board.begin();
    for (const entrant of shown) {
      const last = reached(entrant), run = this.runOf(entrant), pairs = run.losses.filter(([step]) => step < last);
      const points = [...pairs, [last, trainer.loss(run.at(last))]].map(([step, loss]) => [
        Math.max(step / trainer.stepsPerEpoch(entrant), x.limits[0]), log ? Math.max(loss - floor, limits[0] / 1e3) : loss,
      ]);
      board.pen.globalAlpha = entrant === this.chosen ? 1 : 0.55;
      board.line(points, entrant.style, entrant === this.chosen ? 2.2 : 1.2, points.slice(-1));
    }
  }

  // The step that the clock shows of the chosen optimizer, in numbers and as arrows. Step 0 has only its start.
  drawStep(step) {
    const { live, map, chosen } = this, whole = this.runOf(chosen), shown = Math.min(step, whole.taken);
    const run = shown === whole.budget ? whole : this.trainer.run(chosen, this.values(chosen), this.now, Math.max(shown, 1));
    const { from, grad, remembered, to } = run.last;
    const outcome = [...remembered, [say("step_taken"), plus(to, from, -1)], [say("new_position"), to]];
    const columns = [[say("position"), from], [say("gradient"), grad], ...(shown ? outcome : [])];
    byId("numbers").replaceChildren(
      tableRow([say("clock_steps", { count: counted(shown) }), ...columns.map(([name]) => name)], "th"),
      ...live.names.map((name, at) => tableRow([name, ...columns.map(([, values]) => short(values[at], 5))])),
    );
    const hasArrows = this.now.step !== Infinity && shown > 0;
    byId("symbols").textContent = paragraph(
      say("rule_in_symbols", chosen),
      shown < step && say("ended_early", { count: counted(shown) }),
      hasArrows && say("arrows"),
      this.now.noise && !chosen.noisy && say("exact_gradient"),
      live.scaled && say("scaled_units"),
    );
    if (!hasArrows || state.hidden.has(chosen.label)) return;
    const level = (point) => (live.plane ? this.onMap(point) : [point[0], this.onMap(from)[1]]);
    const tail = map.pixel(level(from)), head = map.pixel(level(to));
    const way = plus(map.pixel(level(plus(from, grad, -1e-6 * (Math.hypot(...from) || 1) / Math.hypot(...grad)))), tail, -1);
    map.pen.globalAlpha = 1;
    map.arrow(tail, plus(tail, way, 60 / Math.hypot(...way)), GRADIENT);
    map.arrow(tail, head, INK);
  }
}

let playground = null;
addEventListener("hidden", () => playground?.change({}));
addEventListener("hashchange", () => DATA.first || playground?.restore());
// The runs stay the same, and so do their verdicts. A phone may resize whenever it is scrolled.
addEventListener("resize", () => {
  playground?.backdrops();
  playground?.drawSoon();
});
if (DATA.live) playground = new Playground(DATA.live);
// A page that `gradrace play` saved begins with what was chosen there.
if (document.body.dataset.choices && !location.hash) {
  const choices = JSON.parse(decodeURIComponent(document.body.dataset.choices)), labels = [...document.querySelectorAll("#entrants button")].map(({ dataset }) => dataset.label);
  if (playground) playground.adopt(choices);
  else setHidden(labels.filter((label) => choices.hidden.includes(ruleOf({ spec: label }))));
}
playground?.change({});
