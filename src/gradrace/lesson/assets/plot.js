// Draws axes, lines, arrows and contours on a canvas, in the data's own coordinates.

const INK = "#1b1f24", GREY = "#6b7580";
const MARGIN = { left: 46, right: 8, top: 8, bottom: 34 };
// A canvas drops a line whose end is much farther away than this many pixels.
const FARTHEST = 1e6;
// Asking for so many ticks always gives at least two.
const SURE_COUNT = 5;

const superscript = (whole) => [...String(whole)].map((sign) => "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"["-0123456789".indexOf(sign)]).join("");

function numberText(value) {
  const [mantissa, exponent] = value.toExponential(2).split("e").map(Number);
  const text = exponent < -3 || exponent > 4 ? `${mantissa}×10${superscript(exponent)}` : `${+value.toPrecision(3)}`;
  return text.replace("-", "−");
}

// Returns round numbers within the limits, about `count` of them. One alone would give no scale.
function ticks([low, high], count, least = 0) {
  const rough = Math.max((high - low) / count, least), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  const found = Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => (first + at) * gap);
  return found.length < 2 && count < SURE_COUNT ? ticks([low, high], SURE_COUNT, least) : found;
}

// Returns the limits that hold all the values, with a share of their span to spare on each side.
function limitsOf(values, spare) {
  const finite = values.filter(Number.isFinite), low = Math.min(...finite), high = Math.max(...finite);
  const room = spare * (high - low || 1);
  return [low - room, high + room];
}

// Returns the pieces of one contour through a grid of heights, as pairs of points (marching squares).
function contourPieces({ xs, ys, heights }, level) {
  const pieces = [], corners = [[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]];
  const isBelow = (i, j) => heights[j][i] < level;
  for (let j = 0; j < ys.length - 1; j++) {
    for (let i = 0; i < xs.length - 1; i++) {
      if ((isBelow(i, j) + isBelow(i + 1, j) + isBelow(i, j + 1) + isBelow(i + 1, j + 1)) % 4 === 0) continue;
      for (let side = 0; side < 4; side++) {
        const [a, b, c, d] = [i + corners[side][0], j + corners[side][1], i + corners[side + 1][0], j + corners[side + 1][1]];
        if (isBelow(a, b) === isBelow(c, d)) continue;
        const share = (level - heights[b][a]) / (heights[d][c] - heights[b][a]);
        pieces.push([xs[a] + share * (xs[c] - xs[a]), ys[b] + share * (ys[d] - ys[b])]);
      }
    }
  }
  return pieces;
}

class Plot {
  // With `equal`, one range is widened until a unit is as long on both axes, so that angles are true.
  // With `log`, the y coordinates are powers of ten.
  constructor(canvas, { x, y, titles, equal = false, log = false }) {
    const { clientWidth, clientHeight } = canvas, sharpness = devicePixelRatio;
    [canvas.width, canvas.height] = [clientWidth * sharpness, clientHeight * sharpness];
    this.width = clientWidth - MARGIN.left - MARGIN.right;
    this.height = clientHeight - MARGIN.top - MARGIN.bottom;
    if (equal) {
      const unit = Math.max((x[1] - x[0]) / this.width, (y[1] - y[0]) / this.height);
      const widened = ([low, high], pixels) => [(low + high - unit * pixels) / 2, (low + high + unit * pixels) / 2];
      [x, y] = [widened(x, this.width), widened(y, this.height)];
    }
    Object.assign(this, { x, y, pen: canvas.getContext("2d") });
    this.pen.scale(sharpness, sharpness);
    this.pen.font = "12px system-ui, sans-serif";
    this.pen.lineJoin = "round";
    this.drawAxes(titles, log);
    this.pen.beginPath();
    this.pen.rect(MARGIN.left, MARGIN.top, this.width, this.height);
    this.pen.clip();
  }

  pixel([x, y]) {
    return [
      MARGIN.left + ((x - this.x[0]) / (this.x[1] - this.x[0])) * this.width,
      MARGIN.top + ((this.y[1] - y) / (this.y[1] - this.y[0])) * this.height,
    ];
  }

  pointAt(left, top) {
    return [
      this.x[0] + ((left - MARGIN.left) / this.width) * (this.x[1] - this.x[0]),
      this.y[1] - ((top - MARGIN.top) / this.height) * (this.y[1] - this.y[0]),
    ];
  }

  drawAxes([xTitle, yTitle], log) {
    const { pen } = this, bottom = MARGIN.top + this.height;
    Object.assign(pen, { fillStyle: GREY, strokeStyle: "#c3cad2", textAlign: "center", textBaseline: "middle" });
    pen.strokeRect(MARGIN.left, MARGIN.top, this.width, this.height);
    for (const x of ticks(this.x, this.width / 45)) {
      const left = this.pixel([x, 0])[0], text = numberText(x);
      pen.fillText(text, Math.min(left, MARGIN.left + this.width + MARGIN.right - pen.measureText(text).width / 2), bottom + 11);
    }
    pen.fillText(xTitle, MARGIN.left + this.width / 2, bottom + 26);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.fillText(yTitle, -MARGIN.top - this.height / 2, 7);
    pen.restore();
    pen.textAlign = "right";
    for (const y of ticks(this.y, this.height / 30, log ? 1 : 0)) {
      pen.fillText(log ? `10${superscript(y)}` : numberText(y), MARGIN.left - 4, this.pixel([0, y])[1]);
    }
  }

  // With `apart`, each two points are a piece of their own.
  line(points, colour, { width = 1.8, dash = [], apart = false } = {}) {
    const { pen } = this;
    pen.beginPath();
    for (const [at, point] of points.entries()) {
      const [left, top] = this.pixel(point), shrink = Math.max(1, Math.hypot(left, top) / FARTHEST);
      if (!Number.isFinite(shrink)) break;
      pen[apart && at % 2 === 0 ? "moveTo" : "lineTo"](left / shrink, top / shrink);
    }
    Object.assign(pen, { strokeStyle: colour, lineWidth: width });
    pen.setLineDash(dash);
    pen.stroke();
    pen.setLineDash([]);
  }

  dot(point, colour, radius) {
    this.pen.beginPath();
    this.pen.arc(...this.pixel(point), radius, 0, 2 * Math.PI);
    this.pen.fillStyle = colour;
    this.pen.fill();
  }

  arrow(from, to, colour, style = {}) {
    const [[x0, y0], [x1, y1]] = [this.pixel(from), this.pixel(to)];
    const angle = Math.atan2(y1 - y0, x1 - x0), size = Math.min(11, Math.hypot(x1 - x0, y1 - y0) / 2);
    const barb = (turn) => this.pointAt(x1 - size * Math.cos(angle + turn), y1 - size * Math.sin(angle + turn));
    this.line([from, to], colour, { width: 2.4, ...style });
    this.line([barb(0.4), to, barb(-0.4)], colour, { width: 2.4 });
  }

  // Writes near a point, moved by some pixels, and within the frame.
  label(text, point, colour, [right, down] = [0, 0], size = 13) {
    const { pen } = this, [left, top] = this.pixel(point);
    Object.assign(pen, { font: `${size}px system-ui, sans-serif`, textAlign: "center", fillStyle: colour, strokeStyle: "#fff", lineWidth: 3 });
    const half = pen.measureText(text).width / 2;
    const place = [Math.min(Math.max(left + right, MARGIN.left + half), MARGIN.left + this.width - half), top + down];
    if (left < MARGIN.left || left > MARGIN.left + this.width) return;
    pen.strokeText(text, ...place);
    pen.fillText(text, ...place);
  }

  // Returns the function's heights on a grid over the frame, its contours, and a picture that is darker where it is lower.
  survey(heightAt) {
    const spread = ([low, high], pixels) => {
      const cells = Math.ceil(pixels / 3);
      return Array.from({ length: cells + 1 }, (_, at) => low + ((high - low) * at) / cells);
    };
    const xs = spread(this.x, this.width), ys = spread(this.y, this.height).reverse();
    const grid = { xs, ys, heights: ys.map((y) => xs.map((x) => heightAt([x, y]))) };
    const sorted = Float64Array.from(grid.heights.flat()).sort(), count = 14;
    // These quantiles space the contours of a bowl evenly.
    const levels = Array.from({ length: count }, (_, at) => sorted[Math.floor(sorted.length * ((at + 0.7) / count) ** 2)]);
    const shading = Object.assign(document.createElement("canvas"), { width: xs.length, height: ys.length });
    const image = new ImageData(xs.length, ys.length);
    grid.heights.flat().forEach((height, at) => {
      const depth = levels.filter((level) => level > height).length / count;
      image.data.set([0, 114, 178, 60 * depth], 4 * at);
    });
    shading.getContext("2d").putImageData(image, 0, 0);
    return { grid, shading, contours: levels.flatMap((level) => contourPieces(grid, level)) };
  }

  ground({ shading, contours }) {
    this.pen.drawImage(shading, MARGIN.left, MARGIN.top, this.width, this.height);
    this.line(contours, "#9db4c6", { width: 0.9, apart: true });
  }
}
