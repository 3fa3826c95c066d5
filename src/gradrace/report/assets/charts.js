// Turns a chart, as report/chart.py describes it, into Plotly's traces and layout.
const DATA = JSON.parse(document.getElementById("data").textContent);
// Fills in one of the templates of report/page_words.py.
const say = (name, values = {}) => DATA.words[name].replace(/\{(\w+)\}/g, (_, key) => values[key]);
const paragraph = (...sentences) => sentences.filter(Boolean).join(" ");
const INK = "#1b1f24";
const MARKERS = { triangle: "triangle-up", down: "triangle-down", cross: "x", ring: "circle-open" };
// The surface and its labels need about this width, as a multiple of their height.
const WIDTH_FOR_LABELS = 1.75;
const LONGEST_SOLID_TITLE = 20;
// A finger shows the value of a point up to so many pixels away.
const FINGER_REACH = 60;
const isTouched = matchMedia("(pointer: coarse)").matches;
const scale = (colours) => colours.map((colour, at) => [at / (colours.length - 1), colour]);

// Plotly reads tags in labels, so a user's text is escaped.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
// In three dimensions it shows escapes as they are, but takes nothing for a tag that begins so.
const asSolidText = (text) => (text.length > LONGEST_SOLID_TITLE ? `${text.slice(0, LONGEST_SOLID_TITLE - 1)}…` : text).replace(/</g, "<\u200a");
const short = (value, digits = 4) => {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
};
const hover = (values) =>
  values ? { text: values.map((value) => short(value)), hovertemplate: "%{x}: %{text}" } : {};
const everyOther = (list) => list.filter((_, at) => at % 2 === 0);
const ticks = (labels) =>
  labels ? { tickvals: Object.keys(labels).map(Number), ticktext: Object.values(labels).map(asText) } : {};

function marker(style, size) {
  const hollow = style.colour === "#ffffff";
  const line = { color: hollow ? INK : "#fff", width: hollow || style.marker === "ring" ? 1.3 : size > 6 ? 1 : 0 };
  return { symbol: MARKERS[style.marker] ?? style.marker, color: style.colour, size, line };
}

function heightTrace(chart, small) {
  const heightMap = DATA.heightMaps[chart.height_map];
  const colorbar = { ...ticks(heightMap.ticks), title: { text: say("loss") }, thickness: 12, outlinewidth: 0 };
  if (heightMap.cells) {
    const { x, y, heights: z } = heightMap;
    return { type: "heatmap", x, y, z, zmin: 0, zmax: 1, colorscale: scale(DATA.cellColours), colorbar, hoverinfo: "skip" };
  }
  const thin = (small || chart.as_surface) && heightMap.x.length > 100 ? everyOther : (list) => list;
  const shared = {
    x: thin(heightMap.x), y: thin(heightMap.y), z: thin(heightMap.heights).map(thin),
    colorscale: scale(DATA.colours), hoverinfo: "skip", showscale: !small && !chart.as_surface,
  };
  const size = 1 / DATA.contours;
  if (chart.as_surface) {
    const z = { show: true, start: size, end: 1, size, color: "#7a828c", highlight: false };
    const lighting = { ambient: 0.8, diffuse: 0.35, specular: 0 };
    return { ...shared, type: "surface", opacity: 0.6, lighting, contours: { z } };
  }
  return {
    ...shared, type: "contour", autocontour: false,
    contours: { start: size, end: 1 - size / 2, size },
    line: { color: "#8b949e", width: 0.5 },
    colorbar,
  };
}

// The trail and the head of a line at a time.
function lineTraces(chart, line, time, opacity) {
  const count = line.times ? Math.max(line.times.findLastIndex((t) => t <= time) + 1, 1) : line.x.length;
  const part = (from) => ({
    x: !line.sweeps ? line.x.slice(from, count) : Array.isArray(line.x[0]) ? line.x[count - 1] : line.x,
    ...hover(line.values?.slice(from, count)),
    y: line.sweeps ? line.y[count - 1] : line.y.slice(from, count),
    ...(chart.as_surface && { z: line.heights.slice(from, count).map((z) => (z === null ? z : z + 0.012)) }),
  });
  const solid = chart.as_surface;
  const style = solid && ["star", "triangle"].includes(line.style.marker) ? { ...line.style, marker: "diamond" } : line.style;
  const shared = {
    type: solid ? "scatter3d" : "scatter", name: asText(line.label), opacity, showlegend: false, legendgroup: line.label,
    hoverinfo: line.label && !solid ? "name+x+y" : "skip", hoverlabel: { namelength: -1 },
  };
  const mode = line.width ? (line.dots && !solid ? "lines+markers" : "lines") : "markers";
  const stroke = { color: style.colour, dash: style.dash, width: line.width * (solid ? 2.6 : 1.25) };
  const traces = [{ ...shared, ...part(0), mode, line: stroke, marker: marker(style, 5), meta: "named" }];
  traces[0].showlegend = chart.legend && chart.lines.find((other) => other.label === line.label) === line;
  if (line.times && !line.sweeps) {
    traces.push({ ...shared, ...part(count - 1), mode: "markers", marker: marker(style, solid ? 4 : 11) });
  }
  if (line.band) {
    traces.unshift({
      ...shared, x: [...line.x, ...[...line.x].reverse()], y: [...line.band[0], ...[...line.band[1]].reverse()],
      mode: "none", fill: "toself", fillcolor: `${style.colour}26`, hoverinfo: "skip",
    });
  }
  return traces;
}

function countsTrace(z) {
  const colorscale = [[0, "#f7fbff"], [1, "#5ba3d0"]];
  return { type: "heatmap", z, zmin: 0, colorscale, showscale: false, texttemplate: "%{z}", hoverinfo: "skip" };
}

function pointTrace(points, opacity) {
  const named = points.label && !points.note && !points.owner && (points.style.colour === "#ffffff" || points.size < 7);
  const { owner: line, label } = points;
  return {
    x: points.x, y: points.y, name: asText(line && label ? say("marker_of_line", { line, marker: label }) : line || label),
    mode: points.note ? "markers+text" : "markers", text: points.note, textposition: "top center",
    marker: marker(points.style, points.size * 1.25), hoverinfo: points.label ? "name+x+y" : "x+y",
    showlegend: Boolean(named), opacity, hoverlabel: { namelength: -1 }, ...hover(points.values),
    ...(points.errors && { error_y: { array: points.errors, color: points.style.colour, thickness: 1, width: 2 } }),
  };
}

function axis(given, plain, escaped = asText) {
  return {
    title: { text: escaped(given.title) }, type: given.log ? "log" : "linear", ...ticks(given.ticks),
    range: given.log ? given.limits.map(Math.log10) : [...given.limits],
    ...(given.log && given.limits[1] / given.limits[0] < 1e8 && given.limits[1] / given.limits[0] > 30 && { dtick: 1 }),
    showgrid: plain, gridcolor: "#e9ecef", zeroline: false, exponentformat: "power", automargin: true,
  };
}

// A chart that is narrow for its height sees the surface from further away, so that the labels fit.
function camera(element) {
  const away = Math.max(1.12, (WIDTH_FOR_LABELS * element.clientHeight) / element.clientWidth || 0);
  return { eye: { x: 0.6 * away, y: -1.45 * away, z: 1.15 * away }, center: { x: 0, y: 0, z: -0.2 } };
}

function layout(chart, titled, element) {
  const shared = {
    font: { family: "system-ui, sans-serif", size: 13, color: INK }, uirevision: "kept",
    title: { text: titled ? asText(chart.title) : "", font: { size: innerWidth < 500 ? 12 : 15 }, y: 0.97 }, hovermode: "closest",
    ...(isTouched && { hoverdistance: FINGER_REACH }), modebar: { orientation: titled ? "v" : "h" },
  };
  if (chart.as_surface) {
    const zaxis = { title: { text: say("loss") }, range: [0, 1.03], ...ticks(DATA.heightMaps[chart.height_map].ticks) };
    const scene = {
      xaxis: axis(chart.x, true, asSolidText), yaxis: axis(chart.y, true, asSolidText), zaxis,
      aspectratio: { x: 1.25, y: 1.25, z: 0.7 },
      camera: element.layout?.scene.camera ?? camera(element),
    };
    return { ...shared, font: { ...shared.font, size: innerWidth < 500 ? 11 : 13 }, scene, margin: { l: 0, r: 0, t: 0, b: 0 } };
  }
  const annotations = chart.arrows.map((arrow) => ({
    x: arrow.head[0], y: arrow.head[1], ax: arrow.tail[0], ay: arrow.tail[1], axref: "x", ayref: "y",
    text: "", arrowcolor: arrow.colour, arrowwidth: 2.6, arrowhead: 2,
  }));
  const plain = chart.height_map === null && !chart.counts;
  if (chart.small) {
    const [xaxis, yaxis] = [chart.x, chart.y].map((given) => ({ range: [...given.limits], visible: false }));
    return { ...shared, xaxis, yaxis, showlegend: false, margin: { l: 4, r: 4, t: 32, b: 4 } };
  }
  const [xaxis, yaxis] = [axis(chart.x, plain), axis(chart.y, plain)];
  if (chart.equal_axes) {
    xaxis.constrain = yaxis.constrain = "domain";
    yaxis.scaleanchor = "x";
  }
  return {
    // A chart that could be dragged from the first would keep a finger from scrolling.
    ...shared, dragmode: false, annotations, xaxis, yaxis, showlegend: true,
    // Under a finger, Plotly's buttons always cover the right corner.
    legend: {
      orientation: "h", x: isTouched ? 0 : 1, xanchor: isTouched ? "left" : "right", tracegroupgap: 0, itemclick: false, itemdoubleclick: false,
      // It hangs below a title, so that further lines push the chart down and leave the title clear.
      ...(titled ? { yref: "container", y: 0.92, yanchor: "top" } : { y: 1, yanchor: "bottom" }),
    },
    margin: { l: 60, r: titled ? 32 : 20, t: titled ? 62 : 28, b: 48 },
  };
}

const heightTraces = new WeakMap();

// On the page the entrants' buttons are the legend. A picture that is saved needs one of its own.
function download(element, chart) {
  const seen = new Set([""]);
  const data = element.data.map((trace) => {
    const first = trace.meta === "named" && !seen.has(trace.name) && seen.add(trace.name);
    return { ...trace, showlegend: Boolean(first) || trace.showlegend };
  });
  const title = { text: asText(chart.title) };
  const shape = { title, showlegend: true, legend: { orientation: "h", y: -0.14 }, margin: { t: 60 } };
  const picture = { format: "png", width: 1000, height: 700, filename: "gradrace" };
  return Plotly.downloadImage({ data, layout: { ...element.layout, ...shape } }, picture);
}

function tracesOf(chart, { time, opacityOf, small }) {
  if (chart.height_map !== null && !heightTraces.has(chart)) heightTraces.set(chart, heightTrace(chart, small));
  const arrows = chart.arrows.map((arrow) => ({
    x: [null], y: [null], name: arrow.label, mode: "lines", line: { color: arrow.colour, width: 3 },
  }));
  // Data lies below the curves, and landmarks above the paths.
  const [data, marks] = [true, false].map((below) => chart.points
    .filter((points) => (points.size < 7 && !points.note) === below)
    .map((points) => pointTrace(chart.small ? { ...points, note: "", size: points.size * 0.7 } : points, opacityOf(points.owner))));
  return [
    ...(chart.height_map === null ? [] : [heightTraces.get(chart)]),
    ...(chart.counts ? [countsTrace(chart.counts)] : []),
    ...data,
    ...chart.lines.flatMap((line) => lineTraces(chart, line, time, opacityOf(line.label))),
    ...marks,
    ...arrows,
  ].map((trace) => (trace.opacity === 0 ? { ...trace, visible: false } : trace));
}

// The page's words for Plotly's own buttons.
const BUTTON_WORDS = { Zoom: say("zoom"), Pan: say("pan"), "Reset axes": say("reset_view"), "Reset camera to last save": say("reset_view") };
const OWN_WORDS = { locale: "page", locales: { page: { dictionary: BUTTON_WORDS } }, showTips: false };

// `opacityOf` gives an entrant's opacity from its label, and 0 hides it.
function drawChart(element, chart, options) {
  const save = { name: "Download", title: say("download"), icon: Plotly.Icons.camera, click: () => download(element, element.chart) };
  const buttons = [[save, ...(chart.as_surface ? ["resetCameraLastSave3d"] : ["zoom2d", "pan2d", "resetScale2d"])]];
  const config = { responsive: true, displaylogo: false, modeBarButtons: buttons, staticPlot: chart.small, scrollZoom: false, doubleClick: "reset", ...OWN_WORDS };
  // A new config would have Plotly build the whole chart again.
  Object.assign(element, { chart, config: element.config ?? config });
  return Plotly.react(element, tracesOf(chart, options), layout(chart, options.titled, element), element.config);
}
