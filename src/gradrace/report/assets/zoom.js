// Other windows on the live map. A window is [left, right] for a curve, and [left, right, bottom, top] for a plane.
const CURVE_POINTS = 400, TICK_HEIGHTS = [0.1, 0.3, 0.5, 0.7, 0.9];
// A map is evaluated on a grid with this many points a side, and on fewer where the rows would be visited more often than this.
const GRID_POINTS = 91, MOST_GRID_VISITS = 2e6;
// A window grows to hold a path by at most this factor, since a diverging one has no end.
const MOST_GROWTH = 30, MARGIN = 0.1;

const limitsOf = (bounds) => [bounds.slice(0, 2), bounds.slice(2)].filter((limits) => limits.length);
const evenly = ([low, high], count) => Array.from({ length: count }, (_, at) => low + ((high - low) * at) / (count - 1));
const widened = ([low, high], factor, middle = (low + high) / 2) => [middle + (low - middle) * factor, middle + (high - middle) * factor];
const isWindow = (bounds) => limitsOf(bounds).every(([low, high]) => high - low > 1e-12 * Math.abs(high) && high - low < 1e100);
const isWithin = (value, [low, high]) => value >= low && value <= high;

// The window that holds `bounds` and the path, as far as that stays near.
function windowAround(bounds, path) {
  const reach = limitsOf(bounds).map((limits) => widened(limits, MOST_GROWTH));
  const near = path.filter((point) => reach.every((limits, at) => isWithin(point[at], limits)));
  return limitsOf(bounds).flatMap(([low, high], at) => {
    const values = near.map((point) => point[at]), [least, most] = [Math.min(low, ...values), Math.max(high, ...values)];
    const margin = MARGIN * (most - least);
    return [least < low ? least - margin : low, most > high ? most + margin : high];
  });
}

// The curve's chart between other limits.
function curveIn(chart, limits, lossAt) {
  const x = evenly(limits, CURVE_POINTS), losses = x.map((value) => lossAt([value]));
  const sorted = Float64Array.from(losses.filter(Number.isFinite)).sort();
  // The outermost hundredths are left out, which may be the spikes of poles.
  const [low = 0, high = 1] = [0.01, 0.99].map((share) => sorted[Math.floor(share * sorted.length)]);
  const y = { ...chart.y, limits: high > low ? widened([low, high], 1 + 2 * MARGIN) : [low - 1, low + 1] };
  const line = { ...chart.lines[0], x, y: losses.map((loss) => (isWithin(loss, widened(y.limits, 10)) ? loss : null)) };
  return { ...chart, x: { ...chart.x, limits }, y, lines: [line] };
}

// The plane's chart in another window. A point's height is the share of the window that lies lower.
function planeIn(chart, [across, up], lossAt, rows) {
  const count = Math.min(GRID_POINTS, Math.floor(Math.sqrt(MOST_GRID_VISITS / rows)));
  const [x, y] = [evenly(across, count), evenly(up, count)];
  const losses = y.map((second) => x.map((first) => lossAt([first, second])));
  const sorted = Float64Array.from(losses.flat().filter(Number.isFinite)).sort();
  const ranks = new Map(Array.from(sorted, (loss, at) => [loss, (at + 1) / sorted.length]));
  // With the root, the rings around a bowl's bottom are evenly spaced.
  const heights = losses.map((row) => row.map((loss) => (ranks.has(loss) ? Math.sqrt(ranks.get(loss)) : null)));
  const ticks = Object.fromEntries(TICK_HEIGHTS.map((height) => [height, short(sorted[Math.floor(height ** 2 * sorted.length)], 3)]));
  DATA.heightMaps.zoomed = { x, y, heights, ticks, cells: false };
  return { ...chart, x: { ...chart.x, limits: across }, y: { ...chart.y, limits: up }, height_map: "zoomed" };
}
