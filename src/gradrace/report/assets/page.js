// The controls of the race as it was run. A chart is redrawn only while it is on the screen.
const FRAME_MS = 70;
const ARROW_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
// In radians: how far a key turns the surface, and how steeply it can be seen from above or below.
const TURN = 0.15, STEEPEST = 1.45;
const byId = (id) => document.getElementById(id);
const state = { mode: 0, frame: DATA.times.length - 1, hidden: new Set(), followed: null, playing: 0, turning: false };
const [play, slider, clock] = ["play", "time", "clock"].map(byId);

if (!document.createElement("canvas").getContext("webgl")) byId("surface")?.closest("section").remove();

const panels = Object.entries({ ...DATA.modes[0], ...DATA.groups }).filter(([name]) => byId(name)).flatMap(([name, charts]) =>
  charts.map((_, at) => ({
    name, at, stale: true, visible: false, alone: charts.length === 1,
    element: byId(name).appendChild(document.createElement("div")),
  })),
);

function opacityOf(label) {
  if (state.hidden.has(label)) return 0;
  return !label || state.followed === null || state.followed === label ? 1 : 0.1;
}

const plays = (panel) => ["paths", "surface", "loss"].includes(panel.name);
const chartOf = (panel) => (DATA.modes[state.mode][panel.name] ?? DATA.groups[panel.name])[panel.at];

function draw(panel) {
  const chart = chartOf(panel), ofOne = ["alone", "four"].includes(panel.name);
  // A redraw would take the surface out of the hand that turns it.
  if (!chart || panel.element.hidden || (chart.as_surface && state.turning)) return null;
  panel.stale = false;
  return drawChart(panel.element, chart, {
    time: plays(panel) ? DATA.times[state.frame] : Infinity,
    opacityOf: ofOne || ["step", "more"].includes(panel.name) ? () => 1 : opacityOf,
    small: !plays(panel),
    titled: !panel.alone || !(plays(panel) || panel.name === "rates"),
  });
}

function refresh(touches = () => true) {
  const time = DATA.times[state.frame];
  if (play) {
    slider.value = state.frame;
    clock.value = say(`clock_${DATA.unit}`, { count: time.toLocaleString("en", { maximumFractionDigits: time < 10 ? 2 : 0 }) });
    play.textContent = say(state.playing ? "pause" : "play");
  }
  for (const panel of panels.filter(touches)) {
    const chart = chartOf(panel), ofOne = ["alone", "four"].includes(panel.name);
    panel.stale = true;
    panel.element.hidden = !chart || (ofOne && chart.lines.some((line) => state.hidden.has(line.label)));
  }
  return Promise.all(panels.filter((panel) => panel.stale && panel.visible).map(draw));
}

// Hiding an optimizer reaches every chart, the live ones too.
function setHidden(labels) {
  state.hidden = new Set(labels);
  state.followed = null;
  for (const button of document.querySelectorAll("#entrants button")) {
    button.setAttribute("aria-pressed", !state.hidden.has(button.dataset.label));
  }
  refresh();
  dispatchEvent(new Event("hidden"));
}

const toggle = (label) => setHidden(state.hidden.has(label) ? [...state.hidden].filter((one) => one !== label) : [...state.hidden, label]);

let playbacks = 0;

async function playOrPause() {
  const own = (state.playing = state.playing ? 0 : ++playbacks);
  if (own && state.frame === DATA.times.length - 1) state.frame = 0;
  while (own && state.playing === own && state.frame < DATA.times.length - 1) {
    await Promise.all([refresh(plays), new Promise((done) => setTimeout(done, FRAME_MS))]);
    if (state.playing === own) state.frame += 1;
  }
  if (state.playing === own) state.playing = 0;
  refresh(plays);
}

if (play) {
  play.onclick = playOrPause;
  slider.max = DATA.times.length - 1;
  slider.oninput = () => {
    Object.assign(state, { frame: Number(slider.value), playing: 0 });
    refresh(plays);
  };
}

for (const choice of document.querySelectorAll("input[name=mode]")) {
  choice.onchange = () => {
    state.mode = Number(choice.value);
    refresh();
  };
}

for (const button of document.querySelectorAll("#entrants button")) {
  const label = button.dataset.label;
  const follow = (followed) => {
    state.followed = state.hidden.has(label) ? null : followed;
    refresh();
  };
  button.onpointerenter = (event) => event.pointerType === "mouse" && follow(label);
  button.onpointerleave = (event) => event.pointerType === "mouse" && follow(null);
  button.onfocus = () => button.matches(":focus-visible") && follow(label);
  button.onblur = () => state.followed === label && follow(null);
  button.onclick = () => toggle(label);
}

function turnByKeys(surface) {
  Object.assign(surface, { tabIndex: 0, role: "application", ariaLabel: say("surface_keys") });
  surface.onkeydown = (event) => {
    if (!ARROW_KEYS[event.key]) return;
    event.preventDefault();
    const [across, up] = ARROW_KEYS[event.key], { camera } = surface.layout.scene, { x, y, z } = camera.eye;
    const distance = Math.hypot(x, y, z), azimuth = Math.atan2(y, x) - across * TURN;
    const elevation = Math.min(Math.max(Math.asin(z / distance) + up * TURN, -STEEPEST), STEEPEST), level = distance * Math.cos(elevation);
    const eye = { x: level * Math.cos(azimuth), y: level * Math.sin(azimuth), z: distance * Math.sin(elevation) };
    Plotly.relayout(surface, { "scene.camera": { ...camera, eye } });
  };
}

// A finger cannot point, so a tap shows the value. It never reaches Plotly, which would take it for a zoom.
function showValuesOnTap(element) {
  const isForReading = (event) => !element.layout.dragmode && !event.target.closest(".modebar");
  let isFinger = false;
  for (const kind of ["pointerdown", "pointermove"]) {
    element.addEventListener(kind, (event) => (isFinger = event.pointerType !== "mouse"), { capture: true });
  }
  for (const kind of ["touchstart", "mousedown", "mousemove", "click"]) {
    element.addEventListener(kind, (event) => {
      if (!(isFinger && isForReading(event))) return;
      event.stopPropagation();
      const area = element.querySelector(".nsewdrag").getBoundingClientRect();
      if (kind === "click") Plotly.Fx.hover(element, { xpx: event.clientX - area.left, ypx: event.clientY - area.top }, "xy");
    }, { capture: true, passive: true });
  }
}

function freeTheScrolling(surface) {
  surface.addEventListener("wheel", (event) => event.stopPropagation(), { capture: true });
  surface.addEventListener("pointerdown", () => (state.turning = true), { capture: true });
  for (const end of ["pointerup", "pointercancel"]) {
    addEventListener(end, () => state.turning && setTimeout(() => {
      state.turning = false;
      refresh(() => false);
    }, 100));
  }
  if (isTouched) {
    const cover = Object.assign(document.createElement("button"), { className: "cover", textContent: say("tap_to_turn") });
    cover.onclick = () => cover.remove();
    surface.append(cover);
  }
}

const watcher = new IntersectionObserver((entries) => {
  for (const entry of entries) {
    panels.find((panel) => panel.element === entry.target).visible = entry.isIntersecting;
  }
  refresh(() => false);
});

// Every chart is drawn once, so that the page prints whole.
addEventListener("DOMContentLoaded", async () => {
  refresh();
  for (const panel of panels) {
    await new Promise((done) => setTimeout(done));
    await draw(panel);
    watcher.observe(panel.element);
    if (panel.name === "surface") [freeTheScrolling, turnByKeys].forEach((add) => add(panel.element));
    else if (!chartOf(panel).small) showValuesOnTap(panel.element);
  }
  document.body.dataset.ready = "true";
});
